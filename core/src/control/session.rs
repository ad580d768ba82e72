//! The control socket to one peer: greeting, negotiation, and then heartbeats until the end.

use std::io;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use tfwire_api::Side;

use super::Local;
use super::message::Message;
use super::negotiation::{Action, Negotiation};
use super::socket::Socket;
use crate::engine::{self, Command};
use crate::{Code, Error, Peer, Result, Ticket};

/// How often a link that is connecting is asked whether it has.
const CONNECT_POLL: Duration = Duration::from_millis(1);
const FASTEST_HEARTBEAT: Duration = Duration::from_millis(2);

pub(super) struct Session {
    pub(super) peer: Peer,
    socket: Socket,
    /// The dialer's.
    ticket: Option<Ticket>,
    is_welcome: bool,
    /// Until a transport has won.
    negotiation: Option<Negotiation>,
    /// Whether the peer ended the session or fell silent, so that a `Goodbye` is pointless.
    has_left: bool,
    last_heard: Instant,
    heartbeat_every: Duration,
    next_heartbeat: Instant,
}

impl Session {
    pub(super) fn dialed(
        peer: Peer,
        mut socket: Socket,
        ticket: Ticket,
        local: &Local,
        now: Instant,
    ) -> Self {
        let (patience, name) = (local.runtime.settings().peer_timeout, local.ticket.name.clone());
        socket.send_preamble();
        socket.send(&Message::Hello { token: ticket.token, patience, name });
        Self::new(peer, socket, Some(ticket), local, now)
    }

    /// Starts a session with a caller that has shown the token.
    pub(super) fn accepted(
        peer: Peer,
        mut socket: Socket,
        patience: Duration,
        local: &Local,
        now: Instant,
    ) -> Self {
        let incarnation = local.ticket.incarnation;
        socket.send_preamble();
        socket.send(&Message::Welcome { incarnation, patience: local.runtime.settings().peer_timeout });
        let mut session = Self::new(peer, socket, None, local, now);
        session.welcome(patience, now);
        session
    }

    fn new(peer: Peer, socket: Socket, ticket: Option<Ticket>, local: &Local, now: Instant) -> Self {
        let side = if ticket.is_some() { Side::Dialer } else { Side::Listener };
        let timeout = local.runtime.settings().connect_timeout;
        Self {
            negotiation: Some(Negotiation::new(
                side,
                local.candidates.clone(),
                engine::waker(&peer),
                timeout,
            )),
            peer,
            socket,
            ticket,
            is_welcome: false,
            has_left: false,
            last_heard: now,
            heartbeat_every: timeout,
            next_heartbeat: now + timeout,
        }
    }

