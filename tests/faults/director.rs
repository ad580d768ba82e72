//! One cluster, round after round: start the traffic, do harm, hear the reports, and make good.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use tfwire_conformance::Census;

use crate::fault::{Account, Fault};
use crate::network::Host;
use crate::paths::{Network, Path};
use crate::process::{News, Process};
use crate::script::{Flow, NODES, Order, Report, Role};

/// How long anything may take before it counts as a hang.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long after a peer's end, or after its timeout, the others must have reported it.
const PROMISE: Duration = Duration::from_secs(5);
/// This node is never killed, so that its leaks add up.
const ELDER: usize = 0;

pub(crate) struct Director {
    path: &'static Path,
    timeout: Duration,
    random: fastrand::Rng,
    hosts: Vec<Host>,
    nodes: Vec<Process>,
    lives: u64,
    rounds: u64,
    news: (Sender<News>, Receiver<News>),
    /// For a failure's message.
    scene: String,
    account: Account,
}

impl Director {
    pub(crate) fn new(path: &'static Path, cluster: u64, seed: u64, timeout: Duration) -> Self {
        let (nodes, lives, rounds, scene, account) = Default::default();
        let (random, news) = (fastrand::Rng::with_seed(seed << 8 | cluster), mpsc::channel());
        let hosts = (0..NODES).map(|index| Host::new(path.network, cluster, index)).collect();
        Self { path, timeout, random, hosts, nodes, lives, rounds, news, scene, account }
    }

    pub(crate) fn run(mut self, faults: u64) -> Account {
        self.nodes = (0..NODES).map(|index| self.give_birth(index)).collect();
        // Each coordinates once, which sets up all that a process sets up on first use.
        for first in 0..NODES as u64 {
            self.start(first);
            self.rest(None);
        }
        let before = self.count();
        for number in 0..faults {
            let fault = Fault::draw(number, self.path.network.cables(), &mut self.random);
            let victim = self.random.usize(usize::from(fault == Fault::Kill)..NODES);
            self.scene = format!("fault {number}, {fault:?} of node {victim}");
            let seed = self.random.u64(..1 << 20);
            self.start(seed);
            self.tell_all(&Order::Hurry);
            thread::sleep(Duration::from_micros(self.random.u64(..30_000)));
            let reported_after = self.inflict(fault, victim);
            self.account.note(fault, reported_after);
        }
        self.scene = "after the last fault".into();
        self.start(0);
        self.rest(None);
        self.account.census = format!("{before}\n    {}", self.count());
        // Each node checks that no other transport has delivered any.
        assert!(self.account.bytes > 0, "{} has carried nothing", self.path.transport);
        self.account
    }

    fn inflict(&mut self, fault: Fault, victim: usize) -> Option<Duration> {
        match fault {
            Fault::Kill => self.nodes[victim].kill(),
            Fault::Freeze => self.nodes[victim].signal(Signal::STOP),
            Fault::Cut => self.hosts[victim].plug(false),
            Fault::CutStreams => return self.cut_streams(victim),
            Fault::Pause => return self.hold(victim..victim + 1, self.timeout / 4),
            Fault::Suspend => return self.hold(0..NODES, self.timeout * 5 / 4),
        }
        let took = self.await_loss(victim);
        let allowed = PROMISE + if fault == Fault::Kill { Duration::ZERO } else { self.timeout };
        assert!(took < allowed, "{}: it was reported after {took:?}", self.scene);
        match fault {
            Fault::Freeze => self.nodes[victim].signal(Signal::CONT),
            Fault::Cut => self.hosts[victim].plug(true),
            _ => {
                self.nodes[victim].bury();
                self.nodes[victim] = self.give_birth(victim);
            }
        }
        self.rest(Some(victim));
        Some(took)
    }

    /// Stops some nodes for a while, after which all must go on as before.
    fn hold(&mut self, held: std::ops::Range<usize>, time: Duration) -> Option<Duration> {
        self.nodes[held.clone()].iter().for_each(|node| node.signal(Signal::STOP));
        thread::sleep(time);
        self.nodes[held].iter().for_each(|node| node.signal(Signal::CONT));
        self.tell_all(&Order::Prove);
        self.await_traffic();
        self.rest(None);
        None
    }

    fn cut_streams(&mut self, victim: usize) -> Option<Duration> {
        let cable = &self.hosts[victim].cables[1];
        let (before, start) = (cable.bytes_delivered(), Instant::now());
        while cable.bytes_delivered() < before + (1 << 20) {
            assert!(start.elapsed() < PATIENCE, "{}: no stream takes the second cable", self.scene);
            self.tell_all(&Order::Hurry);
            thread::sleep(Duration::from_millis(5));
        }
        cable.plug(false);
        self.tell_all(&Order::Hurry);
        self.tell_all(&Order::Prove);
        self.await_traffic();
        // Their streams have moved to the first cable for good, so its connections are made anew.
        self.rest(Some(victim));
        self.hosts[victim].plug(true);
        None
    }

