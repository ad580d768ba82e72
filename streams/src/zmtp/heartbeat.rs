//! Keeps a sender that uses heartbeats from timing out on a reader whose buffer is full.
//!
//! The sender's pings are queued behind messages that there is no room for, so they cannot be read and
//! answered. But it takes any command as a sign of life, so the reader sends pongs without waiting for them.
//! A sender without heartbeats gets none: if it has closed its socket, they would make its kernel discard
//! undelivered data.

use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::socket::Connection;

const PING: &[u8] = b"\x04PING";
const PONG: &[u8] = b"\x04\x05\x04PONG";

#[derive(Default)]
pub(super) struct Heartbeat {
    pub(super) sender_pings: bool,
    /// How many unread bytes there were when they were last searched for a ping.
    searched: usize,
}

impl Heartbeat {
    /// To be called repeatedly while the reader's buffer is full.
    pub(super) fn keep_alive(&mut self, connection: &Connection<'_>) {
        let socket = connection.output.0;
        let unread = rustix::io::ioctl_fionread(socket).unwrap_or(0) as usize;
        let buffered = connection.input.buffer();
        if !self.sender_pings && self.searched != buffered.len() + unread {
            self.searched = buffered.len() + unread;
            let mut bytes = [buffered, &vec![0; unread]].concat();
            let _ = recv(socket, &mut bytes[buffered.len()..], RecvFlags::PEEK | RecvFlags::DONTWAIT);
            self.sender_pings = bytes.windows(PING.len()).any(|window| window == PING);
        }
        if self.sender_pings {
            // Failure is harmless: if the sender is not reading, it is not waiting for a pong either.
            let _ = send(socket, PONG, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}
