//! The control socket to one peer: handshake, negotiation, and then heartbeats until the end.

use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use mio::Token;
use tfwire_api::Side;

use super::Context;
use super::channel::{Channel, Record};
use super::data_socket::{DataSocket, LINGER_POLL, Linger};
use super::message::Message;
use super::negotiation::{Action, Negotiation};
use super::socket::Socket;
use super::streams::StreamSetup;
use crate::peer::Command;
use crate::proto::StreamId;
use crate::{Code, Error, Peer, Result, Ticket, descriptors};

/// How often a link that is connecting is asked whether it has.
const CONNECT_POLL: Duration = Duration::from_millis(1);
const FASTEST_HEARTBEAT: Duration = Duration::from_millis(2);
/// A poll that is later than this shows that the process was held up.
const JITTER: Duration = Duration::from_millis(50);
/// After this many messages from one peer, the others have their turn.
const MESSAGES_PER_POLL: usize = 64;

pub(super) struct Session {
    pub(super) peer: Peer,
    socket: Socket,
    /// The dialer's.
    ticket: Option<Ticket>,
    /// An acceptor drops a connection that is slow to start its handshake, or is one of too many.
    may_redial: bool,
    is_established: bool,
    /// Until a transport has been agreed on.
    negotiation: Option<Negotiation>,
    /// Once a transport that allows streams has been agreed on.
    streams: Option<StreamSetup>,
    /// Where the listener wants those to be dialed.
    interfaces: Vec<SocketAddr>,
    /// Of the link, if that has a socket.
    data_socket: Option<DataSocket>,
    /// Why this side ends the session, which it does once the peer has all that was sent.
    closing: Option<(Error, Option<Linger>)>,
    /// Whether the peer ended the session, so that a `Goodbye` is pointless.
    has_left: bool,
    has_timed_out: bool,
    /// When `poll` was to be called at the latest.
    due: Instant,
    last_received: Instant,
    heartbeat_every: Duration,
    next_heartbeat: Instant,
}

impl Session {
    pub(super) fn dialed(
        peer: &Peer,
        stream: TcpStream,
        ticket: &Ticket,
        may_redial: bool,
        context: &Context,
        token: Token,
        now: Instant,
    ) -> Result<Self> {
        let (settings, name) = (context.runtime.settings(), context.ticket.name.clone());
        let hello = Message::Hello { token: ticket.token, peer_timeout: settings.peer_timeout, name };
        let channel = Channel::dialer(&settings.secret, hello)?;
        let socket = Socket::new(mio::net::TcpStream::from_std(stream), channel, &context.registry, token)?;
        Ok(Self { may_redial, ..Self::new(peer.clone(), socket, Some(ticket.clone()), context, now) })
    }

    /// Starts a session with a dialer that has shown the token.
    pub(super) fn accepted(
        peer: Peer,
        mut socket: Socket,
        peer_timeout: Duration,
        context: &Context,
        now: Instant,
    ) -> Self {
        let incarnation = context.ticket.incarnation;
        socket
            .channel
            .send(&Message::Welcome { incarnation, peer_timeout: context.runtime.settings().peer_timeout });
        if !context.interfaces.is_empty() {
            socket.channel.send(&Message::Interfaces(context.interfaces.clone()));
        }
        let mut session = Self::new(peer, socket, None, context, now);
        session.welcome(peer_timeout, now);
        session
    }

    fn new(peer: Peer, socket: Socket, ticket: Option<Ticket>, context: &Context, now: Instant) -> Self {
        let side = if ticket.is_some() { Side::Dialer } else { Side::Listener };
        let timeout = context.runtime.settings().connect_timeout;
        Self {
            negotiation: Some(Negotiation::new(side, context.candidates.clone(), peer.waker(), timeout)),
            peer,
            socket,
            ticket,
            may_redial: false,
            is_established: false,
            streams: None,
            interfaces: Vec::new(),
            data_socket: None,
            closing: None,
            has_left: false,
            has_timed_out: false,
            due: now,
            last_received: now,
            heartbeat_every: timeout,
            next_heartbeat: now + timeout,
        }
    }

    /// Does all that is due, and returns when to be called again. An error ends the session.
    pub(super) fn poll(&mut self, context: &mut Context, now: Instant) -> Result<Instant> {
        // Time in which this process did not run is not the peer's silence: a whole job may be suspended.
        self.last_received += now.saturating_duration_since(self.due + JITTER);
        self.due = match self.closing {
            Some(_) => self.linger(context, now)?,
            None => self.poll_open(context, now)?,
        };
        Ok(self.due)
    }

