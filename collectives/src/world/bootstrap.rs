//! How the ranks learn each other's tickets: each asks rank 0 for the list, with its own in the key.
//!
//! Rank 0's port is a public endpoint, so it has the door, the secret and the heartbeat of any other. It is
//! open only until all have come.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tfwire::{
    Bytes, Code, Endpoint, Error, Fetch, Options, Peer, Request, Result, Runtime, Settings, Ticket, address,
};

use super::launch::{LOOPBACK, Launch};
use crate::Member;
use crate::member::enumerate;

const RETRY: Duration = Duration::from_millis(50);
const FIRST_REMINDER: Duration = Duration::from_secs(3);
const REMINDERS: Duration = Duration::from_secs(20);
const PORT_HINT: &str = "TFWIRE_COORDINATOR sets the port";

#[derive(Serialize, Deserialize)]
struct Arrival {
    job: u64,
    size: usize,
    rank: usize,
    member: String,
}

/// A wait that says what it is for from time to time, and at last fails with that.
pub(super) struct Deadline {
    start: Instant,
    limit: Duration,
    reminders: std::cell::Cell<u32>,
}

impl Deadline {
    pub(super) fn new(limit: Duration) -> Self {
        Self { start: Instant::now(), limit, reminders: 0.into() }
    }

    fn check(&self, awaited: impl FnOnce() -> String) -> Result<()> {
        let waited = self.start.elapsed();
        if waited >= self.limit {
            let problem = format!("gave up after {:?} (TFWIRE_INIT_TIMEOUT) on {}", self.limit, awaited());
            return Err(Code::DeadlineExceeded.because(problem));
        }
        if waited >= FIRST_REMINDER + REMINDERS * self.reminders.get() {
            self.reminders.update(|count| count + 1);
            tracing::warn!("waiting for {}", awaited());
        }
        Ok(())
    }

    /// Rank 0 may not have started yet, and its name may not exist until then.
    fn retry<T>(&self, launch: &Launch, mut attempt: impl FnMut((&str, u16)) -> io::Result<T>) -> Result<T> {
        loop {
            match attempt((&launch.meeting.0, launch.meeting.1)) {
                Ok(value) => return Ok(value),
                Err(cause) => self.check(|| format!("{}: {cause}", first_rank(launch)))?,
            }
            thread::sleep(RETRY);
        }
    }
}

/// The launcher's name for this machine, or else its address on the way to rank 0.
pub(super) fn own_host(launch: &Launch, deadline: &Deadline) -> Result<String> {
    match &launch.own_host {
        Some(host) => Ok(host.clone()),
        None if launch.rank == 0 => Ok(launch.meeting.0.clone()),
        None => deadline.retry(launch, |meeting| {
            let first = address::resolve(meeting)?.first().copied().ok_or(io::ErrorKind::NotFound)?;
            let any = if first.is_ipv4() {
                IpAddr::from(Ipv4Addr::UNSPECIFIED)
            } else {
                Ipv6Addr::UNSPECIFIED.into()
            };
            // This only consults the routing table.
            let socket = UdpSocket::bind((any, 0))?;
            socket.connect(first)?;
            Ok(socket.local_addr()?.ip().to_string())
        }),
    }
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
        0 => host(launch, own, &runtime(), deadline),
        _ => visit(launch, own, &runtime(), deadline),
    }
}

fn first_rank(launch: &Launch) -> String {
    format!("rank 0 at {}", address::join(&launch.meeting.0, launch.meeting.1))
}

fn options(launch: &Launch, host: &str, port: u16) -> Options {
    Options::new(format!("rank {}", launch.rank), host).transport("tcp").standalone(port)
}

fn visit(launch: &Launch, own: &Member, runtime: &Runtime, deadline: &Deadline) -> Result<Vec<Member>> {
    let arrival = Arrival { job: launch.job, size: launch.size, rank: launch.rank, member: own.to_string() };
    let key = Bytes::from(serde_json::to_vec(&arrival).expect("an arrival is plain data"));
    let endpoint = Endpoint::open(runtime, options(launch, LOOPBACK, 0), drop)?;
    // Rank 0 knows who is missing, so it gets time to say so.
    let extended =
        Deadline { limit: deadline.limit + Duration::from_secs(2), reminders: 0.into(), ..*deadline };
    loop {
        let (peer, (sender, answers)) =
            (endpoint.connect(&Ticket::public(&launch.meeting.0, launch.meeting.1)), mpsc::channel());
        peer.fetch(Fetch::new(key.clone()), move |answer| _ = sender.send(answer))?;
        let answer = loop {
            match (answers.recv_timeout(RETRY), peer.transport()) {
                (Ok(answer), _) => break answer,
                (_, None) => extended.check(|| first_rank(launch))?,
                (_, Some(_)) => {
                    extended.check(|| format!("the other ranks to come to {}", first_rank(launch)))?
                }
            }
        };
        match (answer, peer.failure()) {
            (Ok(list), _) => return String::from_utf8_lossy(&list.data).lines().map(str::parse).collect(),
            // Rank 0 may not have started yet.
            (_, Some(cause)) if cause.code == Code::Unavailable && peer.transport().is_none() => {
                deadline.check(|| format!("{}: {cause}", first_rank(launch)))?;
                thread::sleep(RETRY);
            }
            (Err(error), _) => return Err(explain(launch, &peer, error)),
        }
    }
}

