//! The side of every rank but the first.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use tfwire::{Code, Endpoint, Error, Fetch, Peer, Result, Runtime, Ticket, address};

use super::{LINGER, PORT_HINT, Registration, Response, Search, first_rank, options};
use crate::Member;
use crate::elastic::Generation;

use crate::world::deadline::{Deadline, RETRY};
use crate::world::launch::{LOOPBACK, Launch};

/// Rank 0 knows who is missing, so it gets this much time to say so first.
const FIRST_RANKS_LEAD: Duration = Duration::from_secs(2);

pub(super) fn register(
    launch: &Launch,
    own: &Member,
    runtime: &Runtime,
    deadline: &Deadline,
    search: &mut Search<'_>,
) -> Result<Response> {
    let endpoint = Endpoint::open(runtime, options(launch, LOOPBACK, 0), drop)?;
    match request(launch, &endpoint, Ok(own.to_string()), deadline, &mut || search.poll()) {
        Ok(response) => Ok(response),
        Err(Failure::Refused(error) | Failure::Unreached(error)) => Err(error),
        Err(Failure::GaveUp(error)) => {
            report(launch, &endpoint, &error, Duration::ZERO);
            Err(error)
        }
    }
}

pub(super) fn withdraw(launch: &Launch, runtime: &Runtime, cause: &Error) {
    if let Ok(endpoint) = Endpoint::open(runtime, options(launch, LOOPBACK, 0), drop) {
        report(launch, &endpoint, cause, LINGER);
    }
}

fn report(launch: &Launch, endpoint: &Endpoint, cause: &Error, timeout: Duration) {
    let _ = request(launch, endpoint, Err(cause.clone()), &Deadline::silent(timeout), &mut || None);
}

enum Failure {
    Unreached(Error),
    /// By rank 0, or by its loss.
    Refused(Error),
    /// This rank's time ran out while rank 0 was still waiting for others.
    GaveUp(Error),
}

fn request(
    launch: &Launch,
    endpoint: &Endpoint,
    member: Result<String>,
    deadline: &Deadline,
    find_running: &mut dyn FnMut() -> Option<Generation>,
) -> std::result::Result<Response, Failure> {
    let ((host, port), first_rank) = (&launch.rendezvous, first_rank(launch));
    let key = Registration::of(launch, member).encode();
    // On Kubernetes the name does not exist until its pod is ready.
    let running = deadline.retry(&first_rank, || match find_running() {
        None => address::resolve((&**host, *port)).map(|_| None),
        running => Ok(running),
    });
    if let Some(generation) = running.map_err(Failure::Unreached)? {
        return Ok(Response::Running(generation));
    }
    let extended = deadline.extended_by(FIRST_RANKS_LEAD);
    loop {
        let peer = endpoint.connect(&Ticket::public(host, *port));
        let (sender, responses) = mpsc::channel();
        peer.fetch(Fetch::new(key.clone()), move |response| _ = sender.send(response))
            .map_err(Failure::Unreached)?;
        let response = loop {
            if let Some(generation) = find_running() {
                return Ok(Response::Running(generation));
            }
            if let Ok(response) = responses.recv_timeout(RETRY) {
                break response;
            }
            match peer.transport() {
                None => extended.check(|| first_rank.clone()).map_err(Failure::Unreached)?,
                Some(_) => extended
                    .check(|| format!("the other ranks to connect to {first_rank}"))
                    .map_err(Failure::GaveUp)?,
            }
        };
        match (response, peer.failure()) {
            (Ok(list), _) => return Response::decode(&list.data).map_err(Failure::Refused),
            // Rank 0 may not have started yet.
            (_, Some(cause)) if cause.code == Code::Unavailable && peer.transport().is_none() => {
                deadline.check(|| format!("{first_rank}: {cause}")).map_err(Failure::Unreached)?;
                thread::sleep(RETRY);
            }
            (Err(error), _) => return Err(Failure::Refused(explain(&first_rank, &peer, error))),
        }
    }
}

/// Leaves out the key, which holds a ticket.
fn explain(first_rank: &str, peer: &Peer, error: Error) -> Error {
    let cause = peer.failure().map_or("it did not answer", |it| &it.message);
    error.code.because(match peer.transport() {
        _ if !error.details.is_empty() => String::from_utf8_lossy(&error.details).into_owned(),
        Some(_) => format!("lost {first_rank}: {cause}"),
        None if error.code == Code::ResourceExhausted => format!("cannot connect to {first_rank}: {cause}"),
        None => format!("cannot connect to {first_rank}: {cause}; {PORT_HINT}"),
    })
}
