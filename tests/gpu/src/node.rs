//! Endpoints that serve and fetch GPU memory, in this process and in another.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{env, thread};

use tfwire::{
    Counts, Endpoint, Fetch, FetchId, Fetched, Options, Peer, Request, Result, Runtime, Settings, Ticket,
};
use tfwire_conformance::{Memory, pattern};

use crate::{first_gpu, last_gpu};

/// How long anything may take before it counts as a hang. Emulated guests are slow.
pub const TIMEOUT: Duration = Duration::from_secs(120);
/// Sizes on both sides of `TFWIRE_INLINE`, and one of several chunks with an odd remainder.
pub const SIZES: [usize; 5] = [1, 4099, 96 << 10, (96 << 10) + 1, (5 << 20) + 3];

/// Settings, by name.
pub type Variables<'a> = &'a [(&'a str, &'a str)];

/// Where a tensor is.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "the names say it")]
pub enum At {
    Host,
    Gpu,
}

/// An endpoint with a runtime of its own. It answers "Host 5" or "Gpu 5" with five bytes of the pattern
/// from there, and keeps them for the next time.
pub struct Node {
    /// Its runtime.
    pub runtime: Runtime,
    /// Its endpoint.
    pub endpoint: Endpoint,
    transport: String,
}

impl Node {
    /// One that uses only `transport`.
    pub fn new(transport: &str, variables: Variables<'_>) -> Self {
        let (gpu, mut tensors) = (first_gpu(), HashMap::new());
        let serve = move |request: Request| {
            let key = String::from_utf8_lossy(request.key()).into_owned();
            let (at, len) = key.split_once(' ').map(|(at, len)| (at == "Gpu", len.parse().unwrap())).unwrap();
            let make = || if at { Memory::on(gpu, &pattern(1, len)) } else { Memory::new(pattern(1, len)) };
            let memory = tensors.entry(key).or_insert_with(make).clone();
            // SAFETY: the memory is its own owner, and never changes.
            unsafe { request.reply_from("pattern", memory.segment(), memory) }
        };
        let runtime = Runtime::new(Settings::from_variables(variables.iter().copied()).unwrap());
        let endpoint =
            Endpoint::open(&runtime, Options::new("node", "127.0.0.1").transport(transport), serve);
        Self { endpoint: endpoint.unwrap(), runtime, transport: transport.into() }
    }

    /// What its transport has carried.
    pub fn counts(&self) -> Counts {
        self.runtime.stats()[&self.transport].total
    }

    /// Starts to fetch as many bytes as `target` has, into it.
    pub fn start(peer: &Peer, from: At, target: &Memory) -> (FetchId, Receiver<Result<Fetched>>) {
        let (key, (sender, receiver), held) =
            (format!("{from:?} {}", target.segment().len), mpsc::channel(), target.clone());
        // SAFETY: the callback holds the memory.
        let fetch = unsafe { Fetch::new(key).into_memory(target.segment()) };
        let done = move |result| {
            drop(held);
            _ = sender.send(result);
        };
        (peer.fetch(fetch, done).unwrap(), receiver)
    }

    /// Fetches into `target` and checks it. It returns this side's direct and staged bytes.
    #[track_caller]
    pub fn pull_into(&self, peer: &Peer, from: At, target: &Memory) -> (usize, usize) {
        let (before, len) = (self.counts(), target.segment().len);
        Self::start(peer, from, target).1.recv_timeout(TIMEOUT).expect("the fetch completes").unwrap();
        assert!(target.bytes() == pattern(1, len), "{len} bytes from {from:?} differ");
        let after = self.counts();
        assert_eq!(after.bytes_received - before.bytes_received, len as u64);
        let (direct, staged) = (after.device_bytes_direct, after.device_bytes_staged);
        ((direct - before.device_bytes_direct) as usize, (staged - before.device_bytes_staged) as usize)
    }

    /// As [`pull_into`](Self::pull_into), into new memory.
    #[track_caller]
    pub fn pull(&self, peer: &Peer, from: At, to: At, len: usize) -> (usize, usize) {
        let zeros = vec![0; len];
        self.pull_into(
            peer,
            from,
            &if to == At::Gpu { Memory::on(last_gpu(), &zeros) } else { Memory::new(zeros) },
        )
    }
}

/// Waits until something holds.
#[track_caller]
pub fn eventually(holds: impl Fn() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !holds() {
        assert!(Instant::now() < deadline, "it never holds");
        thread::sleep(Duration::from_millis(2));
    }
}

/// The command that runs the current test again, with `mark` set.
fn rerun(launcher: &[&str], mark: &str) -> Command {
    let mut command = Command::new("env");
    command.args(launcher).arg(env::current_exe().unwrap()).env(mark, "1").stdout(Stdio::null());
    command.args(["--exact", thread::current().name().unwrap(), "--include-ignored", "--nocapture"]);
    command
}

/// Runs `test` in a process of its own, which has the stand-in's switches and counts to itself.
pub fn alone(test: impl FnOnce()) {
    alone_under(&[], test);
}

/// As [`alone`], with these arguments of `env` in front of the program.
pub fn alone_under(launcher: &[&str], test: impl FnOnce()) {
    const MARK: &str = "TFWIRE_TEST_ALONE";
    if env::var_os(MARK).is_none() {
        return assert!(rerun(launcher, MARK).status().unwrap().success(), "it failed alone");
    }
    crate::use_stand_in();
    test();
}

/// A [`Node`] in another process: the test program, run again for the same test.
pub struct Remote {
    child: Child,
    /// The connection to it.
    pub ticket: Ticket,
}

impl Remote {
    /// Call it first in a test: in the other process it does not return.
    pub fn new(transport: &str, variables: Variables<'_>) -> Self {
        const MARK: &str = "TFWIRE_TEST_REMOTE";
        if env::var_os(MARK).is_some() {
            let node = Node::new(transport, variables);
            println!("\nticket {}", node.endpoint.ticket());
            // Until the test drops the pipe.
            io::stdin().lines().for_each(drop);
            std::process::exit(0);
        }
        let mut child = rerun(&[], MARK).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
        let ticket = lines.find_map(|line| line.ok()?.strip_prefix("ticket ")?.parse().ok());
        Self { ticket: ticket.expect("the other process starts"), child }
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
