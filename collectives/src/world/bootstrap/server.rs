//! The first rank's side.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{mem, thread};

use tfwire::{Bytes, Code, Endpoint, Error, Peer, Request, Result, Runtime, address};

use super::{LINGER, PORT_HINT, Registration, Response, Search, first_rank, options, refuse};
use crate::elastic::Generation;
use crate::member::enumerate;
use crate::world::deadline::{Deadline, RETRY};
use crate::world::launch::Launch;
use crate::{Member, Rank};

/// How long a rank that has come and gone has to come back, as one that is restarted does.
const RETURN_TIMEOUT: Duration = Duration::from_secs(3);

enum Slot {
    Missing,
    /// Its request is answered with the list.
    Waiting(Member, Request),
    Gone(Error, Instant),
}

struct Server<'a> {
    launch: &'a Launch,
    endpoint: Endpoint,
    requests: Receiver<Request>,
    /// From rank 1 on.
    slots: Vec<Slot>,
}

pub(super) fn gather(
    launch: &Launch,
    own: &Member,
    runtime: &Runtime,
    deadline: &Deadline,
    search: &mut Search<'_>,
) -> Result<Response> {
    let mut server = Server::open(launch, runtime)?;
    let response = server.wait_for_all(deadline, search).and_then(|running| match running {
        Some(generation) => Ok(Response::Running(generation)),
        None => server.wait_for_names(deadline).map(|()| Response::Starting(server.members(own))),
    });
    match &response {
        Ok(response) => server.respond_to_all(response, runtime.settings().connect_timeout),
        // Those that are missing at the deadline will not come in the next seconds either.
        Err(error) if error.code == Code::DeadlineExceeded => server.refuse_all(error, Duration::ZERO),
        Err(error) => server.refuse_all(error, LINGER),
    }
    response
}

pub(super) fn refuse_all(launch: &Launch, runtime: &Runtime, cause: &Error) {
    if let Ok(server) = Server::open(launch, runtime) {
        server.refuse_all(&failed(0, cause), LINGER);
    }
}

impl<'a> Server<'a> {
    fn open(launch: &'a Launch, runtime: &Runtime) -> Result<Self> {
        let (host, port) = &launch.rendezvous;
        let host = runtime.settings().address.as_deref().unwrap_or_else(|| address::interface_for(host));
        let (sender, requests) = mpsc::channel();
        let opened =
            Endpoint::open(runtime, options(launch, host, *port).public(), move |it| _ = sender.send(it));
        let endpoint = opened.map_err(|cause| {
            if cause.code == Code::ResourceExhausted {
                return cause;
            }
            let hint = "set TFWIRE_COORDINATOR, on every rank, to rank 0's HOST:PORT with a free port";
            cause.code.because(format!("rank 0 cannot wait for the other ranks: {cause}; {hint}"))
        })?;
        Ok(Self { launch, endpoint, requests, slots: (1..launch.size).map(|_| Slot::Missing).collect() })
    }

    /// Or until the search has found the job running.
    fn wait_for_all(&mut self, deadline: &Deadline, search: &mut Search<'_>) -> Result<Option<Generation>> {
        loop {
            if let Some(generation) = search.poll() {
                return Ok(Some(generation));
            }
            self.notice_losses();
            let missing = self.ranks(|slot| matches!(slot, Slot::Missing));
            for slot in &self.slots {
                if let Slot::Gone(cause, since) = slot
                    && since.elapsed() >= RETURN_TIMEOUT
                {
                    let also =
                        if missing.is_empty() { String::new() } else { format!("; yet to come: {missing}") };
                    return Err(cause.code.because(format!("{cause}{also}")));
                }
            }
            if self.slots.iter().all(|slot| matches!(slot, Slot::Waiting(..))) {
                return Ok(None);
            }
            self.endpoint.check_accepting().map_err(|cause| failed(0, &cause))?;
            deadline.check(|| self.ranks(|slot| !matches!(slot, Slot::Waiting(..))))?;
            self.take_requests();
        }
    }

    /// A rank is up before the cluster's name server knows its name.
    fn wait_for_names(&self, deadline: &Deadline) -> Result<()> {
        let mut known = BTreeSet::new();
        for slot in &self.slots {
            let Slot::Waiting(Member { ticket, .. }, _) = slot else { continue };
            let (host, _) = address::parse_host_and_port(&ticket.address()).unwrap_or_default();
            if known.insert(host.clone()) {
                let awaited = format!("the name of {}, {host}", ticket.name());
                deadline.retry(&awaited, || address::resolve((&*host, 0)))?;
            }
        }
        Ok(())
    }

