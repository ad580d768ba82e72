//! One thread that keeps connecting to all the URLs of a stream. A URL gets a thread only once it answers.

use std::io::{self, ErrorKind};
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use socket2::{SockAddr, Socket, Type};
use tfwire::api::sync::{Condvar, Mutex};
use tfwire::{Result, address, descriptors};

use crate::connections::{Connections, spawn};
use crate::url::{Address, Url};

const FIRST_RETRY: Duration = Duration::from_millis(5);
/// ZeroMQ's own interval.
const SLOWEST_RETRY: Duration = Duration::from_millis(100);
/// Each attempt holds a descriptor.
const MOST_ATTEMPTS: usize = 128;
/// An attempt on a host that is down gives way after this long, if others are waiting for a descriptor.
const CROWDED_TIMEOUT: Duration = Duration::from_secs(1);

type Serve = Box<dyn FnMut(Socket) -> io::Result<()> + Send>;

#[derive(Default)]
pub(crate) struct Dialer {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    waiting: Vec<Target>,
    has_thread: bool,
}

struct Target {
    url: Url,
    receive_buffer: Option<usize>,
    /// Has the socket for as long as the connection lasts.
    serve: Serve,
    due: Instant,
    pause: Duration,
    /// The addresses that are left to try before the next pause, the last one first.
    untried: Vec<SockAddr>,
}

struct Attempt {
    target: Target,
    socket: Socket,
    since: Instant,
}

/// Has `serve` called with each connection to `url`, one after the other, until the stop.
pub(crate) fn keep_dialing(
    connections: &Arc<Connections>,
    url: &Url,
    receive_buffer: Option<usize>,
    serve: impl FnMut(Socket) -> io::Result<()> + Send + 'static,
) -> Result<()> {
    let (url, serve, due) = (url.clone(), Box::new(serve), Instant::now());
    let mut state = connections.dialer.state.lock();
    if !state.has_thread {
        let connections = connections.clone();
        spawn(move || run(&connections))?;
        state.has_thread = true;
    }
    state.waiting.push(Target {
        url,
        receive_buffer,
        serve,
        due,
        pause: Duration::ZERO,
        untried: Vec::new(),
    });
    connections.dialer.changed.notify_one();
    Ok(())
}

impl Dialer {
    /// After the stop.
    pub(crate) fn wake(&self) {
        // What they hold may take other locks.
        let targets = mem::take(&mut self.state.lock().waiting);
        self.changed.notify_one();
        drop(targets);
    }
}

fn run(connections: &Arc<Connections>) {
    let (dialer, mut attempts) = (&connections.dialer, Vec::new());
    loop {
        let mut state = dialer.state.lock();
        if connections.is_stopped() {
            return;
        }
        let now = Instant::now();
        state.waiting.sort_by_key(|target| target.due);
        let due = state.waiting.partition_point(|target| target.due <= now);
        let room = MOST_ATTEMPTS - attempts.len();
        if due == 0 && attempts.is_empty() {
            match state.waiting.first().map(|target| target.due) {
                Some(due) => dialer.changed.wait_until(&mut state, due),
                None => dialer.changed.wait(&mut state),
            }
            continue;
        }
        let targets: Vec<_> = state.waiting.drain(..due.min(room)).collect();
        drop(state);

        for mut target in targets {
            match target.connect() {
                Ok(socket) => attempts.push(Attempt { target, socket, since: now }),
                Err(cause) => retry(connections, target, Err(cause)),
            }
        }
        let timeout = connections.runtime.settings().connect_timeout;
        attempts = finish_attempts(
            connections,
            attempts,
            if due > room { timeout.min(CROWDED_TIMEOUT) } else { timeout },
        );
    }
}

