//! Opens a connection's streams. Each is negotiated as its main link was, on the same transport.

use std::collections::BTreeMap;
use std::mem;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Instant;

use tfwire_api::{Link, Side};

use super::Context;
use super::data_socket::keep_alive;
use super::message::{Message, Negotiate};
use super::negotiation::{Action, Candidate, Negotiation};
use super::socket::Socket;
use crate::limits::MAX_STREAMS;
use crate::peer::Command;
use crate::proto::StreamId;
use crate::{Error, Peer, Result, descriptors};

const SCARCE: &str = "more than half of the process's descriptors are in use (ulimit -n)";

pub(super) struct StreamSetup {
    peer: Peer,
    side: Side,
    transport: Arc<[Candidate]>,
    /// Where the listener wants them to be dialed, if not where the control socket went.
    interfaces: Vec<SocketAddr>,
    opening: BTreeMap<StreamId, Negotiation>,
    has_logged_failure: bool,
}

impl StreamSetup {
    pub(super) fn new(peer: Peer, side: Side, transport: Candidate, interfaces: Vec<SocketAddr>) -> Self {
        let (transport, opening) = ([transport].into(), BTreeMap::new());
        Self { peer, side, transport, interfaces, opening, has_logged_failure: false }
    }

    /// At the dialer. The engine is told the outcome either way.
    pub(super) fn open(&mut self, id: StreamId, context: &Context) {
        if descriptors::are_plentiful() {
            self.opening.insert(id, self.negotiation(context));
        } else {
            self.fail(id, SCARCE, context);
        }
    }

    pub(super) fn handle(
        &mut self,
        id: StreamId,
        message: Negotiate,
        socket: &mut Socket,
        context: &mut Context,
        now: Instant,
    ) -> Result<()> {
        if self.side == Side::Listener && !self.opening.contains_key(&id) && self.opening.len() < MAX_STREAMS
        {
            let mut negotiation = self.negotiation(context);
            if *context.runtime.settings().tcp_streams.end() == 0 {
                negotiation.decline_all(Some("TFWIRE_TCP_STREAMS is 0".into()));
            } else if !descriptors::are_plentiful() {
                negotiation.decline_all(Some(SCARCE.into()));
            }
            self.opening.insert(id, negotiation);
        }
        let negotiation = self.opening.get_mut(&id);
        negotiation.ok_or_else(|| Error::violation("it spoke of an unknown stream"))?.handle(message, now)?;
        self.poll(socket, context, now);
        Ok(())
    }

    pub(super) fn is_connecting(&self) -> bool {
        self.opening.values().any(Negotiation::is_connecting)
    }

    pub(super) fn awaits_socket(&self, number: u64) -> bool {
        self.opening.values().any(|negotiation| negotiation.awaits_socket(number))
    }

    pub(super) fn socket_arrived(&mut self, number: u64, socket: Result<TcpStream>) {
        if let Some(negotiation) = self.opening.values_mut().find(|it| it.awaits_socket(number)) {
            // Without this a NAT may forget the stream, which is then replaced.
            let _ = socket.as_ref().map(keep_alive);
            negotiation.socket_arrived(socket);
        }
    }

    pub(super) fn poll(&mut self, socket: &mut Socket, context: &mut Context, now: Instant) {
        for (id, mut negotiation) in mem::take(&mut self.opening) {
            let outcome = negotiation.poll(now);
            for action in mem::take(&mut negotiation.actions) {
                match action {
                    Action::Send(message) => socket.channel.send(&Message::Stream(id, message)),
                    Action::Dial(number) => self.dial(id, number, socket, context),
                    Action::Retire(link) => context.retired.push(link),
                    Action::Connected { link, .. } => self.report(id, Some(link), context),
                }
            }
            match outcome {
                Err(cause) => self.fail(id, &cause.message, context),
                Ok(()) if negotiation.is_idle() => {}
                Ok(()) => _ = self.opening.insert(id, negotiation),
            }
        }
    }

    pub(super) fn abandon(self, context: &mut Context) {
        for mut negotiation in self.opening.into_values() {
            negotiation.abandon();
            for action in negotiation.actions {
                if let Action::Retire(link) = action {
                    context.retired.push(link);
                }
            }
        }
    }

    fn negotiation(&self, context: &Context) -> Negotiation {
        let timeout = context.runtime.settings().connect_timeout;
        Negotiation::new(self.side, self.transport.clone(), self.peer.waker(), timeout)
    }

    /// The streams take the interfaces of each side in turn.
    fn dial(&self, id: StreamId, number: u64, socket: &Socket, context: &Context) {
        let pick = |addresses: &[SocketAddr]| Some(addresses[(id as usize).checked_rem(addresses.len())?]);
        let target = pick(&self.interfaces).map_or_else(|| socket.peer_address(), Ok);
        context.dialer.attach(pick(&context.interfaces).map(|it| it.ip()), target, number);
    }

    fn fail(&mut self, id: StreamId, cause: &str, context: &Context) {
        if !mem::replace(&mut self.has_logged_failure, true) {
            tracing::info!(
                "{} cannot open a further stream to {}: {cause}",
                context.ticket.name,
                self.peer.name()
            );
        }
        self.report(id, None, context);
    }

    fn report(&self, id: StreamId, link: Option<Box<dyn Link>>, context: &Context) {
        context.engine.notify(Command::AddStream { peer: self.peer.clone(), id, link });
    }
}