    fn ranks(&self, is_wanted: impl Fn(&Slot) -> bool) -> String {
        let wanted = (1..).zip(&self.slots).filter(|(_, slot)| is_wanted(slot));
        enumerate(wanted.map(|(rank, _)| format!("rank {rank}")).collect())
    }

    fn notice_losses(&mut self) {
        for (rank, slot) in (1..).zip(&mut self.slots) {
            if let Slot::Waiting(_, request) = slot
                && let Some(cause) = request.peer().failure()
            {
                let lost = Code::Unavailable.because(format!("lost rank {rank} during init: {cause}"));
                *slot = Slot::Gone(lost, Instant::now());
            }
        }
    }

    /// Waits briefly for one, and takes all that have come.
    fn take_requests(&mut self) {
        let first = self.requests.recv_timeout(RETRY);
        for request in first.into_iter().chain(self.requests.try_iter()).collect::<Vec<_>>() {
            match self.admit(request.key()) {
                Ok((rank, Ok(member))) => self.slots[rank - 1] = Slot::Waiting(member, request),
                Ok((rank, Err(cause))) => {
                    self.slots[rank - 1] = Slot::Gone(failed(rank, &cause), Instant::now());
                    request.reply(Bytes::new(), Bytes::new());
                }
                Err(error) => {
                    tracing::warn!("turned away {}: {error}", request.peer().name());
                    refuse(request, &error);
                }
            }
        }
    }

    /// The rank, with its member or its failure.
    fn admit(&self, key: &[u8]) -> Result<(Rank, Result<Member>)> {
        let why = match serde_json::from_slice(key) {
            Err(_) => "waits for ranks, and for nothing else".into(),
            Ok(Registration { size, .. }) if size != self.launch.size => {
                format!("has a job of {} ranks, not {size}", self.launch.size)
            }
            Ok(Registration { job, .. }) if job != self.launch.job => {
                format!("belongs to another job; {PORT_HINT}")
            }
            Ok(Registration { rank, member, .. }) => match (self.slots.get(rank.wrapping_sub(1)), member) {
                (None, _) => format!("has a rank {rank} already"),
                (Some(_), Err(cause)) => return Ok((rank, Err(cause))),
                (Some(Slot::Waiting(_, first)), _) if first.peer().failure().is_none() => {
                    format!("has a rank {rank} already")
                }
                (Some(_), Ok(member)) => return Ok((rank, member.parse())),
            },
        };
        Err(Code::FailedPrecondition.because(format!("{} {why}", first_rank(self.launch))))
    }

    fn members(&self, own: &Member) -> Vec<String> {
        let others = self.slots.iter().filter_map(|slot| match slot {
            Slot::Waiting(member, _) => Some(member),
            _ => None,
        });
        [own].into_iter().chain(others).map(Member::to_string).collect()
    }

    fn respond_to_all(mut self, response: &Response, timeout: Duration) {
        let (guard, released) = mpsc::channel::<()>();
        let list = tfwire::lend(response.encode(), guard);
        for slot in mem::take(&mut self.slots) {
            if let Slot::Waiting(_, request) = slot {
                request.reply(Bytes::new(), list.clone());
            }
        }
        drop(list);
        // A rank that has gone meanwhile is named by the first collective.
        let _ = released.recv_timeout(timeout);
    }

    /// Gives the error to the ranks that have come, and to those that do within `linger`.
    fn refuse_all(mut self, error: &Error, linger: Duration) {
        let (deadline, mut told) = (Instant::now() + linger, Vec::<Peer>::new());
        loop {
            for slot in &mut self.slots {
                if let Slot::Waiting(..) = slot
                    && let Slot::Waiting(_, request) = mem::replace(slot, Slot::Gone(error.clone(), deadline))
                {
                    told.push(request.peer().clone());
                    refuse(request, error);
                }
            }
            if Instant::now() >= deadline || !self.slots.iter().any(|slot| matches!(slot, Slot::Missing)) {
                break;
            }
            self.take_requests();
        }
        // Nothing confirms that a refusal has arrived, but a rank disconnects once it has one.
        let deadline = Instant::now() + Duration::from_secs(1);
        while told.iter().any(|peer| peer.failure().is_none()) && Instant::now() < deadline {
            thread::sleep(RETRY);
        }
    }
}

fn failed(rank: Rank, cause: &Error) -> Error {
    cause.code.because(format!("rank {rank} has failed during init: {cause}"))
}
