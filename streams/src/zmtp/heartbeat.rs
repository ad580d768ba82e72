//! Keeps a sender that uses heartbeats from giving up on a reader that is full.
//!
//! Its pings wait behind the messages that there is no room for, and cannot be answered in turn. But it takes any
//! command as a sign of life. A sender without heartbeats gets none: if it has closed its socket, they would make
//! its kernel discard what it has yet to deliver.

use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::socket::Connection;

const PING: &[u8] = b"\x04PING";
const PONG: &[u8] = b"\x04\x05\x04PONG";

#[derive(Default)]
pub(super) struct Heartbeat {
    pub(super) sender_pings: bool,
    /// How many unread bytes had no ping among them at the last look.
    searched: usize,
}

impl Heartbeat {
    /// To be called again and again while the reader is full.
    pub(super) fn keep_alive(&mut self, connection: &Connection<'_>) {
        let socket = connection.output.0;
        let unread = rustix::io::ioctl_fionread(socket).unwrap_or(0) as usize;
        let buffered = connection.input.buffer();
        if !self.sender_pings
            && std::mem::replace(&mut self.searched, buffered.len() + unread) != buffered.len() + unread
        {
            let mut bytes = [buffered, &vec![0; unread]].concat();
            let _ = recv(socket, &mut bytes[buffered.len()..], RecvFlags::PEEK | RecvFlags::DONTWAIT);
            self.sender_pings = bytes.windows(PING.len()).any(|window| window == PING);
        }
        if self.sender_pings {
            // A sender that reads nothing has no timeout running.
            let _ = send(socket, PONG, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}
