//! Opens a connection's streams. Each is negotiated as its main link was, on the transport that won.

use std::collections::BTreeMap;
use std::mem;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Instant;

use tfwire_api::{Link, Side};

use super::Local;
use super::data_socket::keep_alive;
use super::message::Message;
use super::negotiation::{Action, Candidate, Negotiation};
use super::socket::Socket;
use crate::engine::{self, Command};
use crate::proto::{MAX_STREAMS, StreamId};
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

    /// At the dialer. The engine hears of the outcome either way.
    pub(super) fn open(&mut self, id: StreamId, local: &Local) {
        if descriptors::are_plentiful() {
            self.opening.insert(id, self.negotiation(local));
        } else {
            self.fail(id, SCARCE, local);
        }
    }

    pub(super) fn handle(
        &mut self,
        id: StreamId,
        message: Message,
        socket: &mut Socket,
        local: &mut Local,
        now: Instant,
    ) -> Result<()> {
        if self.side == Side::Listener && !self.opening.contains_key(&id) && self.opening.len() < MAX_STREAMS
        {
            let mut negotiation = self.negotiation(local);
            if *local.runtime.settings().tcp_streams.end() == 0 {
                negotiation.set_obstacle(Some("TFWIRE_TCP_STREAMS is 0".into()));
            } else if !descriptors::are_plentiful() {
                negotiation.set_obstacle(Some(SCARCE.into()));
            }
            self.opening.insert(id, negotiation);
        }
        let negotiation = self.opening.get_mut(&id);
        negotiation.ok_or_else(|| Error::violation("it spoke of an unknown stream"))?.handle(message, now)?;
        self.poll(socket, local, now);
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

    pub(super) fn poll(&mut self, socket: &mut Socket, local: &mut Local, now: Instant) {
        for (id, mut negotiation) in mem::take(&mut self.opening) {
            let outcome = negotiation.poll(now);
            for action in mem::take(&mut negotiation.actions) {
                match action {
                    Action::Send(message) => socket.channel.send(&Message::Stream(id, Box::new(message))),
                    Action::Dial(number) => self.dial(id, number, socket, local),
                    Action::Retire(link) => local.retired.push(link),
                    Action::Won { link, .. } => self.report(id, Some(link), local),
                }
            }
            match outcome {
                Err(cause) => self.fail(id, &cause.message, local),
                Ok(()) if negotiation.is_idle() => {}
                Ok(()) => _ = self.opening.insert(id, negotiation),
            }
        }
    }

    pub(super) fn abandon(self, local: &mut Local) {
        for mut negotiation in self.opening.into_values() {
            negotiation.abandon();
            for action in negotiation.actions {
                if let Action::Retire(link) = action {
                    local.retired.push(link);
                }
            }
        }
    }

    fn negotiation(&self, local: &Local) -> Negotiation {
        let timeout = local.runtime.settings().connect_timeout;
        Negotiation::new(self.side, self.transport.clone(), engine::waker(&self.peer), timeout)
    }

    /// The streams take the interfaces of each side in turn.
    fn dial(&self, id: StreamId, number: u64, socket: &Socket, local: &Local) {
        let pick = |addresses: &[SocketAddr]| Some(addresses[(id as usize).checked_rem(addresses.len())?]);
        let target = pick(&self.interfaces).map_or_else(|| socket.peer_address(), Ok);
        local.dialer.attach(pick(&local.interfaces).map(|it| it.ip()), target, number);
    }

    fn fail(&mut self, id: StreamId, cause: &str, local: &Local) {
        if !mem::replace(&mut self.has_logged_failure, true) {
            tracing::info!(
                "{} cannot open a further stream to {}: {cause}",
                local.ticket.name,
                self.peer.name()
            );
        }
        self.report(id, None, local);
    }

    fn report(&self, id: StreamId, link: Option<Box<dyn Link>>, local: &Local) {
        local.engine.notify(Command::AddStream { peer: self.peer.clone(), id, link });
    }
}