    fn give_birth(&mut self, index: usize) -> Process {
        self.lives += 1;
        let (host, transport) = (&self.hosts[index], self.path.transport);
        let role = Role {
            index,
            life: self.lives,
            address: host.address.clone(),
            transport: transport.into(),
            fetches_bulk: self.path.network == Network::TwoCables,
        };
        let mut command = host.command();
        command.envs(self.path.variables.iter().copied()).envs([
            ("TFWIRE_TRANSPORTS", transport),
            ("TFWIRE_PORT", &host.port.to_string()),
            ("TFWIRE_PEER_TIMEOUT", &self.timeout.as_secs().to_string()),
            ("TFWIRE_SECRET", self.path.name),
            ("TFWIRE_CHECKSUM", "1"),
            Census::VARIABLE,
        ]);
        Process::start(&mut command, &role, self.news.0.clone())
    }

    fn start(&mut self, seed: u64) {
        let cards =
            self.ask_all(&Order::Open, |report| if let Report::Card(it) = report { Some(it) } else { None });
        self.rounds += 1;
        self.tell_all(&Order::Start { round: self.rounds, seed, cards });
        self.await_traffic();
    }

    fn await_traffic(&self) {
        let mut awaited = flows(|_, _| true);
        while !awaited.is_empty() {
            match self.next(None, &awaited) {
                (node, Report::Up(flow), _) => awaited.remove(&(node, flow)),
                (node, report, _) => panic!("{}: node {node} has lost a living peer: {report:?}", self.scene),
            };
        }
    }

    /// Waits until all that needs the victim has failed by its name, and nothing else has.
    fn await_loss(&self, victim: usize) -> Duration {
        let mut awaited = flows(|node, flow| node != victim && flow.needs(victim, node));
        let (start, mut took) = (Instant::now(), Duration::ZERO);
        while !awaited.is_empty() {
            let (node, Report::Down(flow, error), at) = self.next(Some(victim), &awaited) else { continue };
            let name = match flow {
                Flow::FetchesFrom(_) => format!("\" from node {victim}"),
                Flow::Reductions => format!("\" failed: lost node {victim}: "),
                Flow::Stream => format!("the publisher (process {} on", self.nodes[victim].id()),
            };
            assert!(
                awaited.remove(&(node, flow)) && error.contains(&name),
                "{}: node {node}: {error}",
                self.scene
            );
            took = took.max(at.saturating_duration_since(start));
        }
        took
    }

    fn rest(&mut self, leaving: impl IntoIterator<Item = usize>) {
        let leaving = leaving.into_iter().collect();
        let bytes = |report| if let Report::Resting(bytes) = report { Some(bytes) } else { None };
        self.account.bytes += self.ask_all(&Order::Rest { leaving }, bytes).into_iter().sum::<u64>();
    }

    fn count(&mut self) -> String {
        self.rest(0..NODES);
        self.nodes[ELDER].tell(&Order::Count);
        match self.next(None, &"the census") {
            (_, Report::Counted(census), _) => census,
            other => panic!("{}: {other:?}", self.scene),
        }
    }

    fn tell_all(&self, order: &Order) {
        self.nodes.iter().for_each(|node| node.tell(order));
    }

    fn ask_all<T>(&self, order: &Order, answer: impl Fn(Report) -> Option<T>) -> Vec<T> {
        self.tell_all(order);
        let mut answers = [const { None }; NODES];
        while let Some(mute) = answers.iter().position(Option::is_none) {
            let (node, report, _) = self.next(None, &format_args!("an answer from node {mute}"));
            answers[node] = answers[node].take().or(answer(report));
        }
        answers.into_iter().flatten().collect()
    }

    /// The next report of a node that is neither `ignored` nor replaced.
    fn next(&self, ignored: Option<usize>, awaited: &dyn std::fmt::Debug) -> (usize, Report, Instant) {
        loop {
            let Ok((life, report, at)) = self.news.1.recv_timeout(PATIENCE) else {
                self.nodes.iter().for_each(Process::print_stacks);
                panic!("{}: a hang, with no news of {awaited:?}", self.scene);
            };
            let Some(node) = self.nodes.iter().position(|it| it.life == life) else { continue };
            match report {
                Some(report) if Some(node) != ignored => return (node, report, at),
                // Even if it is ignored, or its silence would pass for a hang.
                None if !self.nodes[node].was_killed => {
                    panic!("{}: node {node} has died: {}", self.scene, self.nodes[node].cause_of_death())
                }
                _ => {}
            }
        }
    }
}

fn flows(is_wanted: impl Fn(usize, Flow) -> bool) -> BTreeSet<(usize, Flow)> {
    let all = (0..NODES).flat_map(|node| Flow::all_into(node).map(move |flow| (node, flow)));
    all.filter(|&(node, flow)| is_wanted(node, flow)).collect()
}
