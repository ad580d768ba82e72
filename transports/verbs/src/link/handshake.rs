//! Finds ports that reach the peer. The dialer tries one plan after another, over the core's socket:
//!
//! ```text
//! Try (a plan, its queue pairs) ->
//!                               <- Ready (the listener's, connected), or Failed and on to the next
//! (a probe; if it fails, on to the next)
//! Accept                        ->  (a probe)
//! ```
//!
//! So a probe starts only once the other side can answer it, and no queue pair is ever reset.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::task::Waker;
use std::{mem, thread};

use tfwire_api::{Context, Error, ErrorKind, Result, Side};

use super::connection::Connection;
use super::plans::plans;
use super::wire::{self, Endpoints, HandshakeStep, Offer, Plan};
use crate::memory::registration::Registrar;
use crate::ports::port::Port;
use crate::ports::route::Address;

pub(crate) struct Handshake {
    side: Side,
    ports: Vec<Arc<Port>>,
    registrar: Arc<Registrar>,
    waker: Waker,
    theirs: Offer,
    socket: TcpStream,
    incoming: Vec<u8>,
    /// At the dialer, the plans that are left to try, in reverse order.
    plans: Vec<Plan>,
    failures: Vec<String>,
    stage: Stage,
}

enum Stage {
    Idle,
    /// At the dialer, with the peer's ports.
    AwaitingReady(Box<Connection>, Vec<Address>),
    Connecting(Receiver<Result<Box<Connection>>>),
    AwaitingAccept(Box<Connection>),
    Probing(Box<Connection>),
}

fn bad_handshake() -> Error {
    ErrorKind::Unreachable.because("the peer's handshake is damaged")
}

impl Handshake {
    /// `ports` are the ports that `ours` describes.
    pub(crate) fn new(
        side: Side,
        (ports, registrar, waker): (Vec<Arc<Port>>, Arc<Registrar>, Waker),
        (ours, theirs): (&Offer, Offer),
        socket: TcpStream,
    ) -> Self {
        let mut plans = plans(ours, &theirs);
        plans.reverse();
        let (incoming, failures) = Default::default();
        Self { side, ports, registrar, waker, theirs, socket, incoming, plans, failures, stage: Stage::Idle }
    }

    /// The connection, once its probe has passed.
    pub(crate) fn poll(&mut self) -> Result<Option<Box<Connection>>> {
        match mem::replace(&mut self.stage, Stage::Idle) {
            Stage::Idle if self.side == Side::Dialer => self.try_next()?,
            Stage::Connecting(outcome) => match outcome.try_recv() {
                Ok(Ok(connection)) => self.connected(connection)?,
                Ok(Err(cause)) => self.failed(cause)?,
                Err(TryRecvError::Empty) => self.stage = Stage::Connecting(outcome),
                Err(TryRecvError::Disconnected) => {
                    return Err(ErrorKind::Broken.because("connecting has panicked"));
                }
            },
            Stage::Probing(mut connection) => match connection.has_passed_probe() {
                Ok(true) if self.side == Side::Dialer => {
                    self.send(&HandshakeStep::Accept)?;
                    return Ok(Some(connection));
                }
                Ok(true) => return Ok(Some(connection)),
                Ok(false) => self.stage = Stage::Probing(connection),
                Err(cause) if self.side == Side::Dialer => self.failed(cause)?,
                Err(cause) => return Err(cause),
            },
            waiting => match self.receive()? {
                Some(step) => self.handle(step, waiting)?,
                None => self.stage = waiting,
            },
        }
        Ok(None)
    }

    fn try_next(&mut self) -> Result<()> {
        let Some(plan) = self.plans.pop() else {
            return Err(ErrorKind::Unreachable.because(self.failures.join("; ")));
        };
        match self.prepare(&plan) {
            Ok((connection, addresses)) => {
                self.send(&HandshakeStep::Try(plan, connection.endpoints()))?;
                self.stage = Stage::AwaitingReady(connection, addresses);
                Ok(())
            }
            Err(cause) => self.failed(cause),
        }
    }

