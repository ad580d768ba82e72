//! How the ranks learn each other's tickets: each asks rank 0 for the list, with its own in the key.
//!
//! Rank 0's port is a public endpoint, so it checks the secret and keeps a heartbeat as any other does. It is
//! open only until all have come. A rank that cannot start comes too, so that the others learn why. A task
//! that has been restarted may [find its job running](rejoin) instead.

mod client;
mod rejoin;
mod server;

use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tfwire::{Bytes, Code, Error, Options, Request, Result, Runtime, Settings, address};

use self::rejoin::Search;
pub(super) use self::rejoin::listen;
use super::deadline::Deadline;
use super::launch::Launch;
use crate::Member;
use crate::elastic::Generation;

/// After a failure, how long a rank stays to tell those that have not come yet.
const LINGER: Duration = Duration::from_secs(5);
const PORT_HINT: &str = "TFWIRE_COORDINATOR sets the port";

#[derive(Serialize, Deserialize)]
struct Registration {
    job: u64,
    size: usize,
    rank: usize,
    /// Or why the rank has none.
    member: Result<String>,
}

impl Registration {
    fn of(launch: &Launch, member: Result<String>) -> Self {
        Self { job: launch.job, size: launch.size, rank: launch.rank, member }
    }

    fn encode(&self) -> Bytes {
        serde_json::to_vec(self).expect("it is plain data").into()
    }
}

#[derive(Serialize, Deserialize)]
enum Response {
    /// All ranks, in order.
    Starting(Vec<String>),
    Running(Generation),
}

impl Response {
    fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("it is plain data")
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        serde_json::from_slice(bytes)
            .map_err(|cause| Code::Internal.because(format!("the list of the ranks is garbled: {cause}")))
    }
}

/// The launcher's name for this machine, or else its address on the way to rank 0.
pub(super) fn own_host(launch: &Launch, deadline: &Deadline) -> Result<String> {
    let (first_host, port) = &launch.rendezvous;
    if let Some(host) = &launch.own_host {
        return Ok(host.clone());
    }
    if launch.rank == 0 {
        return Ok(first_host.clone());
    }
    let own: IpAddr = deadline.retry(&first_rank(launch), || address::towards((&**first_host, *port)))?;
    // Then this is rank 0's machine, whose name may mean more to the others than it does here.
    Ok(if own.is_loopback() { first_host.clone() } else { own.to_string() })
}

/// The job's first generation or, if it is running already, its current one.
pub(super) fn exchange_members(
    launch: &Launch,
    own: &Member,
    settings: &Settings,
    deadline: &Deadline,
) -> Result<Generation> {
    let response = if launch.size == 1 {
        Response::Starting(vec![own.to_string()])
    } else {
        // A runtime of its own, so that the list is not counted among the tensors.
        let runtime = Runtime::new(settings.clone());
        let mut search = Search::new(launch, &runtime, own);
        match launch.rank {
            0 => server::gather(launch, own, &runtime, deadline, &mut search)?,
            _ => client::register(launch, own, &runtime, deadline, &mut search)?,
        }
    };
    Ok(match response {
        Response::Starting(members) => Generation { number: 0, members, step: 0 },
        Response::Running(generation) => generation,
    })
}

/// Tells the other ranks why this one cannot start, as far as they can be reached within seconds.
pub(super) fn announce_failure(launch: &Launch, settings: &Settings, cause: &Error) {
    let runtime = Runtime::new(settings.clone());
    match launch.rank {
        _ if launch.size == 1 => {}
        0 => server::refuse_all(launch, &runtime, cause),
        _ => client::withdraw(launch, &runtime, cause),
    }
}

fn first_rank(launch: &Launch) -> String {
    format!("rank 0 at {}", address::join(&launch.rendezvous.0, launch.rendezvous.1))
}

fn options(launch: &Launch, host: &str, port: u16) -> Options {
    Options::new(format!("rank {}", launch.rank), host).transport("tcp").standalone(port)
}

/// The details reach the rank as they are.
fn refuse(request: Request, error: &Error) {
    request.fail(Error { details: error.message.clone().into(), ..error.clone() });
}
