//! Watches a link's own socket. A router or firewall can drop that flow and pass the heartbeats.

use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};
use std::{io, mem};

use rustix::net::sockopt;

/// Often enough for a NAT to remember a link that is idle.
const KEEP_ALIVE: Duration = Duration::from_secs(30);

pub(super) struct Path {
    socket: TcpStream,
    resending_since: Option<Instant>,
}

impl Path {
    pub(super) fn of(socket: &TcpStream) -> io::Result<Self> {
        sockopt::set_tcp_keepidle(socket, KEEP_ALIVE)?;
        sockopt::set_socket_keepalive(socket, true)?;
        Ok(Self { socket: socket.try_clone()?, resending_since: None })
    }

    /// How long the kernel has been resending with no answer. A receiver that is slow, or even frozen,
    /// still has its kernel answer.
    pub(super) fn blocked_for(&mut self, now: Instant) -> Duration {
        let info = self.info();
        self.resending_since = (info.tcpi_retransmits > 0).then(|| self.resending_since.unwrap_or(now));
        let unanswered = Duration::from_millis(info.tcpi_last_ack_recv.into());
        self.resending_since.map_or(Duration::ZERO, |since| unanswered.min(now - since))
    }

    /// All zeros, where the kernel will not say.
    fn info(&self) -> libc::tcp_info {
        let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
        // SAFETY: the structure is made of integers, and has room for `len` bytes.
        unsafe {
            let mut info: libc::tcp_info = mem::zeroed();
            libc::getsockopt(
                self.socket.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &mut len,
            );
            info
        }
    }
}
