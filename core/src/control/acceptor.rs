//! The data port, and the accepted connections that have not shown the secret and the token yet.

use std::collections::BTreeMap;
use std::io;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use mio::net::TcpListener;
use mio::{Interest, Registry, Token};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use subtle::ConstantTimeEq;

use super::Context;
use super::channel::{Channel, Record};
use super::message::Message;
use super::socket::Socket;
use crate::Code;
use crate::fork::CloseOnFork;

pub(super) const TOKEN: Token = Token(usize::MAX - 1);
/// Beyond this the oldest is dropped, so that unauthenticated peers cannot use up the descriptors.
const MAX_PENDING: usize = 512;
/// A peer starts its handshake as soon as it is connected. This is enough for the packet to be lost three
/// times.
const FIRST_RECORD_TIMEOUT: Duration = Duration::from_secs(3);

/// A connection that has been authenticated.
pub(super) enum Accepted {
    Peer { socket: Socket, name: String, peer_timeout: Duration },
    Link { socket: io::Result<TcpStream>, number: u64 },
}

pub(super) struct Acceptor {
    listeners: Vec<(CloseOnFork, TcpListener)>,
    /// With the times at which they came, oldest first.
    pending: BTreeMap<Token, (Socket, Instant)>,
    has_warned: bool,
}

impl Acceptor {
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
        Ok(Self { listeners, pending: BTreeMap::new(), has_warned: false })
    }

    /// Accepts some connections, and says whether there may be more.
    pub(super) fn accept(&mut self, context: &mut Context, now: Instant) -> bool {
        let mut has_more = false;
        for index in 0..self.listeners.len() {
            has_more |= self.accept_at(index, context, now);
        }
        has_more
    }

    fn accept_at(&mut self, index: usize, context: &mut Context, now: Instant) -> bool {
        // Few enough that each is read before it is the oldest.
        for _ in 0..MAX_PENDING / 8 {
            let listener = &self.listeners[index].1;
            let stream = match listener.accept() {
                Ok((stream, _)) => stream,
                // A raised limit lets the connection in at the next try. Otherwise the sweep tries again.
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                    return has_connection(listener) && context.make_room_to_accept().is_ok();
                }
                Err(_) => return false,
            };
            let (token, channel) =
                (context.next_token(), Channel::listener(&context.runtime.settings().secret));
            if let Ok(socket) = channel.and_then(|it| Socket::new(stream, it, &context.registry, token)) {
                self.pending.insert(token, (socket, now));
            }
            if self.pending.len() > MAX_PENDING {
                self.drop_one();
            }
        }
        true
    }

    /// The connections whose time is up. Read each once more: this process may be the one that was stopped.
    pub(super) fn overdue(&self, context: &Context, now: Instant) -> Vec<Token> {
        let overdue =
            self.pending.iter().filter(|(_, (socket, since))| now >= deadline(socket, *since, context));
        overdue.map(|(&token, _)| token).collect()
    }

    /// Reads from a pending connection, if `token` is one's.
    pub(super) fn receive(&mut self, token: Token, context: &Context, now: Instant) -> Option<Accepted> {
        let (socket, since) = self.pending.get_mut(&token)?;
        let (was_open, record) = (socket.channel.is_open(), socket.receive().transpose());
        socket.flush();
        if socket.channel.is_open() != was_open {
            *since = now;
        }
        if record.is_none() && now < deadline(socket, *since, context) {
            return None;
        }
        let (mut socket, _) = self.pending.remove(&token)?;
        let is_ours = |shown: &[u8]| bool::from(shown.ct_eq(&context.ticket.token));
        let reason = match record {
            Some(Ok(Record::Message(Message::Hello { token, peer_timeout, name }))) if is_ours(&token) => {
                return Some(Accepted::Peer { socket, name, peer_timeout });
            }
            Some(Ok(Record::Attach(number))) => {
                return Some(Accepted::Link { socket: socket.into_stream(&context.registry), number });
            }
            Some(Ok(_)) => "the token is not this endpoint's, which may have restarted".to_owned(),
            Some(Err(error)) if error.code == Code::Unauthenticated && !self.has_warned => {
                self.has_warned = true;
                let from = socket.peer_address().map_or_else(|it| it.to_string(), |it| it.to_string());
                tracing::warn!("{} refused a connection from {from}: {error}", context.ticket.name);
                error.message
            }
            Some(Err(error)) => error.message,
            // No reason is sent, so a peer that was only slow dials again.
            None => return None,
        };
        tracing::debug!("turned away {:?}: {reason}", socket.peer_address().ok());
        socket.channel.refuse(reason);
        socket.close(&context.registry);
        None
    }

    /// Connections that have completed the handshake are dropped last.
    fn drop_one(&mut self) {
        match self.pending.iter().find(|(_, (socket, _))| !socket.channel.is_open()) {
            Some((&token, _)) if Some(&token) != self.pending.keys().next_back() => {
                drop(self.pending.remove(&token))
            }
            _ => drop(self.pending.pop_first()),
        }
    }
}

/// Linux reports a lack of descriptors before it looks for a connection.
fn has_connection(listener: &TcpListener) -> bool {
    poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

fn deadline(socket: &Socket, since: Instant, context: &Context) -> Instant {
    let timeout = context.runtime.settings().connect_timeout;
    since + if socket.channel.is_open() { timeout } else { timeout.min(FIRST_RECORD_TIMEOUT) }
}
