//! The thread that lets peers in, agrees on transports and keeps the heartbeat.
//!
//! It moves no tensor and runs no callback, so neither can make a peer seem dead.

mod acceptor;
mod channel;
mod data_socket;
mod dialer;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod interfaces;
mod message;
mod negotiation;
mod session;
mod socket;
mod streams;

use std::collections::HashMap;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, iter, mem, thread};

use mio::{Events, Poll, Registry, Token};
use tfwire_api::Link;
use tfwire_api::sync::Mutex;

use self::acceptor::{Accepted, Acceptor};
use self::data_socket::LINGER_POLL;
pub(crate) use self::dialer::Dialer;
pub(crate) use self::interfaces::Interfaces;
pub(crate) use self::negotiation::Candidate;
use self::session::Session;
use crate::mailbox::Mailbox;
use crate::peer::{self, closed};
use crate::proto::StreamId;
use crate::unwind::{contain, panicked};
use crate::{Code, Error, Peer, Result, Runtime, Ticket, descriptors};

/// How often everything is looked at, event or not: the pool, deadlines, an acceptor that ran out of
/// descriptors.
const SWEEP: Duration = Duration::from_millis(500);

pub(crate) enum Command {
    Dialed {
        peer: Peer,
        ticket: Ticket,
        socket: Result<TcpStream>,
        is_first: bool,
    },
    Attached {
        number: u64,
        socket: Result<TcpStream>,
    },
    OpenStream {
        peer: Peer,
        id: StreamId,
    },
    /// The engine has given up on this peer.
    Failed(Peer),
    Stop,
}

/// What the control thread needs to know of its endpoint.
pub(crate) struct Setup {
    pub(crate) runtime: Runtime,
    pub(crate) ticket: Ticket,
    pub(crate) candidates: Arc<[Candidate]>,
    pub(crate) falls_back: bool,
    pub(crate) engine: Arc<Mailbox<peer::Command>>,
    /// Why a peer was last turned away for want of descriptors.
    pub(crate) shortage: Arc<Mutex<Option<Error>>>,
}

/// What the acceptor and the sessions share.
struct Context {
    runtime: Runtime,
    ticket: Ticket,
    candidates: Arc<[Candidate]>,
    falls_back: bool,
    engine: Arc<Mailbox<peer::Command>>,
    shortage: Arc<Mutex<Option<Error>>>,
    has_logged_shortage: bool,
    /// Where the data port listens on each of `TFWIRE_TCP_INTERFACES`.
    interfaces: Vec<SocketAddr>,
    dialer: Dialer,
    registry: Registry,
    tokens_used: usize,
    /// Links that were tried and not chosen, until they are quiet.
    retired: Vec<Box<dyn Link>>,
}

impl Context {
    fn next_token(&mut self) -> Token {
        self.tokens_used += 1;
        Token(self.tokens_used)
    }

    /// As [`descriptors::make_room`], before accepting a connection. It records a failure, which has no
    /// caller to return to.
    fn make_room_to_accept(&mut self) -> Result<()> {
        let Err(cause) = descriptors::make_room() else { return Ok(()) };
        let error = cause.clone().context(format_args!("{} cannot accept a connection", self.ticket.name));
        if !mem::replace(&mut self.has_logged_shortage, true) {
            tracing::warn!("{error}");
        }
        *self.shortage.lock() = Some(error);
        Err(cause)
    }

    /// Drops the retired links that have become quiet.
    fn reap_retired(&mut self) {
        for mut link in mem::take(&mut self.retired) {
            // They hold no memory of ours, so one that panics is just dropped.
            if contain(|| link.close()) == Some(false) {
                self.retired.push(link);
            } else {
                contain(|| drop(link));
            }
        }
    }

    /// Fails a peer to which nothing has been sent. The caller may fall back on another path only if the peer
    /// is `out_of_reach`. That path would hang on a frozen peer, and would admit an unauthenticated one.
    fn fail_to_connect(&self, peer: &Peer, ticket: &Ticket, cause: Error, out_of_reach: bool) {
        let mut cause = cause.context(format_args!("cannot connect to its data port {}", ticket.address()));
        if self.falls_back && out_of_reach {
            tracing::warn!(
                "tfwire cannot carry tensors from {}, so TensorFlow will use gRPC for them: {cause}",
                peer.name()
            );
            cause.code = Code::NoRoute;
        }
        peer.fail(cause);
    }
}

pub(crate) struct Control {
    poll: Poll,
    context: Context,
    acceptor: Acceptor,
    /// Each with the time at which it is due.
    sessions: HashMap<Token, (Session, Instant)>,
}

impl Control {
    pub(crate) fn new(setup: Setup, listener: TcpListener, interfaces: Interfaces) -> io::Result<Self> {
        let Setup { runtime, ticket, candidates, falls_back, engine, shortage } = setup;
        let poll = Poll::new()?;
        let dialer =
            Dialer { control: Arc::new(Mailbox::new()?), timeout: runtime.settings().connect_timeout };
        let listeners = iter::once(listener).chain(interfaces.listeners);
        let (acceptor, registry) = (Acceptor::new(listeners, poll.registry())?, poll.registry().try_clone()?);
        let retired = Vec::new();
        let context = Context {
            runtime,
            ticket,
            candidates,
            falls_back,
            engine,
            shortage,
            has_logged_shortage: false,
            interfaces: interfaces.addresses,
            dialer,
            registry,
            tokens_used: 0,
            retired,
        };
        Ok(Self { poll, context, acceptor, sessions: HashMap::new() })
    }

