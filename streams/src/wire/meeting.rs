//! How a reader and a publisher find each other and learn of each other's end, whichever listens.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::{io, process};

use tfwire::address::resolve;
use tfwire::api::sync::Mutex;
use tfwire::{Code, Endpoint, Error, Options, Peer, Request, Result, Runtime, Ticket, descriptors};

use super::message::{Ask, refuse, start};
use crate::connections::{Connections, Presence};
use crate::dialer;
use crate::url::{Address, Role, Url};

/// One side of a stream. None of this may wait: it runs on the endpoint's thread.
pub(super) trait Party: Send + Sync + 'static {
    const ROLE: Role;

    fn joined(self: Arc<Self>, peer: &Peer, url: &Url);

    /// Comes only between `joined` and `left`.
    fn asked(self: Arc<Self>, ask: Ask, request: Request);

    fn left(self: Arc<Self>, peer: &Peer, cause: Error);
}

struct Meeting<P> {
    party: Arc<P>,
    url: Mutex<Url>,
    connections: Arc<Connections>,
    /// The `Join` of each peer.
    guests: Mutex<Vec<(Request, Presence)>>,
}

/// Listens or keeps connecting until the stop, and returns the URL with the port that was picked.
pub(super) fn open<P: Party>(party: Arc<P>, url: &Url, connections: &Arc<Connections>) -> Result<Url> {
    let Address::Tcp(host, port) = url.address.clone() else { unreachable!("wire:// has a host and a port") };
    let (guests, connections) = (Mutex::default(), connections.clone());
    let meeting = Arc::new(Meeting { party, url: Mutex::new(url.clone()), connections, guests });
    if url.binds {
        return meeting.listen(&host, port);
    }
    // An endpoint has threads of its own, so there is none until somebody is known to listen.
    dialer::keep_dialing(&meeting.connections.clone(), url, None, move |probe| {
        drop(probe);
        meeting.dial(&host, port).map_err(io::Error::other)
    })?;
    Ok(url.clone())
}

impl<P: Party> Meeting<P> {
    fn listen(self: &Arc<Self>, host: &str, port: u16) -> Result<Url> {
        let (meeting, options) = (self.clone(), Options::new(process_name(), host).standalone(port).public());
        // Held so that no peer is met before the port is known.
        let mut url = self.url.lock();
        let endpoint = Endpoint::open(&self.connections.runtime, options, move |it| meeting.hear(it))?;
        *url = url.bound_to(endpoint.local_address().port());
        self.connections.on_stop(move || drop(endpoint));
        Ok(url.clone())
    }

    /// Lasts as long as one connection.
    fn dial(self: &Arc<Self>, host: &str, port: u16) -> Result<()> {
        let (ticket, meeting) = (Ticket::public(host, port), self.clone());
        let endpoint =
            Arc::new(dialing_endpoint(&self.connections.runtime, &ticket, move |it| meeting.hear(it))?);
        let to_close = endpoint.clone();
        let _hook = self.connections.on_stop_while(move || to_close.close());
        let peer = endpoint.connect(&ticket);
        let cause = self.part(&peer, start(&peer, Ask::Join(P::ROLE).fetch())().err());
        if matches!(cause.code, Code::FailedPrecondition | Code::Unauthenticated) {
            self.connections.complain(&self.url.lock(), &cause);
        }
        Err(cause)
    }

    fn hear(self: &Arc<Self>, request: Request) {
        let (peer, mut guests) = (request.peer().clone(), self.guests.lock());
        match (Ask::parse(request.key()), guests.iter().any(|(join, _)| *join.peer() == peer)) {
            (Some(Ask::Join(role)), _) if role == P::ROLE => {
                let problem =
                    format!("both sides are {}", if role == Role::Reader { "readers" } else { "publishers" });
                request.fail(Code::FailedPrecondition.because(problem));
            }
            (Some(Ask::Join(_)), false) => {
                guests.push((request, self.connections.arrive()));
                let url = self.url.lock().clone();
                tracing::debug!(
                    "{url} reaches {} over {}",
                    peer.name(),
                    peer.transport().unwrap_or_default()
                );
                if url.binds {
                    let (meeting, guest) = (self.clone(), peer.clone());
                    let _ =
                        peer.fetch(Ask::Join(P::ROLE).fetch(), move |it| _ = meeting.part(&guest, it.err()));
                }
                self.party.clone().joined(&peer, &url);
            }
            (Some(ask), true) => self.party.clone().asked(ask, request),
            _ => refuse(request),
        }
    }

    /// Forgets a peer once our own `Join` has ended, and returns why it has.
    fn part(&self, peer: &Peer, refusal: Option<Error>) -> Error {
        let cause = peer.failure().cloned().or(refusal);
        let cause = cause.unwrap_or_else(|| Code::FailedPrecondition.because("the peer is no stream"));
        peer.close();
        let mut guests = self.guests.lock();
        if guests.extract_if(.., |(join, _)| join.peer() == peer).count() > 0 {
            self.party.clone().left(peer, cause.clone());
        }
        cause
    }
}

/// An endpoint from which to connect to `ticket`. Nobody is given its own.
pub(crate) fn dialing_endpoint(
    runtime: &Runtime,
    ticket: &Ticket,
    handler: impl FnMut(Request) + Send + 'static,
) -> Result<Endpoint> {
    descriptors::make_room()?;
    let route = route(&ticket.address());
    let (from, to) =
        route.map_err(|cause| Code::Unavailable.because(format!("{}: {cause}", ticket.address())))?;
    let endpoint =
        Endpoint::open(runtime, Options::new(process_name(), from.ip().to_string()).standalone(0), handler)?;
    if endpoint.local_address() == to {
        return Err(Code::Unavailable.because("nobody listens there"));
    }
    Ok(endpoint)
}

/// The address of this machine that packets to `address` leave from, and theirs. None is sent.
fn route(address: &str) -> io::Result<(SocketAddr, SocketAddr)> {
    let probe = |to: SocketAddr| {
        let any = if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind(SocketAddr::new(any, 0))?;
        socket.connect(to)?;
        Ok((socket.local_addr()?, to))
    };
    let no_address = Err(io::Error::other("the name has no address"));
    resolve(address)?.into_iter().fold(no_address, |found, to| found.or_else(|_| probe(to)))
}

/// What the other side calls this one in its errors.
fn process_name() -> String {
    format!("process {} on {}", process::id(), rustix::system::uname().nodename().to_string_lossy())
}
