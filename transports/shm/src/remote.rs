//! The peer's memory, by `process_vm_readv`.

use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, ptr};

use tfwire_api::Segment;

use crate::handshake::{Offer, Password};

/// A process whose memory this one has been shown to be able to read.
#[derive(Clone, Copy)]
pub(crate) struct Process(libc::pid_t);

impl Process {
    /// Tries a real read of the process behind `socket`. Yama, seccomp, user ids and pid namespaces can each
    /// forbid it, and not all of them can be queried.
    pub(crate) fn probe(socket: &OwnedFd, offer: &Offer) -> io::Result<Self> {
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        let (fd, value) = (socket.as_raw_fd(), (&raw mut peer).cast());
        // SAFETY: `value` has room for `len` bytes.
        if unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut len) } != 0 {
            return Err(io::Error::last_os_error());
        }
        if peer.pid == 0 {
            return Err(io::Error::other("it is in another pid namespace"));
        }
        let (process, mut password) = (Self(peer.pid), Password::default());
        // SAFETY: the array is ours.
        unsafe { process.read(offer.password_address, password.as_mut_slice().into())? };
        if password != offer.password {
            return Err(io::Error::other("its pid names another process here"));
        }
        Ok(process)
    }

    /// Fills `into` from `address`.
    ///
    /// # Safety
    /// `into` is writable host memory.
    pub(crate) unsafe fn read(self, address: u64, into: Segment) -> io::Result<()> {
        let local = libc::iovec { iov_base: into.data.cast(), iov_len: into.len };
        let remote =
            libc::iovec { iov_base: ptr::without_provenance_mut(address as usize), iov_len: into.len };
        // SAFETY: the caller vouches for the local range, and the kernel checks the remote one.
        match unsafe { libc::process_vm_readv(self.0, &local, 1, &remote, 1, 0) } {
            ..0 => Err(io::Error::last_os_error()),
            read if read as usize == into.len => Ok(()),
            _ => Err(io::Error::other("part of the range is not mapped")),
        }
    }
}