    /// Does all that is due, and returns when to be called again. An error ends the session.
    pub(super) fn poll(&mut self, local: &mut Local, now: Instant) -> Result<Instant> {
        // Before the clock is judged: this process may be the one that was stopped.
        while let Some(message) = self.socket.receive().inspect_err(|_| self.has_left = true)? {
            self.last_heard = now;
            self.handle(message, now)?;
            self.act(local);
        }
        if let Some(negotiation) = self.negotiation.as_mut().filter(|_| self.is_welcome) {
            negotiation.poll(now)?;
            self.act(local);
        }

        let settings = local.runtime.settings();
        let (patience, setting) = match self.is_welcome {
            true => (settings.peer_timeout, "TFWIRE_PEER_TIMEOUT"),
            false => (settings.connect_timeout, "TFWIRE_CONNECT_TIMEOUT"),
        };
        if now >= self.last_heard + patience {
            return Err(Code::Unavailable
                .because(format!("it has given no sign of life for {patience:?} ({setting})")));
        }
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + self.heartbeat_every;
            if self.socket.is_flushed() {
                self.socket.send(&Message::Heartbeat);
            }
        }
        self.socket.flush();
        let connecting = self.negotiation.as_ref().is_some_and(Negotiation::is_connecting);
        Ok(if connecting { now + CONNECT_POLL } else { self.next_heartbeat.min(self.last_heard + patience) })
    }

    pub(super) fn awaits_socket(&self, number: u64) -> bool {
        self.negotiation.as_ref().is_some_and(|negotiation| negotiation.awaits_socket(number))
    }

    pub(super) fn socket_arrived(&mut self, socket: io::Result<TcpStream>) {
        if let Some(negotiation) = &mut self.negotiation {
            negotiation.socket_arrived(socket);
        }
    }

    /// Tells the peer and the engine.
    pub(super) fn end(mut self, cause: Error, local: &mut Local) {
        if let Some(negotiation) = &mut self.negotiation {
            negotiation.abandon();
            self.act(local);
        }
        if !self.has_left {
            self.socket.send(&Message::Goodbye { reason: cause.message.clone() });
        }
        self.socket.close(&local.registry);
        tracing::debug!("the connection with {} has ended: {cause}", self.peer.name());
        match (&self.ticket, self.peer.transport()) {
            (Some(ticket), None) => local.fail_to_connect(&self.peer, ticket, cause),
            (_, Some(_)) if self.has_left => {
                local.engine.notify(Command::Drain { peer: self.peer.id(), cause })
            }
            _ => self.peer.fail(cause),
        }
    }

    fn welcome(&mut self, their_patience: Duration, now: Instant) {
        self.is_welcome = true;
        self.heartbeat_every = (their_patience / 4).clamp(FASTEST_HEARTBEAT, Duration::from_secs(60));
        self.next_heartbeat = now + self.heartbeat_every;
    }

    fn handle(&mut self, message: Message, now: Instant) -> Result<()> {
        match (message, &mut self.negotiation) {
            (Message::Heartbeat, _) if self.is_welcome => {}
            (Message::Goodbye { reason }, _) => {
                self.has_left = true;
                return Err(Code::Unavailable.because(format!("the peer ended the connection: {reason}")));
            }
            (Message::Welcome { incarnation, patience }, _) if !self.is_welcome => {
                if self.ticket.as_ref().is_none_or(|ticket| ticket.incarnation != incarnation) {
                    return Err(Code::Unavailable.because("another endpoint answers at its address"));
                }
                self.welcome(patience, now);
            }
            (message, Some(negotiation)) if self.is_welcome => negotiation.handle(message, now)?,
            _ => return Err(Error::violation("it spoke out of turn")),
        }
        Ok(())
    }

    fn act(&mut self, local: &mut Local) {
        let actions = self.negotiation.as_mut().map(|negotiation| std::mem::take(&mut negotiation.actions));
        for action in actions.into_iter().flatten() {
            match action {
                Action::Send(message) => self.socket.send(&message),
                Action::Retire(link) => local.retired.push(link),
                Action::Dial(number) => {
                    let Some(ticket) = &self.ticket else { continue };
                    local.dialer.attach(self.socket.peer_address(), ticket.token, number);
                }
                Action::Won { link, transport, losers } => {
                    self.negotiation = None;
                    // Only where there was a choice, and only once for the pair.
                    if self.ticket.is_some() && local.falls_back {
                        let why = if losers.is_empty() {
                            String::new()
                        } else {
                            format!(" (not {})", losers.join("; not "))
                        };
                        tracing::info!(
                            "{} reaches {} over {transport}{why}",
                            local.ticket.name,
                            self.peer.name()
                        );
                    }
                    if self.ticket.is_some() {
                        let lost = local.candidates.iter().take_while(|it| it.name != transport);
                        for candidate in lost.filter(|it| it.transport.is_ok()) {
                            local.runtime.counters(&candidate.name).of_peer(self.peer.name()).fell_back();
                        }
                    }
                    self.peer.set_transport(&transport);
                    local.engine.notify(Command::Attach { peer: self.peer.clone(), link, transport });
                }
            }
        }
    }
}