    pub(crate) fn dialer(&self) -> Dialer {
        self.context.dialer.clone()
    }

    pub(crate) fn run(mut self) {
        let mailbox = self.context.dialer.control.clone();
        let (mut commands, mut events) = (Vec::new(), Events::with_capacity(1024));
        let mut next_sweep = Instant::now();
        loop {
            let now = Instant::now();
            mailbox.collect(&mut commands);
            for command in commands.drain(..) {
                if !self.handle(command, now) {
                    mailbox.close();
                    mailbox.collect(&mut Vec::new());
                    return self.stop();
                }
            }
            events.iter().for_each(|event| self.handle_event(event.token(), now));
            let has_more_connections = self.acceptor.accept(&mut self.context, now);

            let is_sweep = now >= next_sweep;
            if is_sweep {
                next_sweep = now + SWEEP;
                self.acceptor
                    .overdue(&self.context, now)
                    .into_iter()
                    .for_each(|token| self.handle_event(token, now));
                // Not here: unpinning a buffer may wait for a GPU, and a heartbeat must not.
                if self.context.runtime.pool().stats().idle > 0 {
                    self.context.engine.notify(peer::Command::Trim);
                }
            }
            let due = self.sessions.iter().filter(|(_, (_, due))| is_sweep || *due <= now);
            for token in due.map(|(&token, _)| token).collect::<Vec<_>>() {
                self.poll_session(token);
            }
            self.context.reap_retired();

            let next = self.sessions.values().map(|&(_, due)| due).fold(next_sweep, Instant::min);
            let timeout = if has_more_connections {
                Duration::ZERO
            } else {
                next.saturating_duration_since(Instant::now())
            };
            mailbox.sleep(Some(self.poll.registry().as_fd()), Some(timeout));
            // Only a signal makes this fail, and the loop comes round again.
            let _ = self.poll.poll(&mut events, Some(Duration::ZERO));
        }
    }

    /// Says whether to go on.
    fn handle(&mut self, command: Command, now: Instant) -> bool {
        match command {
            Command::Dialed { peer, ticket, socket, is_first } => {
                self.start_session(peer, ticket, socket, is_first, now)
            }
            Command::Attached { number, socket } => self.attach_socket(number, socket, now),
            Command::OpenStream { peer, id } => {
                if let Some((session, due)) = self.sessions.values_mut().find(|(it, _)| it.peer == peer) {
                    session.open_stream(id, &self.context);
                    *due = now;
                }
            }
            Command::Failed(peer) => {
                if let Some((session, due)) = self.sessions.values_mut().find(|(it, _)| it.peer == peer) {
                    session.close(peer.failure().cloned().unwrap_or_else(closed), now);
                    *due = now;
                }
            }
            Command::Stop => return false,
        }
        true
    }

    fn start_session(
        &mut self,
        peer: Peer,
        ticket: Ticket,
        socket: Result<TcpStream>,
        is_first: bool,
        now: Instant,
    ) {
        if peer.failure().is_some() {
            return;
        }
        let token = self.context.next_token();
        match socket.and_then(|it| Session::dialed(&peer, it, &ticket, is_first, &self.context, token, now)) {
            Ok(session) => _ = self.sessions.insert(token, (session, now)),
            Err(cause) => self.context.fail_to_connect(&peer, &ticket, cause, true),
        }
    }

    fn handle_event(&mut self, token: Token, now: Instant) {
        if let Some((_, due)) = self.sessions.get_mut(&token) {
            *due = now;
            return;
        }
        match self.acceptor.receive(token, &self.context, now) {
            Some(Accepted::Peer { socket, name, peer_timeout }) => {
                let peer = Peer::new(name, &self.context.engine);
                self.sessions
                    .insert(token, (Session::accepted(peer, socket, peer_timeout, &self.context, now), now));
            }
            Some(Accepted::Link { socket, number }) => {
                self.attach_socket(number, socket.map_err(socket::lost), now)
            }
            None => {}
        }
    }

    /// Gives a link its socket, unless the attempt has ended meanwhile.
    fn attach_socket(&mut self, number: u64, socket: Result<TcpStream>, now: Instant) {
        let found = self.sessions.iter_mut().find(|(_, (session, _))| session.awaits_socket(number));
        let Some((&token, (session, due))) = found else { return };
        *due = now;
        if contain(|| session.socket_arrived(number, socket, &self.context)).is_none() {
            self.end(token, panicked());
        }
    }

    fn poll_session(&mut self, token: Token) {
        let Some((session, due)) = self.sessions.get_mut(&token) else { return };
        match contain(|| session.poll(&mut self.context, Instant::now())) {
            Some(Ok(next)) => *due = next,
            Some(Err(cause)) => self.end(token, cause),
            None => self.end(token, panicked()),
        }
    }

    fn end(&mut self, token: Token, cause: Error) {
        if let Some((session, _)) = self.sessions.remove(&token) {
            session.end(cause, &mut self.context);
        }
    }

    fn stop(mut self) {
        let now = Instant::now();
        for (session, _) in self.sessions.values_mut() {
            session.close(closed(), now);
        }
        loop {
            for token in self.sessions.keys().copied().collect::<Vec<_>>() {
                self.poll_session(token);
            }
            if self.sessions.is_empty() {
                break;
            }
            thread::sleep(LINGER_POLL);
        }
        self.context.reap_retired();
        // They may not be dropped before they are quiet.
        mem::forget(mem::take(&mut self.context.retired));
    }
}
