//! The system calls.

use std::net::TcpStream;
use std::os::fd::{AsRawFd, RawFd};
use std::{io, mem};

use arrayvec::ArrayVec;
use tfwire_api::stream::{MAX_RUNS, Stream};
use tfwire_api::{ErrorKind, Result, Segment};

pub(crate) struct Socket(TcpStream);

impl Socket {
    pub(crate) fn new(stream: TcpStream) -> Self {
        Self(stream)
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl Stream for Socket {
    unsafe fn write(&mut self, from: &[Segment]) -> Result<usize> {
        // SAFETY: the caller vouches for the memory. Without the flag a lost peer raises SIGPIPE.
        let sent =
            vectored(from, |message| unsafe { libc::sendmsg(self.as_raw_fd(), message, libc::MSG_NOSIGNAL) });
        Ok(sent?.unwrap_or(0))
    }

    unsafe fn read(&mut self, into: &[Segment]) -> Result<usize> {
        // SAFETY: the caller vouches for the memory.
        match vectored(into, |message| unsafe { libc::recvmsg(self.as_raw_fd(), message, 0) })? {
            Some(0) => Err(ErrorKind::Broken.because("the peer closed the connection")),
            received => Ok(received.unwrap_or(0)),
        }
    }
}

/// Makes one call on `segments`. `None` says that it would have blocked.
fn vectored(segments: &[Segment], call: impl FnOnce(&mut libc::msghdr) -> isize) -> Result<Option<usize>> {
    let mut vectors: ArrayVec<_, MAX_RUNS> =
        segments.iter().map(|run| libc::iovec { iov_base: run.data.cast(), iov_len: run.len }).collect();
    // SAFETY: all zeros is a message with no address and no control data.
    let mut message: libc::msghdr = unsafe { mem::zeroed() };
    message.msg_iov = vectors.as_mut_ptr();
    message.msg_iovlen = vectors.len() as _;
    match usize::try_from(call(&mut message)).map_err(|_| io::Error::last_os_error()) {
        Ok(len) => Ok(Some(len)),
        Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
            Ok(None)
        }
        Err(error) => Err(ErrorKind::Broken.because(error.to_string())),
    }
}
