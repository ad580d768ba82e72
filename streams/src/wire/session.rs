//! Connects a reader and a publisher, whichever of them listens, and tells each when the other has gone.
//!
//! Each side sends a `Join` that the other keeps unanswered. The one request both carries a refusal, such as
//! "both sides are readers", and fails when the connection ends, so [`Peer::on_close`] is not needed beside
//! it.

use std::sync::Arc;
use std::{io, process};

use tfwire::address::{resolve, towards};
use tfwire::api::sync::Mutex;
use tfwire::{Code, Endpoint, Error, Options, Peer, Request, Result, Runtime, Ticket, descriptors};

use super::message::{Command, fetch_and_wait, refuse};
use crate::net::connections::{Connections, PeerGuard};
use crate::net::dialer::Dialer;
use crate::net::url::{Address, Role, Url};

/// The reader's or the publisher's side of a session. No method may block: they run on the endpoint's thread.
pub(super) trait SessionHandler: Send + Sync + 'static {
    const ROLE: Role;

    fn connected(self: Arc<Self>, peer: &Peer, url: &Url);

    /// Is called only between `connected` and `disconnected`.
    fn handle(self: Arc<Self>, command: Command, request: Request);

    fn disconnected(self: Arc<Self>, peer: &Peer, cause: Error);
}

struct Sessions<H> {
    handler: Arc<H>,
    url: Mutex<Url>,
    connections: Arc<Connections>,
    /// The unanswered `Join` of each peer.
    peers: Mutex<Vec<(Request, PeerGuard)>>,
}

/// Listens or keeps connecting until the stream stops, and returns the URL with the port that was picked.
pub(super) fn open<H: SessionHandler>(handler: Arc<H>, url: &Url, dialer: &Arc<Dialer>) -> Result<Url> {
    let Address::Tcp(host, port) = url.address.clone() else { unreachable!("wire:// has a host and a port") };
    let (peers, connections) = (Mutex::default(), dialer.connections().clone());
    let sessions = Arc::new(Sessions { handler, url: Mutex::new(url.clone()), connections, peers });
    if url.binds {
        return sessions.listen(&host, port);
    }
    // An endpoint has threads of its own, so none is opened until a plain connection shows that somebody
    // listens.
    dialer.keep_dialing(url, None, move |probe| {
        drop(probe);
        sessions.dial(&host, port).map_err(io::Error::other)
    })?;
    Ok(url.clone())
}

impl<H: SessionHandler> Sessions<H> {
    fn listen(self: &Arc<Self>, host: &str, port: u16) -> Result<Url> {
        let (sessions, options) =
            (self.clone(), Options::new(process_name(), host).standalone(port).public());
        // Held so that no peer is handled before the port is known.
        let mut url = self.url.lock();
        let endpoint =
            Endpoint::open(&self.connections.runtime, options, move |it| sessions.handle_request(it))?;
        *url = url.bound_to(endpoint.local_address().port());
        self.connections.on_stop(move || drop(endpoint));
        Ok(url.clone())
    }

    /// Connects, and returns when the connection has ended.
    fn dial(self: &Arc<Self>, host: &str, port: u16) -> Result<()> {
        let (ticket, sessions) = (Ticket::public(host, port), self.clone());
        let endpoint = Arc::new(dialing_endpoint(&self.connections.runtime, &ticket, move |it| {
            sessions.handle_request(it)
        })?);
        let to_close = endpoint.clone();
        let _hook = self.connections.on_stop_scoped(move || to_close.close());
        let peer = endpoint.connect(&ticket);
        let refusal = fetch_and_wait(&peer, Command::Join(H::ROLE).fetch()).err();
        let cause = self.end_session(&peer, refusal);
        if matches!(cause.code, Code::FailedPrecondition | Code::Unauthenticated) {
            self.connections.warn(&self.url.lock(), &cause);
        }
        Err(cause)
    }

    fn handle_request(self: &Arc<Self>, request: Request) {
        let (peer, mut peers) = (request.peer().clone(), self.peers.lock());
        match (Command::parse(request.key()), peers.iter().any(|(join, _)| *join.peer() == peer)) {
            (Some(Command::Join(role)), _) if role == H::ROLE => {
                let problem =
                    format!("both sides are {}", if role == Role::Reader { "readers" } else { "publishers" });
                request.fail(Code::FailedPrecondition.because(problem));
            }
            (Some(Command::Join(_)), false) => {
                peers.push((request, self.connections.add_peer()));
                let url = self.url.lock().clone();
                tracing::debug!(
                    "{url} reaches {} over {}",
                    peer.name(),
                    peer.transport().unwrap_or_default()
                );
                if url.binds {
                    let (sessions, accepted) = (self.clone(), peer.clone());
                    let _ = peer.fetch(Command::Join(H::ROLE).fetch(), move |it| {
                        _ = sessions.end_session(&accepted, it.err())
                    });
                }
                self.handler.clone().connected(&peer, &url);
            }
            (Some(command), true) => self.handler.clone().handle(command, request),
            _ => refuse(request),
        }
    }

    /// Forgets a peer once our own `Join` has failed, and returns the reason.
    fn end_session(&self, peer: &Peer, refusal: Option<Error>) -> Error {
        let cause = peer.failure().cloned().or(refusal);
        let cause =
            cause.unwrap_or_else(|| Code::FailedPrecondition.because("the peer is not a tfwire stream"));
        peer.close();
        let mut peers = self.peers.lock();
        if let Some(index) = peers.iter().position(|(join, _)| join.peer() == peer) {
            drop(peers.remove(index));
            self.handler.clone().disconnected(peer, cause.clone());
        }
        cause
    }
}

/// Opens an endpoint from which to connect to `ticket`. Its own ticket is given to nobody.
pub(crate) fn dialing_endpoint(
    runtime: &Runtime,
    ticket: &Ticket,
    handler: impl FnMut(Request) + Send + 'static,
) -> Result<Endpoint> {
    descriptors::make_room()?;
    let unreachable = |cause| Code::Unavailable.because(format!("{}: {cause}", ticket.address()));
    let addresses = resolve(ticket.address()).map_err(unreachable)?;
    let local = towards(&addresses[..]).map_err(unreachable)?;
    let endpoint =
        Endpoint::open(runtime, Options::new(process_name(), local.to_string()).standalone(0), handler)?;
    // The kernel has picked the very port that was to be dialed, so that port was free.
    if addresses.contains(&endpoint.local_address()) {
        return Err(Code::Unavailable.because("nobody listens there"));
    }
    Ok(endpoint)
}

/// What the other side calls this one in its errors.
fn process_name() -> String {
    format!("process {} on {}", process::id(), rustix::system::uname().nodename().to_string_lossy())
}
