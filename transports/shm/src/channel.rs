//! The rings as a stream, with a socket for a doorbell.

use std::os::fd::{AsRawFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use tfwire_api::stream::Stream;
use tfwire_api::{ErrorKind, Result, Segment, Wait};

use crate::region::Region;
use crate::ring::Half;

pub(crate) struct Channel {
    pub(crate) region: Region,
    pub(crate) doorbell: OwnedFd,
}

impl Channel {
    /// Asks the peer to ring when there is room to send, or something to receive.
    pub(crate) fn arm(&mut self, sending: bool, receiving: bool) -> Result<Wait> {
        let hung_up = self.silence_doorbell();
        if (sending && !self.region.outgoing.may_sleep()?)
            || (receiving && !self.region.incoming.may_sleep()?)
        {
            return Ok(Wait::Ready);
        }
        // Only now: what the peer wrote before it went is still good.
        if hung_up {
            return Err(ErrorKind::Broken.because("the peer closed the connection"));
        }
        Ok(Wait::readable(self.doorbell.as_raw_fd()))
    }

    /// Reads past rings, and says whether the peer has closed the socket.
    fn silence_doorbell(&self) -> bool {
        let mut rings = [0; 64];
        loop {
            match net::recv(&self.doorbell, &mut rings, RecvFlags::DONTWAIT) {
                Ok((0, _)) => return true,
                Ok((len, _)) if len < rings.len() => return false,
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return errno != Errno::AGAIN,
            }
        }
    }
}

/// # Safety
/// As for [`Half::copy`].
unsafe fn copy(half: &mut Half, doorbell: &OwnedFd, segments: &[Segment]) -> Result<usize> {
    // SAFETY: by the caller.
    let copied = unsafe { half.copy(segments)? };
    if copied > 0 && half.takes_sleeper() {
        // A full socket has rung enough, and `arm` finds a closed one.
        let _ = net::send(doorbell, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }
    Ok(copied)
}

impl Stream for Channel {
    unsafe fn write(&mut self, from: &[Segment]) -> Result<usize> {
        // SAFETY: by the caller.
        unsafe { copy(&mut self.region.outgoing, &self.doorbell, from) }
    }

    unsafe fn read(&mut self, into: &[Segment]) -> Result<usize> {
        // SAFETY: by the caller.
        unsafe { copy(&mut self.region.incoming, &self.doorbell, into) }
    }
}