/// Leaves out the key, which holds a ticket.
fn explain(launch: &Launch, peer: &Peer, error: Error) -> Error {
    let (first_rank, cause) =
        (first_rank(launch), peer.failure().map_or("it did not answer", |it| &it.message));
    error.code.because(match peer.transport() {
        _ if !error.details.is_empty() => String::from_utf8_lossy(&error.details).into_owned(),
        Some(_) => format!("lost {first_rank}: {cause}"),
        None if error.code == Code::ResourceExhausted => format!("cannot meet {first_rank}: {cause}"),
        None => format!("cannot meet {first_rank}: {cause}; {PORT_HINT}"),
    })
}

/// The members, a line each. Its receipt is dropped once every rank has them.
struct List {
    text: String,
    _receipt: mpsc::Sender<()>,
}

impl AsRef<[u8]> for List {
    fn as_ref(&self) -> &[u8] {
        self.text.as_bytes()
    }
}

type Seat = Option<(Member, Request)>;

fn host(launch: &Launch, own: &Member, runtime: &Runtime, deadline: &Deadline) -> Result<Vec<Member>> {
    let (host, (door, arrivals)) =
        (runtime.settings().address.as_ref().unwrap_or(&launch.meeting.0), mpsc::channel());
    let options = options(launch, host, launch.meeting.1).public();
    let endpoint =
        Endpoint::open(runtime, options, move |request| _ = door.send(request)).map_err(|cause| {
            if cause.code == Code::ResourceExhausted {
                return cause;
            }
            let hint = "set TFWIRE_COORDINATOR, on every rank, to rank 0's HOST:PORT with a free port";
            cause.code.because(format!("rank 0 cannot hold the meeting: {cause}; {hint}"))
        })?;
    let mut seats: Vec<Seat> = (1..launch.size).map(|_| None).collect();
    let outcome = seat_all(launch, &endpoint, &arrivals, &mut seats, deadline);
    let (others, requests): (Vec<_>, Vec<_>) = seats.into_iter().flatten().unzip();
    let (all, peers) = ([vec![own.clone()], others].concat(), requests.iter().map(|it| it.peer().clone()));
    let (peers, (receipt, released)): (Vec<_>, _) = (peers.collect(), mpsc::channel::<()>());
    let text = all.iter().map(|member| format!("{member}\n")).collect();
    let list = Bytes::from_owner(List { text, _receipt: receipt });
    for request in requests {
        match &outcome {
            Ok(()) => request.reply(Bytes::new(), list.clone()),
            Err(error) => refuse(request, error.clone()),
        }
    }
    drop(list);
    // A rank that has gone meanwhile is named by the first collective.
    let _ = released.recv_timeout(runtime.settings().connect_timeout);
    // A refusal gives no receipt, but a rank hangs up once it has one.
    let until = Instant::now() + Duration::from_secs(1);
    while outcome.is_err() && peers.iter().any(|peer| peer.failure().is_none()) && Instant::now() < until {
        thread::sleep(RETRY);
    }
    outcome.map(|()| all)
}

/// Waits until every other rank has a seat. One that hangs up frees its own.
fn seat_all(
    launch: &Launch,
    endpoint: &Endpoint,
    arrivals: &Receiver<Request>,
    seats: &mut [Seat],
    deadline: &Deadline,
) -> Result<()> {
    let is_free = |seat: &Seat| seat.as_ref().is_none_or(|(_, request)| request.peer().failure().is_some());
    while seats.iter().any(is_free) {
        endpoint.check_accepting()?;
        deadline.check(|| {
            enumerate(
                (1..).zip(&*seats).filter(|it| is_free(it.1)).map(|it| format!("rank {}", it.0)).collect(),
            )
        })?;
        let Ok(request) = arrivals.recv_timeout(RETRY) else { continue };
        match admit(launch, request.key(), |rank| seats.get(rank.wrapping_sub(1)).is_some_and(is_free)) {
            Ok((rank, member)) => seats[rank - 1] = Some((member, request)),
            Err(error) => {
                tracing::warn!("turned away {}: {error}", request.peer().name());
                refuse(request, error);
            }
        }
    }
    Ok(())
}

fn admit(launch: &Launch, key: &[u8], is_free: impl Fn(usize) -> bool) -> Result<(usize, Member)> {
    let why = match serde_json::from_slice(key) {
        Err(_) => "waits for ranks, and for nothing else".into(),
        Ok(Arrival { size, .. }) if size != launch.size => {
            format!("has a job of {} ranks, not {size}", launch.size)
        }
        Ok(Arrival { job, .. }) if job != launch.job => format!("belongs to another job; {PORT_HINT}"),
        Ok(Arrival { rank, member, .. }) if is_free(rank) => return Ok((rank, member.parse()?)),
        Ok(Arrival { rank, .. }) => format!("has a rank {rank} already"),
    };
    Err(Code::FailedPrecondition.because(format!("{} {why}", first_rank(launch))))
}

/// The details reach the rank as they are.
fn refuse(request: Request, error: Error) {
    request.fail(Error { details: error.message.clone().into(), ..error });
}