/// Waits briefly, and returns those that are still under way.
fn finish_attempts(
    connections: &Arc<Connections>,
    attempts: Vec<Attempt>,
    timeout: Duration,
) -> Vec<Attempt> {
    if attempts.is_empty() {
        return attempts;
    }
    let mut polled: Vec<_> = attempts.iter().map(|it| PollFd::new(&it.socket, PollFlags::OUT)).collect();
    // Only a signal makes this fail, and the loop comes round again.
    let _ = poll(&mut polled, (4 * FIRST_RETRY).try_into().ok().as_ref());
    let have_ended: Vec<_> = polled.iter().map(|it| !it.revents().is_empty()).collect();

    let mut unfinished = Vec::new();
    for (attempt, has_ended) in attempts.into_iter().zip(have_ended) {
        match has_ended.then(|| check_connected(&attempt.socket)) {
            Some(Ok(())) => serve(connections, attempt),
            Some(Err(cause)) => retry(connections, attempt.target, Err(cause)),
            None if attempt.since.elapsed() >= timeout => {
                retry(connections, attempt.target, Err(ErrorKind::TimedOut.into()));
            }
            None => unfinished.push(attempt),
        }
    }
    unfinished
}

fn check_connected(socket: &Socket) -> io::Result<()> {
    socket.take_error()?.map_or(Ok(()), Err)?;
    // TCP connects to itself if it happens to pick the very port that nobody listens on.
    let peer = socket.peer_addr()?;
    if !peer.is_unix() && socket.local_addr()? == peer {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    socket.set_nonblocking(false)
}

fn serve(connections: &Arc<Connections>, Attempt { mut target, socket, .. }: Attempt) {
    target.untried.clear();
    // Passed through a cell, so that it is not lost if there is no thread to be had.
    let cell = Arc::new(Mutex::new(Some(target)));
    let (connections_there, cell_there) = (connections.clone(), cell.clone());
    let spawned = spawn(move || {
        let mut target = cell_there.lock().take().expect("only one side takes it");
        let outcome = (target.serve)(socket);
        retry(&connections_there, target, outcome);
    });
    if let Err(cause) = spawned {
        let target = cell.lock().take().expect("only one side takes it");
        retry(connections, target, Err(io::Error::other(cause)));
    }
}

fn retry(connections: &Connections, mut target: Target, outcome: io::Result<()>) {
    if let Err(cause) = outcome {
        connections.note(&target.url, cause);
    }
    if target.untried.is_empty() {
        target.pause = (2 * target.pause).clamp(FIRST_RETRY, SLOWEST_RETRY);
        target.due = target.due.max(Instant::now() + target.pause);
    }
    let mut state = connections.dialer.state.lock();
    if !connections.is_stopped() {
        state.waiting.push(target);
        connections.dialer.changed.notify_one();
    }
}

impl Target {
    /// Starts to connect to its next address.
    fn connect(&mut self) -> io::Result<Socket> {
        if self.untried.is_empty() {
            let start = Instant::now();
            let found = addresses(&self.url);
            // A name server that is slow holds up the other URLs, so it is asked seldom.
            self.due = start + 10 * start.elapsed();
            self.untried = found?.into_iter().rev().collect();
        }
        let address = self.untried.pop().ok_or_else(|| io::Error::other("the name has no address"))?;
        if !self.untried.is_empty() {
            self.due = Instant::now();
        }
        let socket = open_socket(&address, self.receive_buffer)?;
        socket.set_nonblocking(true)?;
        match socket.connect(&address) {
            Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => Err(cause),
            _ => Ok(socket),
        }
    }
}

pub(crate) fn addresses(url: &Url) -> io::Result<Vec<SockAddr>> {
    match &url.address {
        Address::Ipc(name) => {
            Ok(vec![SockAddr::unix(name.strip_prefix('@').map_or(name.clone(), |it| format!("\0{it}")))?])
        }
        Address::Tcp(host, port) => {
            // libzmq leaves IPv6 off unless it is told, so a peer's `localhost` is 127.0.0.1.
            let mut addresses = address::resolve((host.as_str(), *port))?;
            addresses.sort_by_key(SocketAddr::is_ipv6);
            Ok(addresses.into_iter().map(SockAddr::from).collect())
        }
    }
}

pub(crate) fn open_socket(address: &SockAddr, receive_buffer: Option<usize>) -> io::Result<Socket> {
    descriptors::make_room().map_err(io::Error::other)?;
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    if let Some(len) = receive_buffer {
        socket.set_recv_buffer_size(len.min(i32::MAX as usize))?;
    }
    Ok(socket)
}
