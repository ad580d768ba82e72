//! The data port, and the callers that have not shown the secret and the token yet.

use std::collections::BTreeMap;
use std::io;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use mio::net::TcpListener;
use mio::{Interest, Registry, Token};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use subtle::ConstantTimeEq;

use super::Local;
use super::channel::{Channel, Heard};
use super::message::Message;
use super::socket::Socket;
use crate::Code;
use crate::fork::CloseOnFork;

pub(super) const TOKEN: Token = Token(usize::MAX - 1);
/// Beyond this the oldest is dropped, so that strangers cannot use up the descriptors.
const MAX_CALLERS: usize = 512;
/// A peer knocks as soon as it is connected. This is enough for the packet to be lost three times.
const FIRST_WORD: Duration = Duration::from_secs(3);

/// A caller that has been let in.
pub(super) enum Admitted {
    Peer { socket: Socket, name: String, patience: Duration },
    Link { socket: io::Result<TcpStream>, number: u64 },
}

pub(super) struct Door {
    listeners: Vec<(CloseOnFork, TcpListener)>,
    /// With the times at which they came, oldest first.
    callers: BTreeMap<Token, (Socket, Instant)>,
    has_warned: bool,
}

impl Door {
    pub(super) fn new(
        listeners: impl Iterator<Item = std::net::TcpListener>,
        registry: &Registry,
    ) -> io::Result<Self> {
        let register = |listener| {
            let mut listener = TcpListener::from_std(listener);
            registry.register(&mut listener, TOKEN, Interest::READABLE)?;
            Ok((CloseOnFork::new(&listener), listener))
        };
        let listeners = listeners.map(register).collect::<io::Result<_>>()?;
        Ok(Self { listeners, callers: BTreeMap::new(), has_warned: false })
    }

    /// Accepts some callers, and says whether there may be more.
    pub(super) fn accept(&mut self, local: &mut Local, now: Instant) -> bool {
        let mut has_more = false;
        for index in 0..self.listeners.len() {
            has_more |= self.accept_at(index, local, now);
        }
        has_more
    }

    fn accept_at(&mut self, index: usize, local: &mut Local, now: Instant) -> bool {
        // Few enough that each is heard before it is the oldest.
        for _ in 0..MAX_CALLERS / 8 {
            let listener = &self.listeners[index].1;
            let stream = match listener.accept() {
                Ok((stream, _)) => stream,
                // A raised limit lets the caller in at the next try. Otherwise the sweep tries again.
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                    return has_caller(listener) && local.make_room_for_caller().is_ok();
                }
                Err(_) => return false,
            };
            let (token, channel) = (local.next_token(), Channel::listener(&local.runtime.settings().secret));
            if let Ok(socket) = channel.and_then(|it| Socket::new(stream, it, &local.registry, token)) {
                self.callers.insert(token, (socket, now));
            }
            if self.callers.len() > MAX_CALLERS {
                self.drop_one();
            }
        }
        true
    }

    /// The callers whose time is up. Hear each once more: this process may be the one that was stopped.
    pub(super) fn overdue(&self, local: &Local, now: Instant) -> Vec<Token> {
        let overdue =
            self.callers.iter().filter(|(_, (socket, since))| now >= deadline(socket, *since, local));
        overdue.map(|(&token, _)| token).collect()
    }

    /// Hears what a caller has said, if `token` is a caller's.
    pub(super) fn hear(&mut self, token: Token, local: &Local, now: Instant) -> Option<Admitted> {
        let (socket, since) = self.callers.get_mut(&token)?;
        let (was_open, heard) = (socket.channel.is_open(), socket.receive().transpose());
        socket.flush();
        if socket.channel.is_open() != was_open {
            *since = now;
        }
        if heard.is_none() && now < deadline(socket, *since, local) {
            return None;
        }
        let (mut socket, _) = self.callers.remove(&token)?;
        let is_ours = |shown: &[u8]| bool::from(shown.ct_eq(&local.ticket.token));
        let reason = match heard {
            Some(Ok(Heard::Message(Message::Hello { token, patience, name }))) if is_ours(&token) => {
                return Some(Admitted::Peer { socket, name, patience });
            }
            Some(Ok(Heard::Attach(number))) => {
                return Some(Admitted::Link { socket: socket.into_stream(&local.registry), number });
            }
            Some(Ok(_)) => "the token is not this endpoint's, which may have restarted".to_owned(),
            Some(Err(error)) if error.code == Code::Unauthenticated && !self.has_warned => {
                self.has_warned = true;
                let from = socket.peer_address().map_or_else(|it| it.to_string(), |it| it.to_string());
                tracing::warn!("{} turned away a caller from {from}: {error}", local.ticket.name);
                error.message
            }
            Some(Err(error)) => error.message,
            // Without a word, which a peer that was only slow takes as a reason to call again.
            None => return None,
        };
        tracing::debug!("turned away {:?}: {reason}", socket.peer_address().ok());
        socket.channel.refuse(reason);
        socket.close(&local.registry);
        None
    }

    /// A caller that has knocked is the last to go.
    fn drop_one(&mut self) {
        match self.callers.iter().find(|(_, (socket, _))| !socket.channel.is_open()) {
            Some((&token, _)) if Some(&token) != self.callers.keys().next_back() => {
                drop(self.callers.remove(&token))
            }
            _ => drop(self.callers.pop_first()),
        }
    }
}

/// Linux reports a lack of descriptors before it looks for a caller.
fn has_caller(listener: &TcpListener) -> bool {
    poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

fn deadline(caller: &Socket, since: Instant, local: &Local) -> Instant {
    let timeout = local.runtime.settings().connect_timeout;
    since + if caller.channel.is_open() { timeout } else { timeout.min(FIRST_WORD) }
}
