use std::fmt::Display;

/// The result of a call into a transport.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a transport could not do something. The core adds the names of peer, transport and tensor.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// What the core should make of it.
    pub kind: ErrorKind,
    /// The cause and, where there is one, the remedy.
    pub message: String,
}

/// The classes of [`Error`]. The numbers are part of the plug-in table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum ErrorKind {
    /// The transport cannot run on this machine, or with these settings.
    Unusable = 1,
    /// It runs, but has no way to this peer.
    Unreachable = 2,
    /// It turned down one registration or one-sided operation. The link is still good.
    Refused = 3,
    /// The link carries nothing any more.
    Broken = 4,
}

impl ErrorKind {
    /// An error of this kind.
    pub fn because(self, message: impl Into<String>) -> Error {
        Error { kind: self, message: message.into() }
    }
}

/// Turns the errors of system calls and libraries into [`Error`]s.
pub trait Context<T> {
    /// Classes the error, and puts what was being done in front of it.
    fn context(self, kind: ErrorKind, doing: &str) -> Result<T>;
}

impl<T, E: Display> Context<T> for std::result::Result<T, E> {
    fn context(self, kind: ErrorKind, doing: &str) -> Result<T> {
        self.map_err(|cause| kind.because(format!("{doing}: {cause}")))
    }
}
