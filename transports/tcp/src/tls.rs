//! TLS over the socket, as a byte stream.

use std::io::{IoSlice, Read, Write};
use std::{mem, slice};

use arrayvec::ArrayVec;
use rustls::Connection;
use tfwire_api::stream::{MAX_RUNS, Stream};
use tfwire_api::{Context, ErrorKind, Result, Segment};

use crate::socket::{Socket, closed, unless_blocked};

pub(crate) struct Tls {
    connection: Connection,
    /// Bytes that have been encrypted, but are reported as written only once the kernel has them all, since a
    /// completed send must survive the closing of its link.
    unreported: usize,
}

/// A [`Tls`] on its socket.
pub(crate) struct Encrypted<'a>(pub(crate) &'a mut Tls, pub(crate) &'a mut Socket);

impl Tls {
    pub(crate) fn new(connection: Connection) -> Self {
        Self { connection, unreported: 0 }
    }

    /// Whether decrypted bytes are waiting, for which the socket will not become readable.
    pub(crate) fn has_decrypted(&self) -> bool {
        !self.connection.wants_read()
    }
}

impl Encrypted<'_> {
    /// Drives the handshake, and says whether this side's part is done.
    pub(crate) fn shake_hands(&mut self) -> Result<bool> {
        while self.0.connection.is_handshaking() {
            let is_flushed = self.flush()?;
            if !is_flushed {
                break;
            }
            let has_read = self.fill()?;
            if !has_read {
                break;
            }
        }
        let is_flushed = self.flush()?;
        Ok(is_flushed && !self.0.connection.is_handshaking())
    }

    /// Says whether the kernel has taken everything.
    fn flush(&mut self) -> Result<bool> {
        while self.0.connection.wants_write() {
            if unless_blocked(self.0.connection.write_tls(self.1))?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Decrypts what the socket has, and says whether it had anything.
    fn fill(&mut self) -> Result<bool> {
        match unless_blocked(self.0.connection.read_tls(self.1))? {
            None => Ok(false),
            Some(0) => Err(closed()),
            Some(_) => {
                self.0.connection.process_new_packets().context(ErrorKind::Broken, "TLS")?;
                Ok(true)
            }
        }
    }
}

impl Stream for Encrypted<'_> {
    unsafe fn write(&mut self, from: &[Segment]) -> Result<usize> {
        if self.0.unreported == 0 {
            // SAFETY: the caller vouches for the memory.
            let view = |run: &Segment| IoSlice::new(unsafe { slice::from_raw_parts(run.data, run.len) });
            let runs: ArrayVec<_, MAX_RUNS> = from.iter().filter(|run| run.len > 0).map(view).collect();
            self.0.unreported =
                unless_blocked(self.0.connection.writer().write_vectored(&runs))?.unwrap_or(0);
        }
        Ok(if self.flush()? { mem::take(&mut self.0.unreported) } else { 0 })
    }

    unsafe fn read(&mut self, into: &[Segment]) -> Result<usize> {
        while !self.0.has_decrypted() {
            if !self.fill()? {
                break;
            }
        }
        let mut total = 0;
        for run in into.iter().filter(|run| run.len > 0) {
            // SAFETY: the caller vouches for the memory.
            let room = unsafe { slice::from_raw_parts_mut(run.data, run.len) };
            match unless_blocked(self.0.connection.reader().read(room))? {
                Some(0) if total == 0 => return Err(closed()),
                Some(len) if len == run.len => total += len,
                short => return Ok(total + short.unwrap_or(0)),
            }
        }
        Ok(total)
    }
}
