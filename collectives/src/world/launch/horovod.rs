//! `horovodrun --gloo`, and Horovod on Ray. With MPI, horovodrun is only a front for mpirun.

use std::io;

use tfwire::{Result, Settings, address};

use super::{FirstHost, Found, joined, numbers, port};
use crate::Rank;
use crate::world::deadline::Deadline;

const STORE_HOST: &str = "HOROVOD_GLOO_RENDEZVOUS_ADDR";
const STORE_PORT: &str = "HOROVOD_GLOO_RENDEZVOUS_PORT";
const REQUEST_TIMEOUT_SECONDS: u64 = 5;

pub(super) fn read(settings: &Settings) -> Found {
    let Some(mut hints) = numbers(settings, "HOROVOD_RANK", "HOROVOD_SIZE")? else { return Ok(None) };
    hints.job = joined(settings, &[STORE_HOST, STORE_PORT]);
    if let (Some(host), Some(port)) = (settings.variable(STORE_HOST), port(settings, STORE_PORT)?) {
        hints.first_host = FirstHost::Store(host.to_owned(), port);
    }
    Ok(Some(hints.local_if_all_are(settings, "HOROVOD_LOCAL_SIZE")))
}

/// No variable says where rank 0 is. So that puts its address in the launcher's store, for the others to get.
pub(super) fn first_host(store: (&str, u16), rank: Rank, deadline: &Deadline) -> Result<String> {
    let place = address::join(store.0, store.1);
    let url = format!("http://{place}/tfwire/rank0");
    let send = |request: minreq::Request| {
        let response = request.with_timeout(REQUEST_TIMEOUT_SECONDS).send().map_err(io::Error::other)?;
        match response.status_code {
            200 => Ok(String::from_utf8_lossy(response.as_bytes()).into_owned()),
            404 => Err(io::Error::other("it has not started")),
            status => Err(io::Error::other(format!("the answer is HTTP {status}"))),
        }
    };
    if rank != 0 {
        return deadline.retry(&format!("rank 0, through horovodrun at {place}"), || send(minreq::get(&url)));
    }
    deadline.retry(&format!("horovodrun at {place}"), || {
        let own = address::towards(store)?.to_string();
        send(minreq::put(&url).with_body(own.clone()))?;
        Ok(own)
    })
}
