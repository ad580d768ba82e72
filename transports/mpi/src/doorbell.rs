//! The socket beside MPI, which lets a rank sleep.
//!
//! Each byte is a number of messages sent. The bell and the message take different paths, so a
//! receiver that was rung polls until it has as many messages. A zero only asks it to drive MPI once.

use std::io::{ErrorKind::WouldBlock, Read, Write};
use std::net::TcpStream;

pub(crate) struct Doorbell {
    socket: TcpStream,
    /// Messages sent but not yet rung for.
    owed: u64,
    announced: u64,
    has_rung: bool,
    has_ended: bool,
}

impl Doorbell {
    pub(crate) fn new(socket: TcpStream) -> Self {
        Self { socket, owed: 0, announced: 0, has_rung: false, has_ended: false }
    }

    pub(crate) fn socket(&self) -> &TcpStream {
        &self.socket
    }

    pub(crate) fn count_message(&mut self) {
        self.owed += 1;
    }

    /// Rings for the messages counted, as far as the socket has room, and returns how many are left.
    pub(crate) fn ring(&mut self) -> u64 {
        while self.owed > 0 {
            let count = u8::try_from(self.owed).unwrap_or(u8::MAX);
            if !self.write(count) {
                break;
            }
            self.owed -= u64::from(count);
        }
        self.owed
    }

    pub(crate) fn nudge(&mut self) {
        self.write(0);
    }

    /// A peer that is gone needs no bell, so only a full socket counts as failure.
    fn write(&mut self, byte: u8) -> bool {
        !self.socket.write(&[byte]).is_err_and(|error| error.kind() == WouldBlock)
    }

    /// Takes in what has been rung, and says whether there was anything.
    pub(crate) fn listen(&mut self) -> bool {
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
