//! A non-blocking TCP socket as a byte stream, with vectored I/O.

use std::net::TcpStream;
use std::os::fd::{AsRawFd, RawFd};
use std::{io, mem};

use arrayvec::ArrayVec;
use tfwire_api::stream::{MAX_RUNS, Stream};
use tfwire_api::{Error, ErrorKind, Result, Segment};

pub(crate) struct Socket(TcpStream);

impl Socket {
    pub(crate) fn new(stream: TcpStream) -> Self {
        Self(stream)
    }

    /// # Safety
    /// The segments are readable host memory.
    unsafe fn send(&self, from: &[Segment]) -> io::Result<usize> {
        // SAFETY: by the caller. Without the flag a lost peer raises SIGPIPE.
        vectored(from, |message| unsafe { libc::sendmsg(self.as_raw_fd(), message, libc::MSG_NOSIGNAL) })
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl Stream for Socket {
    unsafe fn write(&mut self, from: &[Segment]) -> Result<usize> {
        // SAFETY: the caller vouches for the memory.
        Ok(unless_blocked(unsafe { self.send(from) })?.unwrap_or(0))
    }

    unsafe fn read(&mut self, into: &[Segment]) -> Result<usize> {
        // SAFETY: the caller vouches for the memory.
        match unless_blocked(vectored(into, |message| unsafe {
            libc::recvmsg(self.as_raw_fd(), message, 0)
        }))? {
            Some(0) => Err(closed()),
            received => Ok(received.unwrap_or(0)),
        }
    }
}

impl io::Read for Socket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        io::Read::read(&mut self.0, into)
    }
}

impl io::Write for Socket {
    fn write(&mut self, from: &[u8]) -> io::Result<usize> {
        io::Write::write(&mut self.0, from)
    }

    /// Not the standard library's, which may raise SIGPIPE.
    fn write_vectored(&mut self, from: &[io::IoSlice<'_>]) -> io::Result<usize> {
        let runs: ArrayVec<_, MAX_RUNS> =
            from.iter().take(MAX_RUNS).map(|run| Segment::from(&**run)).collect();
        // SAFETY: they are slices.
        unsafe { self.send(&runs) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Makes one call on `segments`.
fn vectored(segments: &[Segment], call: impl FnOnce(&mut libc::msghdr) -> isize) -> io::Result<usize> {
    let mut vectors: ArrayVec<_, MAX_RUNS> =
        segments.iter().map(|run| libc::iovec { iov_base: run.data.cast(), iov_len: run.len }).collect();
    // SAFETY: all zeros is a message with no address and no control data.
    let mut message: libc::msghdr = unsafe { mem::zeroed() };
    message.msg_iov = vectors.as_mut_ptr();
    message.msg_iovlen = vectors.len() as _;
    usize::try_from(call(&mut message)).map_err(|_| io::Error::last_os_error())
}

/// `None` says that the call would have blocked.
pub(crate) fn unless_blocked(outcome: io::Result<usize>) -> Result<Option<usize>> {
    match outcome {
        Ok(len) => Ok(Some(len)),
        Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
            Ok(None)
        }
        Err(error) => Err(ErrorKind::Broken.because(error.to_string())),
    }
}

pub(crate) fn closed() -> Error {
    ErrorKind::Broken.because("the peer closed the connection")
}
