//! The socket beside UCX. It carries at most two things in each direction.
//!
//! **Ready**, a byte. Connecting the lanes needs progress at both sides, so neither reports that it is
//! connected until both are.
//!
//! **Retraction**, a message number. Within a host the receiver copies a large message out of the sender's
//! memory, and nothing can stop it. A sender that closes with such messages unread sends the number of the
//! first, and keeps the memory until the peer's kernel has that number. The receiver checks the socket after
//! every message, so it never accepts bytes that it read from memory that was already reused.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::AsRawFd;

use tfwire_api::{Context, ErrorKind, Result};

use crate::peer_process::PeerProcess;

const READY: usize = 1;
const RETRACTION: usize = size_of::<u64>();

pub(crate) struct Sideband {
    socket: TcpStream,
    peer_process: Option<PeerProcess>,
    received: [u8; READY + RETRACTION],
    received_len: usize,
    ended: bool,
}

impl Sideband {
    pub(crate) fn new(socket: TcpStream, peer_process: Option<PeerProcess>) -> Self {
        Self { socket, peer_process, received: [0; READY + RETRACTION], received_len: 0, ended: false }
    }

    /// The peer's `port`, at the address by which the core reached it: in IPv4 form if it has one.
    pub(crate) fn peer(&self, wants_ipv6: bool, port: u16) -> Result<SocketAddr> {
        let mut address = self.socket.peer_addr().context(ErrorKind::Unreachable, "finding the peer")?;
        let is_local = !wants_ipv6 && address.ip() == Ipv6Addr::LOCALHOST;
        address.set_ip(if is_local { Ipv4Addr::LOCALHOST.into() } else { address.ip().to_canonical() });
        address.set_port(port);
        Ok(address)
    }

    pub(crate) fn send_ready(&mut self) -> Result<()> {
        self.socket.write_all(&[1]).context(ErrorKind::Unreachable, "the peer gave up connecting")
    }

    /// As far as [`peer_is_ready`](Self::peer_is_ready) has read.
    pub(crate) fn has_peer_said_ready(&self) -> bool {
        self.received_len >= READY
    }

    pub(crate) fn peer_is_ready(&mut self) -> Result<bool> {
        self.receive();
        if self.received_len < READY && self.ended {
            return Err(ErrorKind::Unreachable.because("the peer gave up connecting"));
        }
        Ok(self.received_len >= READY)
    }

    /// Retracts the message with this number, and all later ones.
    pub(crate) fn retract(&mut self, first: u64) {
        // It fails only if the peer has closed its link, and then it accepts nothing anyway.
        let _ = self.socket.write_all(&first.to_le_bytes());
    }

    /// Whether the peer's kernel has acknowledged all that was written, or the peer has closed the socket.
    pub(crate) fn is_delivered(&mut self) -> bool {
        self.receive();
        let mut unacknowledged: libc::c_int = 0;
        // SAFETY: this request writes one integer.
        let asked = unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::TIOCOUTQ, &mut unacknowledged) };
        self.ended || (asked == 0 && unacknowledged == 0)
    }

    /// Fails if the peer has retracted the message with this number, or if its bytes may be another
    /// process's.
    pub(crate) fn confirm(&mut self, message: u64) -> Result<()> {
        self.receive();
        match self.received[READY.min(self.received_len)..self.received_len]
            .try_into()
            .map(u64::from_le_bytes)
        {
            Ok(first) if message >= first => {
                Err(ErrorKind::Broken.because("the peer closed the link before its message was read"))
            }
            _ if self.ended && self.peer_process.as_ref().is_some_and(PeerProcess::is_replaced) => {
                Err(ErrorKind::Broken.because("the peer has ended, and another process has its pid"))
            }
            _ => Ok(()),
        }
    }

    fn receive(&mut self) {
        while !self.ended && self.received_len < self.received.len() {
            match self.socket.read(&mut self.received[self.received_len..]) {
                Ok(len @ 1..) => self.received_len += len,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Ok(0) | Err(_) => self.ended = true,
            }
        }
    }
}
