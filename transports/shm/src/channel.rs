//! The two rings as a byte stream. A Unix socket serves as their doorbell, and also passes file descriptors.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, SendFlags};
use tfwire_api::stream::Stream;
use tfwire_api::{Context, ErrorKind, Result, Segment, Wait};

use crate::descriptors;
use crate::region::SharedRings;
use crate::ring::RingEnd;

/// The byte that accompanies a descriptor. A wake-up is a zero byte.
const DESCRIPTOR: u8 = 1;

/// Is called with each descriptor that arrives, or with `None` if the process had no descriptor to spare.
pub(crate) type OnDescriptor<'a> = &'a mut dyn FnMut(Option<OwnedFd>);

pub(crate) struct RingStream {
    pub(crate) region: SharedRings,
    pub(crate) doorbell: OwnedFd,
}

impl RingStream {
    /// Asks the peer to ring the doorbell when there is room to send, or something to receive.
    pub(crate) fn arm(
        &mut self,
        sending: bool,
        receiving: bool,
        on_descriptor: OnDescriptor<'_>,
    ) -> Result<Wait> {
        let hung_up = self.read_doorbell(on_descriptor);
        if (sending && !self.region.outgoing.may_sleep()?)
            || (receiving && !self.region.incoming.may_sleep()?)
        {
            return Ok(Wait::Ready);
        }
        // Reported only now, so that what the peer wrote before it went is still delivered.
        if hung_up {
            return Err(ErrorKind::Broken.because("the peer closed the connection"));
        }
        Ok(Wait::readable(self.doorbell.as_raw_fd()))
    }

    pub(crate) fn send_descriptor(&self, descriptor: OwnedFd) -> Result<()> {
        descriptors::send(&self.doorbell, &[DESCRIPTOR], descriptor.as_fd())
            .context(ErrorKind::Refused, "passing a file descriptor to the peer")
    }

    /// Reads all wake-ups and descriptors, and returns whether the peer has closed the socket.
    pub(crate) fn read_doorbell(&self, on_descriptor: OnDescriptor<'_>) -> bool {
        let mut bytes = [0; 64];
        loop {
            match descriptors::receive(&self.doorbell, &mut bytes) {
                Ok((0, _)) => return true,
                // The kernel ends a read at each descriptor.
                Ok((len, descriptor)) if bytes[..len].contains(&DESCRIPTOR) => on_descriptor(descriptor),
                Ok((len, _)) if len < bytes.len() => return false,
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return errno != Errno::AGAIN,
            }
        }
    }
}

/// # Safety
/// As for [`RingEnd::copy`].
unsafe fn copy(end: &mut RingEnd, doorbell: &OwnedFd, segments: &[Segment]) -> Result<usize> {
    // SAFETY: by the caller.
    let copied = unsafe { end.copy(segments)? };
    if copied > 0 && end.take_wake_request() {
        // Errors are harmless: a full socket holds enough wake-ups, and `arm` notices a closed one.
        let _ = net::send(doorbell, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }
    Ok(copied)
}

impl Stream for RingStream {
    unsafe fn write(&mut self, from: &[Segment]) -> Result<usize> {
        // SAFETY: by the caller.
        unsafe { copy(&mut self.region.outgoing, &self.doorbell, from) }
    }

    unsafe fn read(&mut self, into: &[Segment]) -> Result<usize> {
        // SAFETY: by the caller.
        unsafe { copy(&mut self.region.incoming, &self.doorbell, into) }
    }
}
