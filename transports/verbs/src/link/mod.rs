//! A link to one peer: first a handshake, and then the connection that it has established.

mod connection;
mod credits;
mod eager;
mod exposures;
mod handshake;
mod plans;
mod rail;
mod transfers;
mod wire;

use std::net::TcpStream;
use std::sync::Arc;
use std::task::Waker;

use tfwire_api::{
    Access, Capabilities, Completion, Error, ErrorKind, Exposed, Link, MemoryKinds, Op, OpId, Result,
    Segment, Side, Wait,
};

use self::connection::Connection;
use self::handshake::Handshake;
use self::wire::Offer;
use crate::memory::registration::Registrar;
use crate::ports::port::Port;
use crate::ports::route::Address;

pub(crate) struct VerbsLink {
    side: Side,
    registrar: Arc<Registrar>,
    offer: Offer,
    state: State,
}

enum State {
    Offering(Vec<Arc<Port>>, Waker),
    Connecting(Box<Handshake>),
    Open(Box<Connection>),
    Closed,
}

fn not_open() -> Error {
    ErrorKind::Broken.because("the link is not open")
}

impl VerbsLink {
    pub(crate) fn new(
        side: Side,
        ports: &[Arc<Port>],
        registrar: &Arc<Registrar>,
        waker: Waker,
    ) -> Result<Self> {
        let up: Vec<_> = ports.iter().filter(|port| port.down_since().is_none()).cloned().collect();
        if up.is_empty() {
            let names: Vec<_> = ports.iter().map(|port| port.selected.port.to_string()).collect();
            return Err(ErrorKind::Unreachable.because(format!("every port is down: {}", names.join(", "))));
        }
        let addresses = up.iter().map(|port| Address::from(&port.selected)).collect();
        let offer = Offer { is_striped: up[0].settings.devices.is_some(), ports: addresses };
        Ok(Self { side, registrar: registrar.clone(), offer, state: State::Offering(up, waker) })
    }

    fn connection(&mut self) -> Result<&mut Connection> {
        if let State::Open(connection) = &mut self.state { Ok(connection) } else { Err(not_open()) }
    }
}

impl Link for VerbsLink {
    fn offer(&mut self) -> Result<Vec<u8>> {
        Ok(self.offer.encode())
    }

    fn connect(&mut self, offer: &[u8], socket: Option<TcpStream>) -> Result<()> {
        let theirs = Offer::decode(offer).ok_or_else(|| {
            ErrorKind::Unreachable.because("the peer's offer is damaged, or from another release of tfwire")
        })?;
        let (State::Offering(ports, waker), Some(socket)) = (&self.state, socket) else {
            return Err(not_open());
        };
        let resources = (ports.clone(), self.registrar.clone(), waker.clone());
        self.state =
            State::Connecting(Box::new(Handshake::new(self.side, resources, (&self.offer, theirs), socket)));
        Ok(())
    }

    fn is_connected(&mut self) -> Result<bool> {
        if let State::Connecting(handshake) = &mut self.state
            && let Some(connection) = handshake.poll()?
        {
            self.state = State::Open(connection);
        }
        Ok(matches!(self.state, State::Open(_)))
    }

    fn capabilities(&self) -> Capabilities {
        let read = self.registrar.kinds();
        let write = if self.registrar.pins_host_memory() { MemoryKinds::HOST } else { MemoryKinds::NONE };
        Capabilities { read, write, ..Capabilities::MESSAGES }
    }

    unsafe fn post(&mut self, id: OpId, op: Op<'_>) -> Result<()> {
        // SAFETY: the caller's promise is the same, and `close` stops the device.
        unsafe { self.connection()?.post(id, op) };
        Ok(())
    }

    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<bool> {
        self.connection()?.progress(completions)
    }

    fn arm(&mut self) -> Result<Wait> {
        self.connection()?.arm()
    }

    unsafe fn expose(&mut self, memory: Segment, access: Access) -> Result<Exposed> {
        // SAFETY: the caller's promise is the same, and `close` withdraws everything.
        unsafe { self.connection()?.exposures.expose(memory, access) }
    }

    fn withdraw(&mut self, id: u64) {
        if let Ok(connection) = self.connection() {
            connection.exposures.withdraw(id);
        }
    }

    fn close(&mut self) -> bool {
        if let State::Open(connection) = &mut self.state {
            return connection.stop();
        }
        self.state = State::Closed;
        true
    }
}
