//! Watches a link's own socket, through a duplicate.
//!
//! A router or firewall can drop that flow and pass the heartbeats. And a send completes when the kernel
//! has taken it, but Linux discards what is unsent if a closed socket receives anything. So the duplicate
//! stays open until the peer has acknowledged every byte.

use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use rustix::net::{RecvFlags, recv, sockopt};
use tfwire_api::fork::PerProcess;
use tfwire_api::sync::Mutex;

use crate::fork::CloseOnFork;

/// How often a socket is asked whether its last bytes have arrived. No event says so.
pub(super) const LINGER_POLL: Duration = Duration::from_millis(2);
/// Often enough for a NAT to remember a link that is idle.
const KEEP_ALIVE: Duration = Duration::from_secs(30);
/// `tcpi_state` after a reset.
const TCP_CLOSE: u8 = 7;

/// For the exit of a process that never closes its endpoints, as TensorFlow's servers do not.
static OPEN: PerProcess<Mutex<Vec<Weak<Duplicate>>>> = PerProcess::new();

pub(super) struct DataSocket {
    duplicate: Arc<Duplicate>,
    resending_since: Option<Instant>,
}

struct Duplicate {
    _close_on_fork: CloseOnFork,
    stream: TcpStream,
    peer_timeout: Duration,
}

/// A wait for the peer's kernel to acknowledge all that was written before the wait began.
pub(super) struct Linger {
    duplicate: Weak<Duplicate>,
    target: u64,
    acknowledged: u64,
    last_progress: Instant,
}

pub(super) fn keep_alive(socket: &TcpStream) -> io::Result<()> {
    sockopt::set_tcp_keepidle(socket, KEEP_ALIVE)?;
    Ok(sockopt::set_socket_keepalive(socket, true)?)
}

impl DataSocket {
    pub(super) fn of(socket: &TcpStream, peer_timeout: Duration) -> io::Result<Self> {
        static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
        if !IS_INSTALLED.swap(true, Relaxed) {
            // SAFETY: the handler touches only this module's state.
            unsafe { libc::atexit(linger_at_exit) };
        }
        keep_alive(socket)?;
        let stream = socket.try_clone()?;
        let duplicate =
            Arc::new(Duplicate { _close_on_fork: CloseOnFork::new(&stream), stream, peer_timeout });
        let mut open = OPEN.get().lock();
        open.retain(|it| it.strong_count() > 0);
        open.push(Arc::downgrade(&duplicate));
        Ok(Self { duplicate, resending_since: None })
    }

    /// How long the kernel has been resending with no answer. A receiver that is slow, or even frozen,
    /// still has its kernel answer.
    pub(super) fn blocked_for(&mut self, now: Instant) -> Duration {
        let info = self.duplicate.info();
        self.resending_since = (info.tcpi_retransmits > 0).then(|| self.resending_since.unwrap_or(now));
        let unanswered = Duration::from_millis(info.tcpi_last_ack_recv.into());
        self.resending_since.map_or(Duration::ZERO, |since| unanswered.min(now - since))
    }

    pub(super) fn linger(&self, now: Instant) -> Linger {
        Linger::new(&self.duplicate, now)
    }

    /// Drops what has arrived, since the peer may be lingering too. The link must have stopped reading.
    pub(super) fn discard_input(&self) {
        // With TRUNC, TCP copies nothing.
        let _ = recv(&self.duplicate.stream, &mut [0; 64 << 10], RecvFlags::TRUNC | RecvFlags::DONTWAIT);
    }
}

impl Duplicate {
    /// All zeros, where the kernel will not say.
    fn info(&self) -> libc::tcp_info {
        let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
        // SAFETY: the structure is made of integers, and has room for `len` bytes.
        unsafe {
            let mut info: libc::tcp_info = mem::zeroed();
            let fd = self.stream.as_raw_fd();
            libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len);
            info
        }
    }

    fn unacknowledged(&self) -> u64 {
        let mut len: libc::c_int = 0;
        // SAFETY: the result has its place. On a socket this request is SIOCOUTQ.
        unsafe { libc::ioctl(self.stream.as_raw_fd(), libc::TIOCOUTQ, &mut len) };
        len as u64
    }
}

impl Linger {
    fn new(duplicate: &Arc<Duplicate>, now: Instant) -> Self {
        // In this order, so that an acknowledgement in between makes the target too high, and not too low.
        let unacknowledged = duplicate.unacknowledged();
        let acknowledged = duplicate.info().tcpi_bytes_acked;
        let target = acknowledged + unacknowledged;
        Self { duplicate: Arc::downgrade(duplicate), target, acknowledged, last_progress: now }
    }

    /// Whether the bytes have arrived, or never will: the peer is lost, or takes none for its timeout.
    pub(super) fn is_over(&mut self, now: Instant) -> bool {
        let Some(duplicate) = self.duplicate.upgrade() else { return true };
        let info = duplicate.info();
        if info.tcpi_bytes_acked > self.acknowledged {
            self.acknowledged = info.tcpi_bytes_acked;
            self.last_progress = now;
        }
        self.acknowledged >= self.target
            || duplicate.unacknowledged() == 0
            || info.tcpi_state == TCP_CLOSE
            || now.saturating_duration_since(self.last_progress) >= duplicate.peer_timeout
    }
}

extern "C" fn linger_at_exit() {
    let open = mem::take(&mut *OPEN.get().lock());
    let now = Instant::now();
    let mut lingers: Vec<_> = open.iter().filter_map(Weak::upgrade).map(|it| Linger::new(&it, now)).collect();
    loop {
        lingers.retain_mut(|linger| !linger.is_over(Instant::now()));
        if lingers.is_empty() {
            return;
        }
        thread::sleep(LINGER_POLL);
    }
}
