//! How the ranks learn each other's tickets: each tells rank 0 its own in a line of JSON, and gets all
//! of them back. Rank 0's port is open only until then.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};
use tfwire::{Code, Result, Settings, address};

use super::launch::Launch;
use crate::Member;
use crate::member::enumerate;
use crate::message::Fault;

const LONGEST_ARRIVAL: usize = 8 << 10;
const RETRY: Duration = Duration::from_millis(50);
const REMINDERS: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
struct Arrival {
    job: u64,
    size: usize,
    rank: usize,
    member: String,
}

type Answer = std::result::Result<Vec<String>, Fault>;

/// A wait that says what it is for from time to time, and at last fails with that.
pub(super) struct Deadline {
    start: Instant,
    limit: Duration,
    reminders: std::cell::Cell<u32>,
}

impl Deadline {
    pub(super) fn new(limit: Duration) -> Self {
        Self { start: Instant::now(), limit, reminders: 1.into() }
    }

    fn check(&self, awaited: impl FnOnce() -> String) -> Result<()> {
        let waited = self.start.elapsed();
        if waited >= self.limit {
            let problem = format!("gave up after {:?} (TFWIRE_INIT_TIMEOUT) on {}", self.limit, awaited());
            return Err(Code::DeadlineExceeded.because(problem));
        }
        if waited >= REMINDERS * self.reminders.get() {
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
            let first = meeting.to_socket_addrs()?.next().ok_or(io::ErrorKind::NotFound)?;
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
pub(super) fn attend(
    launch: &Launch,
    own: &Member,
    settings: &Settings,
    deadline: &Deadline,
) -> Result<Vec<Member>> {
    match launch.rank {
        _ if launch.size == 1 => Ok(vec![own.clone()]),
        0 => host(launch, own, settings, deadline),
        _ => visit(launch, own, settings, deadline),
    }
}

fn first_rank(launch: &Launch) -> String {
    format!("rank 0 at {}", address::join(&launch.meeting.0, launch.meeting.1))
}

fn visit(launch: &Launch, own: &Member, settings: &Settings, deadline: &Deadline) -> Result<Vec<Member>> {
    let arrival = Arrival { job: launch.job, size: launch.size, rank: launch.rank, member: own.to_string() };
    let socket = deadline.retry(launch, |meeting| {
        let socket = address::dial(meeting, settings.connect_timeout.min(deadline.limit))?;
        socket.set_read_timeout(Some(RETRY))?;
        send(&socket, &arrival).map(|()| socket)
    })?;
    // Rank 0 knows who is missing, so it gets time to say so.
    let deadline =
        Deadline { limit: deadline.limit + Duration::from_secs(2), reminders: 1.into(), ..*deadline };
    let (mut reader, mut line) =
        (BufReader::new(&socket).take((launch.size * LONGEST_ARRIVAL) as u64), Vec::new());
    while reader.read_until(b'\n', &mut line).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
        deadline.check(|| format!("the other ranks to come to {}", first_rank(launch)))?;
    }
    match serde_json::from_slice::<Answer>(&line) {
        Ok(answer) => answer?.iter().map(|member| member.parse()).collect(),
        Err(_) => Err(Code::Unavailable.because(format!(
            "{} has gone, or another program has its port; TFWIRE_COORDINATOR sets the port",
            first_rank(launch)
        ))),
    }
}

/// A connection to rank 0's port.
struct Guest {
    socket: TcpStream,
    unfinished: Vec<u8>,
    seat: Option<(usize, Member)>,
}

fn host(launch: &Launch, own: &Member, settings: &Settings, deadline: &Deadline) -> Result<Vec<Member>> {
    let (host, port) = (settings.address.as_ref().unwrap_or(&launch.meeting.0), launch.meeting.1);
    let door = address::listen(host, port..=port).map_err(|cause| {
        let at = address::join(host, port);
        let hint = "set TFWIRE_COORDINATOR, on every rank, to rank 0's HOST:PORT with a free port";
        Code::FailedPrecondition.because(format!("rank 0 cannot listen on {at}: {cause}; {hint}"))
    })?;
    let mut guests = Vec::new();
    let outcome = receive(launch, door, &mut guests, deadline).map(|()| {
        let mut seats: Vec<_> = guests.iter().filter_map(|guest| guest.seat.clone()).collect();
        seats.sort_by_key(|seat| seat.0);
        [own.clone()].into_iter().chain(seats.into_iter().map(|seat| seat.1)).collect::<Vec<_>>()
    });
    let answer: Answer =
        outcome.clone().map(|all| all.iter().map(Member::to_string).collect()).map_err(Into::into);
    for Guest { socket, .. } in guests.iter().filter(|guest| guest.seat.is_some()) {
        // A rank that has gone meanwhile is named by the first collective.
        let patient =
            socket.set_nonblocking(false).and(socket.set_write_timeout(Some(settings.connect_timeout)));
        let _ = patient.and_then(|()| send(socket, &answer));
    }
    outcome
}

/// Waits until every rank has a seat, and closes the door.
fn receive(launch: &Launch, door: TcpListener, guests: &mut Vec<Guest>, deadline: &Deadline) -> Result<()> {
    let mut is_seated = vec![false; launch.size];
    is_seated[0] = true;
    while is_seated.contains(&false) {
        let missing = (0..launch.size).filter(|&rank| !is_seated[rank]);
        deadline.check(|| enumerate(missing.map(|rank| format!("rank {rank}")).collect()))?;
        let sockets = guests.iter().map(|guest| PollFd::new(&guest.socket, PollFlags::IN));
        let mut sockets: Vec<_> = sockets.chain([PollFd::new(&door, PollFlags::IN)]).collect();
        let _ = poll(&mut sockets, Timespec::try_from(RETRY).ok().as_ref());

        let new =
            door.incoming().map_while(io::Result::ok).filter(|socket| socket.set_nonblocking(true).is_ok());
        guests.extend(new.map(|socket| Guest { socket, unfinished: Vec::new(), seat: None }));
        guests.retain_mut(|guest| {
            let stays = guest.listen(launch, &is_seated);
            guest.seat.as_ref().inspect(|seat| is_seated[seat.0] = stays);
            stays
        });
    }
    Ok(())
}

impl Guest {
    /// Reads what has come, and says whether it stays. A rank that hangs up frees its seat.
    fn listen(&mut self, launch: &Launch, is_seated: &[bool]) -> bool {
        let room = (LONGEST_ARRIVAL - self.unfinished.len()) as u64;
        let read = (&self.socket).take(room).read_to_end(&mut self.unfinished);
        if !read.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            return false;
        }
        if self.seat.is_some() || !self.unfinished.ends_with(b"\n") {
            return true;
        }
        let Ok(Arrival { job, size, rank, member }) = serde_json::from_slice(&self.unfinished) else {
            return false;
        };
        let refuse =
            |why: String| Err(Code::FailedPrecondition.because(format!("{} {why}", first_rank(launch))));
        let member = match is_seated.get(rank) {
            _ if size != launch.size => refuse(format!("has a job of {} ranks, not {size}", launch.size)),
            _ if job != launch.job => {
                refuse("belongs to another job; TFWIRE_COORDINATOR sets the port".into())
            }
            Some(false) => member.parse(),
            _ => refuse(format!("has a rank {rank} already")),
        };
        match member {
            Ok(member) => self.seat = Some((rank, member)),
            Err(error) => {
                tracing::warn!("turned away a rank {rank}: {error}");
                let _ = send(&self.socket, &Answer::Err(error.into()));
            }
        }
        self.seat.is_some()
    }
}

fn send(mut socket: &TcpStream, message: &impl Serialize) -> io::Result<()> {
    socket.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}
