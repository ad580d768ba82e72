//! One cluster, round after round: start the traffic, inject a fault, check the reports, and restore the cluster.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use tfwire_conformance::Census;

use crate::fault::{Fault, Summary};
use crate::messages::{Flow, Instruction, NODES, NodeConfig, Report};
use crate::network::Host;
use crate::paths::{Network, Path};
use crate::process::{Event, Process};

/// How long anything may take before it counts as a hang.
const HANG_TIMEOUT: Duration = Duration::from_secs(60);
/// How long after a peer's end, or after its timeout, the others must have reported it.
const REPORT_DEADLINE: Duration = Duration::from_secs(5);
/// This node is never killed, so that its leaks add up.
const LONG_LIVED_NODE: usize = 0;

pub(crate) struct Driver {
    path: &'static Path,
    timeout: Duration,
    random: fastrand::Rng,
    hosts: Vec<Host>,
    nodes: Vec<Process>,
    incarnations: u64,
    rounds: u64,
    events: (Sender<Event>, Receiver<Event>),
    /// For a failure's message.
    context: String,
    summary: Summary,
}

impl Driver {
    pub(crate) fn new(path: &'static Path, cluster: u64, seed: u64, timeout: Duration) -> Self {
        let (nodes, incarnations, rounds, context, summary) = Default::default();
        let (random, events) = (fastrand::Rng::with_seed(seed << 8 | cluster), mpsc::channel());
        let hosts = (0..NODES).map(|index| Host::new(path.network, cluster, index)).collect();
        Self { path, timeout, random, hosts, nodes, incarnations, rounds, events, context, summary }
    }

    pub(crate) fn run(mut self, faults: u64) -> Summary {
        self.nodes = (0..NODES).map(|index| self.start_node(index)).collect();
        // Each coordinates once, which sets up all that a process sets up on first use.
        for first in 0..NODES as u64 {
            self.start(first);
            self.stop_traffic(None);
        }
        let before = self.count();
        for number in 0..faults {
            let fault = Fault::draw(number, self.path.network.cables(), &mut self.random);
            let victim = self.random.usize(usize::from(fault == Fault::Kill)..NODES);
            self.context = format!("fault {number}, {fault:?} of node {victim}");
            let seed = self.random.u64(..1 << 20);
            self.start(seed);
            self.send_to_all(&Instruction::Burst);
            thread::sleep(Duration::from_micros(self.random.u64(..30_000)));
            let reported_after = self.inject(fault, victim);
            self.summary.record(fault, reported_after);
        }
        self.context = "after the last fault".into();
        self.start(0);
        self.stop_traffic(None);
        self.summary.census = format!("{before}\n    {}", self.count());
        // Each node checks that no other transport has delivered any.
        assert!(self.summary.bytes > 0, "{} has carried nothing", self.path.transport);
        self.summary
    }

    fn inject(&mut self, fault: Fault, victim: usize) -> Option<Duration> {
        match fault {
            Fault::Kill => self.nodes[victim].kill(),
            Fault::Freeze => self.nodes[victim].signal(Signal::STOP),
            Fault::Cut => self.hosts[victim].plug(false),
            Fault::CutStreams => return self.cut_streams(victim),
            Fault::Pause => return self.pause(victim..victim + 1, self.timeout / 4),
            Fault::Suspend => return self.pause(0..NODES, self.timeout * 5 / 4),
        }
        let took = self.await_loss(victim);
        let allowed = REPORT_DEADLINE + if fault == Fault::Kill { Duration::ZERO } else { self.timeout };
        assert!(took < allowed, "{}: it was reported after {took:?}", self.context);
        match fault {
            Fault::Freeze => self.nodes[victim].signal(Signal::CONT),
            Fault::Cut => self.hosts[victim].plug(true),
            _ => {
                self.nodes[victim].reap();
                self.nodes[victim] = self.start_node(victim);
            }
        }
        self.stop_traffic(Some(victim));
        Some(took)
    }

    /// Stops some nodes for a while, after which all must go on as before.
    fn pause(&mut self, paused: std::ops::Range<usize>, time: Duration) -> Option<Duration> {
        self.nodes[paused.clone()].iter().for_each(|node| node.signal(Signal::STOP));
        thread::sleep(time);
        self.nodes[paused].iter().for_each(|node| node.signal(Signal::CONT));
        self.send_to_all(&Instruction::ReportFlows);
        self.await_traffic();
        self.stop_traffic(None);
        None
    }

