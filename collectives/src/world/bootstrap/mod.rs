//! How the ranks learn each other's tickets: each asks rank 0 for the list, with its own in the key.
//!
//! Rank 0's port is a public endpoint, so it checks the secret and keeps a heartbeat as any other does. It is
//! open only until all have come. A rank that cannot start comes too, so that the others hear why.

mod client;
mod server;

use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tfwire::{Error, Options, Result, Runtime, Settings, address};

use super::deadline::Deadline;
use super::launch::Launch;
use crate::Member;
use crate::message::Cause;

/// After a failure, how long a rank stays to tell those that have not come yet.
const LINGER: Duration = Duration::from_secs(5);
const PORT_HINT: &str = "TFWIRE_COORDINATOR sets the port";

#[derive(Serialize, Deserialize)]
struct Arrival {
    job: u64,
    size: usize,
    rank: usize,
    /// Or why the rank has none.
    member: std::result::Result<String, Cause>,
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

/// Every rank, in order.
pub(super) fn exchange_members(
    launch: &Launch,
    own: &Member,
    settings: &Settings,
    deadline: &Deadline,
) -> Result<Vec<Member>> {
    // A runtime of its own, so that the list is not counted among the tensors.
    let runtime = || Runtime::new(settings.clone());
    match launch.rank {
        _ if launch.size == 1 => Ok(vec![own.clone()]),
        0 => server::gather(launch, own, &runtime(), deadline),
        _ => client::register(launch, own, &runtime(), deadline),
    }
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
