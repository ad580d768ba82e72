use std::collections::HashMap;
use std::time::Duration;

use tfwire_api::sync::RwLock;

use crate::{Code, Endpoint, Error, Peer, Result, Ticket};

/// A cache of an endpoint's connections, under aliases that the caller chooses.
///
/// [`find`](Self::find) a peer; on [`Code::NotFound`], get its ticket and
/// [`introduce`](Self::introduce) it; on [`Code::NoRoute`], from either or from a fetch, use
/// another path than tfwire, such as gRPC. A lost peer is not found, so that the caller asks again and a
/// restarted one is reached.
pub struct Directory {
    endpoint: Endpoint,
    entries: RwLock<HashMap<String, Entry>>,
}

enum Entry {
    Connected(Ticket, Peer),
    WithoutTfwire,
    Lost,
}

impl Entry {
    /// Nothing, if the peer should be introduced again.
    fn route(&self) -> Option<Result<Peer>> {
        let no_route = |error: &Error| (error.code == Code::NoRoute).then(|| Err(error.clone()));
        match self {
            Self::Connected(_, peer) => peer.failure().map_or_else(|| Some(Ok(peer.clone())), no_route),
            Self::WithoutTfwire => Some(Err(without_tfwire())),
            Self::Lost => None,
        }
    }
}

impl Directory {
    /// A directory that knows nobody.
    pub fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, entries: RwLock::default() }
    }

    /// The endpoint that it connects from.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// The peer that was introduced as `alias`.
    pub fn find(&self, alias: &str) -> Result<Peer> {
        let route = self.entries.read().get(alias).and_then(Entry::route);
        route.unwrap_or_else(|| Err(Code::NotFound.because(format!("no living peer is known as {alias}"))))
    }

    /// How long to wait for the ticket of a peer that is not found.
    ///
    /// One that was never reached may just be busy, and has no limit. One that was lost may be frozen.
    pub fn patience(&self, alias: &str) -> Option<Duration> {
        self.entries.read().contains_key(alias).then(|| self.endpoint.settings().peer_timeout)
    }

    /// Remembers a peer as `alias`, and connects unless a connection with that ticket stands.
    ///
    /// No ticket says that the peer has no tfwire, which is an error if a transport was named.
    pub fn introduce(&self, alias: &str, ticket: Option<&Ticket>) -> Result<Peer> {
        let mut entries = self.entries.write();
        for entry in entries.values_mut().filter(|entry| entry.route().is_none()) {
            *entry = Entry::Lost;
        }
        let Some(ticket) = ticket else {
            if !self.endpoint.falls_back() {
                let problem = "the peer runs without tfwire, or has it switched off, and a transport was named, \
                               which rules out a fall-back to gRPC";
                return Err(Code::FailedPrecondition.because(problem));
            }
            if !matches!(entries.insert(alias.to_owned(), Entry::WithoutTfwire), Some(Entry::WithoutTfwire)) {
                tracing::info!(
                    "tfwire cannot carry tensors from {alias}, so TensorFlow will use gRPC for them: \
                     that task does not use tfwire"
                );
            }
            return Err(without_tfwire());
        };
        let existing = entries.values().find_map(|entry| match entry {
            Entry::Connected(known, peer) if known == ticket => Some(peer.clone()),
            _ => None,
        });
        let peer = existing.unwrap_or_else(|| self.endpoint.connect(ticket));
        entries.insert(alias.to_owned(), Entry::Connected(ticket.clone(), peer.clone()));
        Ok(peer)
    }
}

fn without_tfwire() -> Error {
    Code::NoRoute.because("the peer runs without tfwire")
}