    fn cut_streams(&mut self, victim: usize) -> Option<Duration> {
        let cable = &self.hosts[victim].cables[1];
        let (before, start) = (cable.bytes_delivered(), Instant::now());
        while cable.bytes_delivered() < before + (1 << 20) {
            assert!(start.elapsed() < HANG_TIMEOUT, "{}: no stream takes the second cable", self.context);
            self.send_to_all(&Instruction::Burst);
            thread::sleep(Duration::from_millis(5));
        }
        cable.plug(false);
        self.send_to_all(&Instruction::Burst);
        self.send_to_all(&Instruction::ReportFlows);
        self.await_traffic();
        // Their streams have moved to the first cable for good, so its connections are made anew.
        self.stop_traffic(Some(victim));
        self.hosts[victim].plug(true);
        None
    }

    fn start_node(&mut self, index: usize) -> Process {
        self.incarnations += 1;
        let (host, transport) = (&self.hosts[index], self.path.transport);
        let config = NodeConfig {
            index,
            incarnation: self.incarnations,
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
        Process::start(&mut command, &config, self.events.0.clone())
    }

    fn start(&mut self, seed: u64) {
        let addresses = self.ask_all(&Instruction::Open, |report| {
            if let Report::Addresses(it) = report { Some(it) } else { None }
        });
        self.rounds += 1;
        self.send_to_all(&Instruction::Start { round: self.rounds, seed, addresses });
        self.await_traffic();
    }

    fn await_traffic(&self) {
        let mut awaited = flows(|_, _| true);
        while !awaited.is_empty() {
            match self.next(None, &awaited) {
                (node, Report::Up(flow), _) => awaited.remove(&(node, flow)),
                (node, report, _) => {
                    panic!("{}: node {node} has lost a living peer: {report:?}", self.context)
                }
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
                self.context
            );
            took = took.max(at.saturating_duration_since(start));
        }
        took
    }

    fn stop_traffic(&mut self, leaving: impl IntoIterator<Item = usize>) {
        let leaving = leaving.into_iter().collect();
        let bytes = |report| if let Report::Stopped(bytes) = report { Some(bytes) } else { None };
        self.summary.bytes +=
            self.ask_all(&Instruction::StopTraffic { leaving }, bytes).into_iter().sum::<u64>();
    }

    fn count(&mut self) -> String {
        self.stop_traffic(0..NODES);
        self.nodes[LONG_LIVED_NODE].send(&Instruction::TakeCensus);
        match self.next(None, &"the census") {
            (_, Report::Census(census), _) => census,
            other => panic!("{}: {other:?}", self.context),
        }
    }

    fn send_to_all(&self, instruction: &Instruction) {
        self.nodes.iter().for_each(|node| node.send(instruction));
    }

    fn ask_all<T>(&self, instruction: &Instruction, answer: impl Fn(Report) -> Option<T>) -> Vec<T> {
        self.send_to_all(instruction);
        let mut answers = [const { None }; NODES];
        while let Some(silent) = answers.iter().position(Option::is_none) {
            let (node, report, _) = self.next(None, &format_args!("an answer from node {silent}"));
            answers[node] = answers[node].take().or(answer(report));
        }
        answers.into_iter().flatten().collect()
    }

    /// The next report of a node that is neither `ignored` nor replaced.
    fn next(&self, ignored: Option<usize>, awaited: &dyn std::fmt::Debug) -> (usize, Report, Instant) {
        loop {
            let Ok((incarnation, report, at)) = self.events.1.recv_timeout(HANG_TIMEOUT) else {
                self.nodes.iter().for_each(Process::print_stacks);
                panic!("{}: a hang, with no report of {awaited:?}", self.context);
            };
            let Some(node) = self.nodes.iter().position(|it| it.incarnation == incarnation) else { continue };
            match report {
                Some(report) if Some(node) != ignored => return (node, report, at),
                // Even if it is ignored, or its silence would pass for a hang.
                None if !self.nodes[node].was_killed => {
                    panic!("{}: node {node} has died: {}", self.context, self.nodes[node].cause_of_death())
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