    fn handle(&mut self, step: HandshakeStep, stage: Stage) -> Result<()> {
        match (step, stage) {
            (HandshakeStep::Try(plan, endpoints), earlier) if self.side == Side::Listener => {
                // Free the earlier attempt's locked memory first.
                drop(earlier);
                match self.prepare(&plan) {
                    Ok((connection, addresses)) => self.connect(connection, addresses, endpoints),
                    Err(cause) => self.failed(cause),
                }
            }
            (HandshakeStep::Ready(endpoints), Stage::AwaitingReady(connection, addresses)) => {
                self.connect(connection, addresses, endpoints)
            }
            (HandshakeStep::Failed(why), Stage::AwaitingReady(..)) => {
                self.failed(ErrorKind::Unreachable.because(format!("at the peer, {why}")))
            }
            (HandshakeStep::Accept, Stage::AwaitingAccept(connection)) => {
                self.probe(connection);
                Ok(())
            }
            _ => Err(bad_handshake()),
        }
    }

    /// Makes this side's queue pairs for a plan, and returns them with the peer's ports.
    fn prepare(&self, plan: &Plan) -> Result<(Box<Connection>, Vec<Address>)> {
        let own = usize::from(self.side == Side::Listener);
        let pick = |rail: &[u8; 2]| {
            let ours = self.ports.get(usize::from(rail[own]))?;
            Some((ours.clone(), *self.theirs.ports.get(usize::from(rail[1 - own]))?))
        };
        let picked: Option<(Vec<_>, Vec<_>)> = plan.iter().map(pick).collect();
        let is_sane = (1..=self.ports.len()).contains(&plan.len());
        let (ports, addresses) = picked.filter(|_| is_sane).ok_or_else(bad_handshake)?;
        ports[0].route_to(&addresses[0])?;
        // Most drivers lock a link's queues in memory, which the cache may have used up.
        let attempt = || Connection::new(&ports, &self.registrar, &self.waker);
        let mut made = attempt();
        if made.is_err() && self.registrar.release_idle() {
            made = attempt();
        }
        Ok((Box::new(made?), addresses))
    }

    /// Connects on a thread of its own, since on RoCE the kernel may take seconds to resolve the peer's MAC
    /// address.
    fn connect(
        &mut self,
        mut connection: Box<Connection>,
        ports: Vec<Address>,
        theirs: Endpoints,
    ) -> Result<()> {
        if theirs.rails.len() != ports.len() || theirs.channel.slots == 0 {
            return Err(bad_handshake());
        }
        let (sender, outcome) = mpsc::channel();
        let work = move || drop(sender.send(connection.connect(&ports, &theirs).map(|()| connection)));
        let thread = thread::Builder::new().name("tfwire-verbs".into()).spawn(work);
        thread.context(ErrorKind::Unusable, "starting a thread")?;
        self.stage = Stage::Connecting(outcome);
        Ok(())
    }

    fn connected(&mut self, connection: Box<Connection>) -> Result<()> {
        match self.side {
            Side::Dialer => self.probe(connection),
            Side::Listener => {
                self.send(&HandshakeStep::Ready(connection.endpoints()))?;
                self.stage = Stage::AwaitingAccept(connection);
            }
        }
        Ok(())
    }

    fn probe(&mut self, mut connection: Box<Connection>) {
        connection.start_probes();
        self.stage = Stage::Probing(connection);
    }

    /// One plan has failed, and the dialer goes on to the next.
    fn failed(&mut self, cause: Error) -> Result<()> {
        if self.side == Side::Listener {
            return self.send(&HandshakeStep::Failed(cause.message));
        }
        if !self.failures.contains(&cause.message) {
            self.failures.push(cause.message);
        }
        Ok(())
    }

    /// Each side has at most one step in flight, so the socket's buffer has room.
    fn send(&mut self, step: &HandshakeStep) -> Result<()> {
        let body = wire::encode(step);
        let record = [&(body.len() as u16).to_le_bytes(), &body[..]].concat();
        self.socket.write_all(&record).context(ErrorKind::Unreachable, "the peer gave up connecting")
    }

    fn receive(&mut self) -> Result<Option<HandshakeStep>> {
        loop {
            if let Some((len, rest)) = self.incoming.split_first_chunk()
                && let Some(body) = rest.get(..u16::from_le_bytes(*len).into())
            {
                let (step, used) = (wire::decode(body), len.len() + body.len());
                self.incoming.drain(..used);
                return step.ok_or_else(bad_handshake).map(Some);
            }
            let mut bytes = [0; 1024];
            match self.socket.read(&mut bytes) {
                Ok(len @ 1..) => self.incoming.extend(&bytes[..len]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Ok(0) | Err(_) => return Err(ErrorKind::Unreachable.because("the peer gave up connecting")),
            }
        }
    }
}
