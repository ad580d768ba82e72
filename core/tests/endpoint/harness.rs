use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::Once;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{env, thread};

use tfwire::api::sync::Mutex;
use tfwire::{Endpoint, Fetch, FetchId, Fetched, Options, Peer, Request, Result, Runtime, Settings, Ticket};
use tfwire_conformance::{Census, pattern};

/// How long anything may take before it counts as a hang.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) type Variables<'a> = &'a [(&'a str, &'a str)];

pub(crate) fn runtime(variables: Variables<'_>) -> Runtime {
    Runtime::new(Settings::from_variables(variables.iter().copied()).unwrap())
}

/// An endpoint with a runtime of its own. It answers a key that is a number with that many bytes of
/// the pattern, and parks any other request.
pub(crate) struct Node {
    pub(crate) runtime: Runtime,
    pub(crate) endpoint: Endpoint,
    parked: Receiver<Request>,
}

impl Node {
    pub(crate) fn new(variables: Variables<'_>) -> Self {
        Self::open(runtime(variables), Options::new("node", "127.0.0.1")).unwrap()
    }

    pub(crate) fn open(runtime: Runtime, options: Options) -> Result<Self> {
        let (park, parked) = mpsc::channel();
        let endpoint = Endpoint::open(&runtime, options, move |request| {
            match String::from_utf8_lossy(request.key()).parse() {
                Ok(len) => request.reply("pattern", pattern(len as u64, len)),
                Err(_) => _ = park.send(request),
            }
        })?;
        Ok(Self { runtime, endpoint, parked })
    }

    pub(crate) fn connect(&self, other: &Self) -> Peer {
        self.endpoint.connect(other.endpoint.ticket())
    }

    pub(crate) fn next_parked(&self) -> Request {
        self.parked.recv_timeout(TIMEOUT).expect("a request arrives")
    }

    /// Drops the requests that are parked, and says how many there were.
    pub(crate) fn drop_parked(&self) -> usize {
        self.parked.try_iter().count()
    }

    /// The transports that have delivered bytes to this node.
    pub(crate) fn carriers(&self) -> Vec<String> {
        self.runtime
            .stats()
            .into_iter()
            .filter(|(_, it)| it.bytes_received > 0)
            .map(|(name, _)| name)
            .collect()
    }
}

pub(crate) struct Started(pub(crate) FetchId, Receiver<Result<Fetched>>);

impl Started {
    pub(crate) fn wait(self) -> Result<Fetched> {
        self.1.recv_timeout(TIMEOUT).expect("the fetch completes")
    }
}

pub(crate) fn start(peer: &Peer, fetch: Fetch) -> Started {
    let (sender, receiver) = mpsc::channel();
    Started(peer.fetch(fetch, move |result| _ = sender.send(result)).unwrap(), receiver)
}

/// Fetches `len` bytes of the pattern, and checks them.
pub(crate) fn check(peer: &Peer, len: usize) -> Result<()> {
    let Fetched { meta, data } = start(peer, Fetch::new(len.to_string())).wait()?;
    assert_eq!((&meta[..], data.as_ptr().addr() % 64), (&b"pattern"[..], 0));
    assert!(*data == pattern(len as u64, len), "{len} bytes differ");
    Ok(())
}

pub(crate) fn eventually(what: &str, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !holds() {
        assert!(Instant::now() < deadline, "it never happens that {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// The command that runs the current test again, with `mark` set.
fn rerun(mark: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--include-ignored", "--nocapture"]);
    command.env(mark, "1").stdout(Stdio::null());
    command
}

/// Runs `test` in a process of its own, where a [`Census`] counts nothing of other tests.
pub(crate) fn alone(test: impl FnOnce()) {
    const MARK: &str = "TFWIRE_TEST_ALONE";
    match env::var_os(MARK) {
        Some(_) => test(),
        None => assert!(rerun(MARK).envs([Census::VARIABLE]).status().unwrap().success(), "it failed alone"),
    }
}

/// A node in another process: the test binary, run again for the same test.
pub(crate) struct Remote {
    child: Child,
    pub(crate) ticket: Ticket,
}

impl Remote {
    /// Call it first in a test: in the other process it does not return.
    pub(crate) fn new(variables: Variables<'_>) -> Self {
        Self::obeying(variables, |_, _| {})
    }

    /// As `new`, for one that calls `obey` with each line that it is [told](Self::tell).
    pub(crate) fn obeying(variables: Variables<'_>, obey: impl Fn(&Node, &str)) -> Self {
        const MARK: &str = "TFWIRE_TEST_REMOTE";
        if env::var_os(MARK).is_some() {
            let node = Node::open(runtime(variables), Options::new("/job:far", "127.0.0.1")).unwrap();
            eprintln!("{}", node.endpoint.ticket());
            // Until the test drops the pipe.
            io::stdin().lines().map_while(io::Result::ok).for_each(|line| obey(&node, &line));
            std::process::exit(0);
        }
        let mut child = rerun(MARK).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let ticket = BufReader::new(child.stderr.take().unwrap()).lines().next().unwrap().unwrap();
        Self { child, ticket: ticket.parse().unwrap() }
    }

    pub(crate) fn tell(&self, line: impl std::fmt::Display) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub(crate) fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.child.id())).unwrap().count()
    }

    /// Returns once all its threads have stopped, since they run on until one has taken the signal.
    pub(crate) fn freeze(&self) {
        self.signal(libc::SIGSTOP);
        eventually("it has stopped", || self.is_stopped());
    }

    fn is_stopped(&self) -> bool {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap().flatten();
        threads.flat_map(|it| std::fs::read_to_string(it.path().join("stat"))).all(|it| it.contains(") T "))
    }

    pub(crate) fn signal(&self, signal: i32) {
        // SAFETY: the child is ours and has not been waited for.
        assert_eq!(unsafe { libc::kill(self.child.id() as i32, signal) }, 0);
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The same ticket, with another port of the loopback address.
pub(crate) fn with_port(ticket: &Ticket, port: u16) -> Ticket {
    ticket.to_string().replace(&ticket.address(), &format!("127.0.0.1:{port}")).parse().unwrap()
}

/// The log of the whole process, since the lines come from the endpoints' own threads.
static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct ToLog;

impl Write for ToLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().write(bytes)
    }
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A node with a name to look for in the log.
pub(crate) fn logged(name: &str, variables: Variables<'_>) -> Node {
    static LOGGING: Once = Once::new();
    let bare = tracing_subscriber::fmt().without_time().with_level(false).with_target(false);
    LOGGING.call_once(|| bare.with_writer(|| ToLog).init());
    Node::open(runtime(variables), Options::new(name, "127.0.0.1")).unwrap()
}

pub(crate) fn lines_about(name: &str) -> Vec<String> {
    String::from_utf8_lossy(&LOG.lock()).lines().filter(|it| it.contains(name)).map(str::to_owned).collect()
}
