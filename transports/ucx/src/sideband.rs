//! The socket beside UCX. It carries two things in its life.
//!
//! **Ready**, a byte: the lanes need both sides driven, so neither is connected until both are.
//!
//! **Retraction**, a message number: on one machine the receiver copies a large message out of the
//! sender's memory, and nothing can stop it. A sender that closes with such messages unread names
//! the first, and keeps the memory until the peer's kernel has that number. The receiver looks here
//! after every message, so it never accepts bytes that it read from memory already reused.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::AsRawFd;

use tfwire_api::{Context, ErrorKind, Result};

use crate::neighbour::Neighbour;

const READY: usize = 1;
const RETRACTION: usize = size_of::<u64>();

pub(crate) struct Sideband {
    socket: TcpStream,
    neighbour: Option<Neighbour>,
    heard: [u8; READY + RETRACTION],
    heard_len: usize,
    ended: bool,
}

impl Sideband {
    pub(crate) fn new(socket: TcpStream, neighbour: Option<Neighbour>) -> Self {
        Self { socket, neighbour, heard: [0; READY + RETRACTION], heard_len: 0, ended: false }
    }

    /// The peer's `port`, at the address by which the core reached it: in IPv4 form if it has one.
    pub(crate) fn peer(&self, wants_ipv6: bool, port: u16) -> Result<SocketAddr> {
        let mut address = self.socket.peer_addr().context(ErrorKind::Unreachable, "finding the peer")?;
        let is_local = !wants_ipv6 && address.ip() == Ipv6Addr::LOCALHOST;
        address.set_ip(if is_local { Ipv4Addr::LOCALHOST.into() } else { address.ip().to_canonical() });
        address.set_port(port);
        Ok(address)
    }

    pub(crate) fn say_ready(&mut self) -> Result<()> {
        self.socket.write_all(&[1]).context(ErrorKind::Unreachable, "the peer gave up connecting")
    }

    pub(crate) fn peer_is_ready(&mut self) -> Result<bool> {
        self.listen();
        if self.heard_len < READY && self.ended {
            return Err(ErrorKind::Unreachable.because("the peer gave up connecting"));
        }
        Ok(self.heard_len >= READY)
    }

    /// Takes back the message with this number, and all later ones.
    pub(crate) fn retract(&mut self, first: u64) {
        // It fails only if the peer has closed its link, and then it accepts nothing anyway.
        let _ = self.socket.write_all(&first.to_le_bytes());
    }

    /// Whether the peer's kernel has all that was said, or the peer no longer cares.
    pub(crate) fn is_delivered(&mut self) -> bool {
        self.listen();
        let mut unacknowledged: libc::c_int = 0;
        // SAFETY: this request writes one integer.
        let asked = unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::TIOCOUTQ, &mut unacknowledged) };
        self.ended || (asked == 0 && unacknowledged == 0)
    }

    /// Fails if the peer has taken back the message with this number, or it may be another's bytes.
    pub(crate) fn confirm(&mut self, message: u64) -> Result<()> {
        self.listen();
        match self.heard[READY.min(self.heard_len)..self.heard_len].try_into().map(u64::from_le_bytes) {
            Ok(first) if message >= first => {
                Err(ErrorKind::Broken.because("the peer closed the link before its message was read"))
            }
            _ if self.ended && self.neighbour.as_ref().is_some_and(Neighbour::is_replaced) => {
                Err(ErrorKind::Broken.because("the peer has ended, and another process has its pid"))
            }
            _ => Ok(()),
        }
    }

    fn listen(&mut self) {
        while !self.ended && self.heard_len < self.heard.len() {
            match self.socket.read(&mut self.heard[self.heard_len..]) {
                Ok(len @ 1..) => self.heard_len += len,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Ok(0) | Err(_) => self.ended = true,
            }
        }
    }
}
