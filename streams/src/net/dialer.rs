//! One thread that keeps trying to connect to all the URLs of a stream. A URL gets a thread of its own only
//! while it is connected.

use std::io::{self, ErrorKind};
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use socket2::{SockAddr, Socket, Type};
use tfwire::api::sync::{Condvar, Mutex};
use tfwire::{Result, address, descriptors};

use crate::net::connections::{Connections, spawn};
use crate::net::url::{Address, Url};

const FIRST_RETRY: Duration = Duration::from_millis(5);
/// ZeroMQ's own interval.
const SLOWEST_RETRY: Duration = Duration::from_millis(100);
/// Each attempt holds a descriptor.
const MAX_ATTEMPTS: usize = 128;
/// The timeout of an attempt while others wait for their turn, so that hosts that are down do not starve
/// them.
const CROWDED_TIMEOUT: Duration = Duration::from_secs(1);

type Serve = Box<dyn FnMut(Socket) -> io::Result<()> + Send>;

pub(crate) struct Dialer {
    connections: Arc<Connections>,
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
    /// Runs a connection, and returns when it has ended.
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

impl Dialer {
    pub(crate) fn new(connections: &Arc<Connections>) -> Arc<Self> {
        let (state, changed) = Default::default();
        let dialer = Arc::new(Self { connections: connections.clone(), state, changed });
        let weak = Arc::downgrade(&dialer);
        connections.on_stop(move || {
            if let Some(dialer) = weak.upgrade() {
                dialer.stop();
            }
        });
        dialer
    }

    pub(crate) fn connections(&self) -> &Arc<Connections> {
        &self.connections
    }

    /// Calls `serve` with each connection to `url`, and reconnects when it returns, until the stream stops.
    pub(crate) fn keep_dialing(
        self: &Arc<Self>,
        url: &Url,
        receive_buffer: Option<usize>,
        serve: impl FnMut(Socket) -> io::Result<()> + Send + 'static,
    ) -> Result<()> {
        let (url, serve, due) = (url.clone(), Box::new(serve), Instant::now());
        let mut state = self.state.lock();
        if !state.has_thread {
            let dialer = self.clone();
            spawn(move || run(&dialer))?;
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
        self.changed.notify_one();
        Ok(())
    }

    /// Drops the waiting targets and wakes the thread, which then exits.
    fn stop(&self) {
        // Dropped outside the lock, since what they have captured may take other locks.
        let targets = mem::take(&mut self.state.lock().waiting);
        self.changed.notify_one();
        drop(targets);
    }
}

fn run(dialer: &Arc<Dialer>) {
    let mut attempts = Vec::new();
    loop {
        let mut state = dialer.state.lock();
        if dialer.connections.is_stopped() {
            return;
        }
        let now = Instant::now();
        state.waiting.sort_by_key(|target| target.due);
        let due = state.waiting.partition_point(|target| target.due <= now);
        let room = MAX_ATTEMPTS - attempts.len();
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
                Err(cause) => retry(dialer, target, Err(cause)),
            }
        }
        let timeout = dialer.connections.runtime.settings().connect_timeout;
        attempts = finish_attempts(
            dialer,
            attempts,
            if due > room { timeout.min(CROWDED_TIMEOUT) } else { timeout },
        );
    }
}

/// Polls briefly, and returns the attempts that are still in progress.
fn finish_attempts(dialer: &Arc<Dialer>, attempts: Vec<Attempt>, timeout: Duration) -> Vec<Attempt> {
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
            Some(Ok(())) => serve(dialer, attempt),
            Some(Err(cause)) => retry(dialer, attempt.target, Err(cause)),
            None if attempt.since.elapsed() >= timeout => {
                retry(dialer, attempt.target, Err(ErrorKind::TimedOut.into()));
            }
            None => unfinished.push(attempt),
        }
    }
    unfinished
}

fn check_connected(socket: &Socket) -> io::Result<()> {
    socket.take_error()?.map_or(Ok(()), Err)?;
    // TCP connects a socket to itself if the kernel picks the destination port, which is free, as the source.
    let peer = socket.peer_addr()?;
    if !peer.is_unix() && socket.local_addr()? == peer {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    socket.set_nonblocking(false)
}

fn serve(dialer: &Arc<Dialer>, Attempt { mut target, socket, .. }: Attempt) {
    target.untried.clear();
    // Passed through a cell, so that the target can be retried if no thread can be started.
    let cell = Arc::new(Mutex::new(Some(target)));
    let (thread_dialer, thread_cell) = (dialer.clone(), cell.clone());
    let spawned = spawn(move || {
        let mut target = thread_cell.lock().take().expect("only one side takes it");
        let outcome = (target.serve)(socket);
        retry(&thread_dialer, target, outcome);
    });
    if let Err(cause) = spawned {
        let target = cell.lock().take().expect("only one side takes it");
        retry(dialer, target, Err(io::Error::other(cause)));
    }
}

fn retry(dialer: &Dialer, mut target: Target, outcome: io::Result<()>) {
    if let Err(cause) = outcome {
        dialer.connections.record_problem(&target.url, cause);
    }
    if target.untried.is_empty() {
        target.pause = (2 * target.pause).clamp(FIRST_RETRY, SLOWEST_RETRY);
        target.due = target.due.max(Instant::now() + target.pause);
    }
    let mut state = dialer.state.lock();
    if !dialer.connections.is_stopped() {
        state.waiting.push(target);
        dialer.changed.notify_one();
    }
}

impl Target {
    /// Starts to connect to its next address.
    fn connect(&mut self) -> io::Result<Socket> {
        if self.untried.is_empty() {
            let start = Instant::now();
            let found = addresses(&self.url);
            // A slow name server blocks the other URLs, so lookups get at most a tenth of the time.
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
            // libzmq uses IPv6 only on request, so a peer's `localhost` means 127.0.0.1.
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
