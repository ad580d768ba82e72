//! A socket beside MPI that announces messages, so that an idle rank can sleep on it.
//!
//! Each byte is a number of messages sent. The announcement and the message take different paths, so a
//! receiver polls MPI until it has as many messages as were announced. A zero only asks it to poll MPI once.

use std::io::{ErrorKind::WouldBlock, Read, Write};
use std::net::TcpStream;

pub(crate) struct Doorbell {
    socket: TcpStream,
    /// Messages sent but not yet announced.
    unannounced: u64,
    announced: u64,
    has_rung: bool,
    has_ended: bool,
}

impl Doorbell {
    pub(crate) fn new(socket: TcpStream) -> Self {
        Self { socket, unannounced: 0, announced: 0, has_rung: false, has_ended: false }
    }

    pub(crate) fn socket(&self) -> &TcpStream {
        &self.socket
    }

    pub(crate) fn count_message(&mut self) {
        self.unannounced += 1;
    }

    /// Announces the counted messages, as far as the socket has room, and returns how many are left.
    pub(crate) fn ring(&mut self) -> u64 {
        while self.unannounced > 0 {
            let count = u8::try_from(self.unannounced).unwrap_or(u8::MAX);
            if !self.write(count) {
                break;
            }
            self.unannounced -= u64::from(count);
        }
        self.unannounced
    }

    /// Asks the peer to poll MPI once.
    pub(crate) fn wake_peer(&mut self) {
        self.write(0);
    }

    /// Fails only if the socket is full. A peer that is gone needs no announcement.
    fn write(&mut self, byte: u8) -> bool {
        !self.socket.write(&[byte]).is_err_and(|error| error.kind() == WouldBlock)
    }

    /// Reads the peer's announcements, and returns whether there were any.
    pub(crate) fn read_rings(&mut self) -> bool {
        let mut counts = [0; 4096];
        match self.socket.read(&mut counts) {
            Ok(len @ 1..) => {
                self.announced += counts[..len].iter().map(|&count| u64::from(count)).sum::<u64>();
                self.has_rung = true;
                return true;
            }
            Err(error) if error.kind() == WouldBlock => {}
            Ok(0) | Err(_) => self.has_ended = true,
        }
        false
    }

    /// How many messages the peer is known to have sent.
    pub(crate) fn announced(&self) -> u64 {
        self.announced
    }

    pub(crate) fn has_rung(&self) -> bool {
        self.has_rung
    }

    /// Whether the peer has died, or has closed its link and has no send left in flight.
    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended
    }
}
