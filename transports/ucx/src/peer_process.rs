//! Watches the peer's process. UCX reads its memory by pid, and would not notice if the pid had been reused.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

pub(crate) struct PeerProcess {
    pid: libc::pid_t,
    /// A pidfd, which unlike the pid never comes to mean another process.
    handle: OwnedFd,
}

impl PeerProcess {
    /// For a peer on another machine this finds nothing, or an unrelated process, which is harmless to watch.
    pub(crate) fn find(pid: libc::pid_t) -> Option<Self> {
        // SAFETY: the call takes no pointer, and returns a new descriptor.
        unsafe {
            let handle = libc::syscall(libc::SYS_pidfd_open, pid, 0);
            (handle >= 0).then(|| Self { pid, handle: OwnedFd::from_raw_fd(handle as _) })
        }
    }

    pub(crate) fn is_replaced(&self) -> bool {
        let is_gone = |result| result < 0 && io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH);
        let (handle, no_details) = (self.handle.as_raw_fd(), std::ptr::null::<libc::siginfo_t>());
        // SAFETY: signal 0 only asks whether there is such a process.
        unsafe {
            is_gone(libc::syscall(libc::SYS_pidfd_send_signal, handle, 0, no_details, 0))
                && !is_gone(libc::kill(self.pid, 0).into())
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::{self, Command};

    use super::*;

    #[test]
    fn a_process_is_replaced_only_once_another_has_its_pid() {
        let mut child = Command::new("true").spawn().unwrap();
        let peer_process = PeerProcess::find(child.id() as _).unwrap();
        assert!(!peer_process.is_replaced());
        child.wait().unwrap();
        assert!(!peer_process.is_replaced());
        assert!(PeerProcess { pid: process::id() as _, ..peer_process }.is_replaced());
    }
}
