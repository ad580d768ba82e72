//! A non-blocking Unix socket as the byte stream that `Framed` turns into messages.

use std::io::{IoSlice, IoSliceMut};
use std::os::unix::net::UnixStream;
use std::slice;

use rustix::io::{Errno, readv};
use rustix::net::{SendFlags, sendmsg, sockopt};
use tfwire_api::stream::Stream;
use tfwire_api::{Context, ErrorKind, Result, Segment};

pub(crate) struct Socket(pub(crate) UnixStream);

impl Socket {
    pub(crate) fn new(stream: UnixStream, buffer: usize) -> Result<Self> {
        sockopt::set_socket_send_buffer_size(&stream, buffer)
            .context(ErrorKind::Unusable, &format!("TFWIRE_UNIX_BUFFER={buffer}"))?;
        Ok(Self(stream))
    }
}

impl Stream for Socket {
    unsafe fn write(&mut self, from: &[Segment]) -> Result<usize> {
        // SAFETY: the caller vouches for the memory.
        let bytes = |run: &Segment| IoSlice::new(unsafe { slice::from_raw_parts(run.data, run.len) });
        let runs: Vec<_> = from.iter().map(bytes).collect();
        // Without the flag, a lost peer raises SIGPIPE.
        match sendmsg(&self.0, &runs, &mut Default::default(), SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            sent => sent.context(ErrorKind::Broken, "sending"),
        }
    }

    unsafe fn read(&mut self, into: &[Segment]) -> Result<usize> {
        // SAFETY: the caller vouches for the memory.
        let bytes = |run: &Segment| IoSliceMut::new(unsafe { slice::from_raw_parts_mut(run.data, run.len) });
        match readv(&self.0, &mut into.iter().map(bytes).collect::<Vec<_>>()) {
            Ok(0) => Err(ErrorKind::Broken.because("the peer closed the socket")),
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            received => received.context(ErrorKind::Broken, "receiving"),
        }
    }
}