    /// Fails the peer, and has a later `poll` end the session.
    pub(super) fn close(&mut self, cause: Error, now: Instant) {
        if self.closing.is_some() {
            return;
        }
        let socket = self.data_socket.as_ref().filter(|_| self.negotiation.is_none());
        let linger = socket.map(|socket| socket.linger(now));
        if linger.is_some() {
            self.peer.fail(cause.clone());
        }
        self.closing = Some((cause, linger));
    }

    /// Keeps the heartbeat until the link's last bytes have arrived, so that the `Goodbye` follows them.
    fn linger(&mut self, context: &mut Context, now: Instant) -> Result<Instant> {
        let (cause, linger) = self.closing.as_mut().expect("it is closing");
        let cause = cause.clone();
        if linger.as_mut().is_none_or(|linger| linger.is_over(now)) || self.poll_open(context, now).is_err() {
            return Err(cause);
        }
        if let Some(socket) = &self.data_socket
            && self.peer.failure().is_some()
        {
            socket.discard_input();
        }
        Ok(now + LINGER_POLL)
    }

    fn poll_open(&mut self, context: &mut Context, now: Instant) -> Result<Instant> {
        if self.negotiation.is_some() {
            self.make_room(context)?;
        }
        let has_more = self.receive_messages(context, now)?;
        if let Some(negotiation) = self.negotiation.as_mut().filter(|_| self.is_established) {
            negotiation.poll(now)?;
            self.act(context);
        }
        if let Some(streams) = &mut self.streams {
            streams.poll(&mut self.socket, context, now);
        }

        let settings = context.runtime.settings();
        let (timeout, setting) = match self.is_established {
            true => (settings.peer_timeout, "TFWIRE_PEER_TIMEOUT"),
            false => (settings.connect_timeout, "TFWIRE_CONNECT_TIMEOUT"),
        };
        if self.data_socket.as_mut().is_some_and(|socket| socket.blocked_for(now) >= timeout) {
            let problem =
                format!("the network has dropped all that was sent to it for {timeout:?} ({setting})");
            return Err(Code::Unavailable.because(problem));
        }
        if now >= self.last_received + timeout {
            self.has_timed_out = true;
            return Err(Code::Unavailable
                .because(format!("it has given no sign of life for {timeout:?} ({setting})")));
        }
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + self.heartbeat_every;
            if self.socket.is_flushed() {
                self.socket.channel.send(&Message::Heartbeat);
            }
        }
        self.socket.flush();
        let is_connecting = self.negotiation.as_ref().is_some_and(Negotiation::is_connecting)
            || self.streams.as_ref().is_some_and(StreamSetup::is_connecting);
        Ok(match is_connecting {
            _ if has_more => now,
            true => now + CONNECT_POLL,
            false => self.next_heartbeat.min(self.last_received + timeout),
        })
    }

    /// A lack of descriptors ends the session, where a transport would give way to a slower one.
    fn make_room(&mut self, context: &mut Context) -> Result<()> {
        if self.ticket.is_some() {
            return descriptors::make_room();
        }
        // A `Goodbye` would say that this side has gone. Declining tells the dialer that it cannot connect.
        if let Some(negotiation) = &mut self.negotiation {
            negotiation.decline_all(context.make_room_to_accept().err().map(|cause| cause.message));
        }
        Ok(())
    }

    /// Handles some of what has arrived, and says whether there may be more.
    fn receive_messages(&mut self, context: &mut Context, now: Instant) -> Result<bool> {
        for _ in 0..MESSAGES_PER_POLL {
            let record = self.socket.receive();
            if record.is_err() {
                self.has_left = true;
            }
            let Some(Record::Message(message)) = record? else { return Ok(false) };
            self.last_received = now;
            self.handle(message, context, now)?;
            self.act(context);
        }
        Ok(true)
    }

    pub(super) fn open_stream(&mut self, id: StreamId, context: &Context) {
        if let Some(streams) = &mut self.streams {
            streams.open(id, context);
        }
    }

    pub(super) fn awaits_socket(&self, number: u64) -> bool {
        self.negotiation.as_ref().is_some_and(|negotiation| negotiation.awaits_socket(number))
            || self.streams.as_ref().is_some_and(|streams| streams.awaits_socket(number))
    }

    pub(super) fn socket_arrived(&mut self, number: u64, socket: Result<TcpStream>, context: &Context) {
        if let Some(negotiation) = &mut self.negotiation {
            let timeout = context.runtime.settings().peer_timeout;
            self.data_socket = socket.as_ref().ok().and_then(|socket| DataSocket::of(socket, timeout).ok());
            negotiation.socket_arrived(socket);
        } else if let Some(streams) = &mut self.streams {
            streams.socket_arrived(number, socket);
        }
    }

    /// Tells the peer and the engine.
    pub(super) fn end(mut self, cause: Error, context: &mut Context) {
        if let Some(negotiation) = &mut self.negotiation {
            negotiation.abandon();
            self.act(context);
        }
        if let Some(streams) = self.streams.take() {
            streams.abandon(context);
        }
        if !self.has_left {
            self.socket.channel.send(&Message::Goodbye { reason: cause.message.clone() });
        }
        let was_ignored = self.has_left && cause.code == Code::Unavailable && !self.socket.channel.is_open();
        self.socket.close(&context.registry);
        tracing::debug!("the connection with {} has ended: {cause}", self.peer.name());
        match (&self.ticket, self.peer.transport()) {
            (Some(ticket), None) if was_ignored && self.may_redial => {
                context.dialer.dial_again(self.peer, ticket.clone())
            }
            (Some(ticket), None) => {
                let out_of_reach = match cause.code {
                    Code::Aborted | Code::Unauthenticated => false,
                    Code::Unavailable => !self.is_established && !self.has_timed_out,
                    _ => true,
                };
                context.fail_to_connect(&self.peer, ticket, cause, out_of_reach)
            }
            (_, Some(_)) if self.has_left => {
                context.engine.notify(Command::Drain { peer: self.peer.id(), cause })
            }
            _ => self.peer.fail(cause),
        }
    }

    fn welcome(&mut self, their_timeout: Duration, now: Instant) {
        self.is_established = true;
        self.heartbeat_every = (their_timeout / 4).clamp(FASTEST_HEARTBEAT, Duration::from_secs(60));
        self.next_heartbeat = now + self.heartbeat_every;
    }

    fn handle(&mut self, message: Message, context: &mut Context, now: Instant) -> Result<()> {
        match (message, &mut self.negotiation) {
            (Message::Heartbeat, _) if self.is_established => {}
            (Message::Goodbye { reason }, _) => {
                self.has_left = true;
                return Err(Code::Unavailable.because(format!("the peer ended the connection: {reason}")));
            }
            (Message::Welcome { incarnation, peer_timeout }, _) if !self.is_established => {
                if self.ticket.as_ref().is_none_or(|ticket| ticket.incarnation != incarnation) {
                    return Err(Code::Unavailable.because("another endpoint answers at its address"));
                }
                self.welcome(peer_timeout, now);
            }
            (Message::Interfaces(addresses), Some(_)) if self.is_established => self.interfaces = addresses,
            (Message::Stream(id, message), None) if self.streams.is_some() => {
                let streams = self.streams.as_mut().expect("it is there");
                streams.handle(id, message, &mut self.socket, context, now)?
            }
            (Message::Link(message), Some(negotiation)) if self.is_established => {
                negotiation.handle(message, now)?
            }
            _ => return Err(Error::violation("it sent a control message out of order")),
        }
        Ok(())
    }

    fn act(&mut self, context: &mut Context) {
        let actions = self.negotiation.as_mut().map(|negotiation| std::mem::take(&mut negotiation.actions));
        for action in actions.into_iter().flatten() {
            match action {
                Action::Send(message) => self.socket.channel.send(&Message::Link(message)),
                Action::Retire(link) => {
                    self.data_socket = None;
                    context.retired.push(link);
                }
                Action::Dial(number) => context.dialer.attach(None, self.socket.peer_address(), number),
                Action::Connected { link, transport, rejected } => {
                    self.negotiation = None;
                    // Only where there was a choice, and only once for the pair.
                    if self.ticket.is_some() && context.falls_back {
                        let why = if rejected.is_empty() {
                            String::new()
                        } else {
                            format!(" (not {})", rejected.join("; not "))
                        };
                        tracing::info!(
                            "{} reaches {} over {transport}{why}",
                            context.ticket.name,
                            self.peer.name()
                        );
                    }
                    if self.ticket.is_some() {
                        let lost = context.candidates.iter().take_while(|it| it.name != transport);
                        for candidate in lost.filter(|it| it.transport.is_ok()) {
                            context.runtime.counters(&candidate.name).of_peer(self.peer.name()).fell_back();
                        }
                    }
                    self.peer.set_transport(&transport);
                    let side = if self.ticket.is_some() { Side::Dialer } else { Side::Listener };
                    let winner =
                        context.candidates.iter().find(|it| it.name == transport && it.allows_streams());
                    let (peer, interfaces) = (self.peer.clone(), std::mem::take(&mut self.interfaces));
                    self.streams =
                        winner.map(|it| StreamSetup::new(peer.clone(), side, it.clone(), interfaces));
                    let streams = self.streams.is_some().then_some(side);
                    context.engine.notify(Command::Attach { peer, link, transport, streams });
                }
            }
        }
    }
}
