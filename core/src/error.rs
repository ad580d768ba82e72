use std::fmt::Display;

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The result of a call into tfwire.
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, in words that name the peer, the tensor and the first cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// What a caller's recovery goes by.
    pub code: Code,
    /// For people.
    pub message: String,
    /// Whatever else the peer's application said when it [failed](crate::Request::fail) a request.
    pub details: Bytes,
}

impl Error {
    /// Puts what was being done in front of the cause.
    pub(crate) fn context(self, doing: impl Display) -> Self {
        Self { message: format!("{doing}: {}", self.message), ..self }
    }

    /// A peer has sent what no tfwire of this version sends.
    pub(crate) fn violation(what: impl Display) -> Self {
        Code::Internal.because(format!("the peer broke the protocol: {what}"))
    }
}

/// How every layer sends an error to a peer: as its code, its message and its details.
impl Serialize for Error {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        (self.code as u8, &self.message, &self.details[..]).serialize(serializer)
    }
}

/// A code that is not one of gRPC's arrives as [`Code::Unknown`].
impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        let (code, message, details) = <(u8, String, Vec<u8>)>::deserialize(deserializer)?;
        Ok(Self { code: Code::from_grpc(code.into()), message, details: details.into() })
    }
}

impl From<tfwire_api::Error> for Error {
    fn from(error: tfwire_api::Error) -> Self {
        Code::Unavailable.because(error.message)
    }
}

/// A class of error. From 1 to 16 these are the codes of gRPC and TensorFlow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[expect(missing_docs, reason = "tfwire only passes the undocumented ones on")]
pub enum Code {
    /// The caller cancelled.
    Cancelled = 1,
    Unknown = 2,
    /// An argument or a setting is wrong.
    InvalidArgument = 3,
    /// A fetch's timeout passed.
    DeadlineExceeded = 4,
    /// A [`Directory`](crate::Directory) has no living peer under that alias.
    NotFound = 5,
    AlreadyExists = 6,
    PermissionDenied = 7,
    /// Memory or a stated limit ran out.
    ResourceExhausted = 8,
    /// A transport cannot be used, here or towards that peer.
    FailedPrecondition = 9,
    /// This endpoint was closed, or the peer dropped the request.
    Aborted = 10,
    OutOfRange = 11,
    Unimplemented = 12,
    /// A fault in tfwire, here or at the peer.
    Internal = 13,
    /// The peer is lost.
    Unavailable = 14,
    DataLoss = 15,
    Unauthenticated = 16,
    /// tfwire does not carry this, and has sent nothing of it: a caller with a path of its own
    /// should take that. It never comes from a peer.
    NoRoute = 100,
}

impl Code {
    /// An error of this class.
    pub fn because(self, message: impl Into<String>) -> Error {
        Error { code: self, message: message.into(), details: Bytes::new() }
    }

    /// The gRPC code with this number, or else [`Code::Unknown`].
    pub fn from_grpc(number: u32) -> Self {
        use Code::*;
        #[rustfmt::skip]
        let codes = [
            Cancelled, Unknown, InvalidArgument, DeadlineExceeded, NotFound, AlreadyExists, PermissionDenied,
            ResourceExhausted, FailedPrecondition, Aborted, OutOfRange, Unimplemented, Internal, Unavailable,
            DataLoss, Unauthenticated,
        ];
        codes.into_iter().find(|&code| code as u32 == number).unwrap_or(Unknown)
    }
}
