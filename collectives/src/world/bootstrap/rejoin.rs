//! How a restarted task finds its running job without a launcher's help.
//!
//! Each member listens at its own address from `TF_CONFIG`, and answers with the current generation. A task
//! that waits for the others to start also asks at those addresses, a few at a time.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tfwire::{Bytes, Code, Endpoint, Fetch, Peer, Request, Result, Runtime, Settings, Ticket, address};

use super::{Registration, Response, options, refuse};
use crate::Member;
use crate::elastic::{Generation, Membership};
use crate::world::launch::{LOOPBACK, Launch};

/// Most jobs have started before the first request is due.
const INTERVAL: Duration = Duration::from_secs(1);
const REQUESTS_AT_ONCE: usize = 4;

/// There is no listener if the launcher gives this task no address.
pub(in crate::world) fn listen(
    launch: &Launch,
    settings: &Settings,
    membership: &Arc<Membership>,
) -> Result<Option<Endpoint>> {
    let own = if launch.rank == 0 { Some(&launch.rendezvous) } else { launch.addresses.get(&launch.rank) };
    let Some((host, port)) = own.filter(|_| launch.size > 1) else { return Ok(None) };
    if !has_secret(settings) {
        let problem = "the job has no secret, so any process could join it. Set TFWIRE_SECRET, to the same \
                       value at every task";
        return Err(Code::FailedPrecondition.because(problem));
    }
    let host = settings.address.as_deref().unwrap_or_else(|| address::interface_for(host));
    let (job, membership) = (launch.job, Arc::downgrade(membership));
    let handler = move |request: Request| match respond(request.key(), job, &membership) {
        Ok(response) => request.reply(Bytes::new(), response.encode()),
        Err(error) => refuse(request, &error),
    };
    Endpoint::open(&Runtime::new(settings.clone()), options(launch, host, *port).public(), handler).map(Some)
}

fn respond(key: &[u8], job: u64, membership: &Weak<Membership>) -> Result<Response> {
    let registration =
        serde_json::from_slice::<Registration>(key).ok().filter(|registration| registration.job == job);
    let other_job =
        "another job is running at this address: a restarted task needs the cluster that it had before";
    let registration = registration.ok_or_else(|| Code::FailedPrecondition.because(other_job))?;
    // For its version.
    registration.member?.parse::<Member>()?;
    let membership = membership.upgrade().ok_or_else(|| Code::Unavailable.because("the job has ended"))?;
    Ok(Response::Running(membership.generation()))
}

fn has_secret(settings: &Settings) -> bool {
    settings.variable("TFWIRE_SECRET").is_some()
}

/// The requests of a task that may have been restarted.
pub(super) struct Search<'a> {
    launch: &'a Launch,
    runtime: &'a Runtime,
    key: Bytes,
    /// Rank 0 is not among them, since every task asks there anyway.
    addresses: Vec<&'a (String, u16)>,
    asked: usize,
    next_at: Instant,
    endpoint: Option<Endpoint>,
    /// The connections of the last requests.
    peers: Vec<Peer>,
    responses: (Sender<Generation>, Receiver<Generation>),
    has_warned: bool,
}

impl<'a> Search<'a> {
    pub(super) fn new(launch: &'a Launch, runtime: &'a Runtime, own: &Member) -> Self {
        let others = launch.addresses.iter().filter(|&(&rank, _)| rank != 0 && rank != launch.rank);
        Self {
            launch,
            runtime,
            key: Registration::of(launch, Ok(own.to_string())).encode(),
            addresses: others
                .map(|(_, address)| address)
                .filter(|_| has_secret(runtime.settings()))
                .collect(),
            asked: launch.rank,
            next_at: Instant::now() + INTERVAL,
            endpoint: None,
            peers: Vec::new(),
            responses: mpsc::channel(),
            has_warned: false,
        }
    }

    /// The generation of a running job, once a member has answered. It does not wait.
    pub(super) fn poll(&mut self) -> Option<Generation> {
        if !self.addresses.is_empty() && Instant::now() >= self.next_at {
            self.next_at = Instant::now() + INTERVAL;
            self.warn_of_refusals();
            self.send_requests();
        }
        self.responses.1.try_recv().ok()
    }

    fn send_requests(&mut self) {
        if self.endpoint.is_none() {
            self.endpoint = Endpoint::open(self.runtime, options(self.launch, LOOPBACK, 0), drop).ok();
        }
        let Some(endpoint) = &self.endpoint else { return };
        for _ in 0..REQUESTS_AT_ONCE.min(self.addresses.len()) {
            let (host, port) = self.addresses[self.asked % self.addresses.len()];
            self.asked += 1;
            let (peer, found) = (endpoint.connect(&Ticket::public(host, *port)), self.responses.0.clone());
            // Nobody listens there while the job is starting, so a failure means nothing.
            let _ = peer.fetch(Fetch::new(self.key.clone()), move |response| match response {
                Ok(response) => {
                    if let Ok(Response::Running(generation)) = Response::decode(&response.data) {
                        let _ = found.send(generation);
                    }
                }
                Err(error) if !error.details.is_empty() => {
                    tracing::warn!("cannot join: {}", String::from_utf8_lossy(&error.details));
                }
                Err(_) => {}
            });
            self.peers.push(peer);
        }
    }

    /// Once, since the cause is usually another secret.
    fn warn_of_refusals(&mut self) {
        for peer in std::mem::take(&mut self.peers) {
            match peer.failure() {
                Some(cause) if cause.message.contains("TFWIRE_SECRET") && !self.has_warned => {
                    self.has_warned = true;
                    tracing::warn!("cannot join: {cause}");
                }
                Some(_) => {}
                None if peer.transport().is_some() => peer.close(),
                None => self.peers.push(peer),
            }
        }
    }
}
