//! One process of a cluster, which does as the driver says. Any panic, even inside tfwire, ends it.

use std::sync::Arc;
use std::time::Duration;
use std::{io, panic, process, thread};

use rustix::process::{Signal, set_parent_process_death_signal};
use tfwire::{Code, Fetch, Options, Peer, Runtime, Settings, Ticket};
use tfwire_collectives::{Group, Node};
use tfwire_conformance::Census;
use tfwire_streams::{Publisher, PublisherOptions, Subscriber, SubscriberOptions};

use crate::messages::{Addresses, Instruction, NODES, NodeConfig, Report, send_line};
use crate::traffic::{self, Traffic};

pub(crate) const CONFIG_VARIABLE: &str = "TFWIRE_FAULTS_NODE";
/// An endpoint remembers each group that has ended, and why, for the members that are yet to ask.
const BYTES_PER_ENDED_GROUP: usize = 600;

struct TestNode {
    config: NodeConfig,
    runtime: Runtime,
    node: Arc<Node>,
    /// By index. They last for as long as no fault touches them.
    peers: [Option<(Ticket, Peer)>; NODES],
    reader: Option<Subscriber>,
    round: Option<(Traffic, Arc<Group>)>,
    groups: usize,
    bytes_reported: u64,
    census: Option<Census>,
}

pub(crate) fn run(config: NodeConfig) {
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |it| {
        print(it);
        process::exit(101);
    }));
    let (runtime, incarnation) = (Runtime::new(Settings::from_env().unwrap()), config.incarnation);
    let options =
        Options::new(format!("node {}", config.index), &config.address).transport(&config.transport);
    let node = Node::open(&runtime, options, move |request| traffic::serve(incarnation, request)).unwrap();
    let (peers, reader, round, groups, bytes_reported, census) = Default::default();
    let mut test_node =
        TestNode { config, runtime, node, peers, reader, round, groups, bytes_reported, census };
    for instruction in serde_json::Deserializer::from_reader(io::stdin()).into_iter() {
        test_node.handle(instruction.unwrap());
    }
}

pub(crate) fn report(report: &Report) {
    send_line(io::stdout().lock(), report).unwrap();
}

impl TestNode {
    fn handle(&mut self, instruction: Instruction) {
        match instruction {
            Instruction::Open => report(&Report::Addresses(self.open())),
            Instruction::Start { round, seed, addresses } => self.start(round, seed, &addresses),
            Instruction::ReportFlows => self.round.as_ref().unwrap().0.report_flows(),
            Instruction::Burst => self.round.as_ref().unwrap().0.burst(),
            Instruction::StopTraffic { leaving } => report(&Report::Stopped(self.stop_traffic(&leaving))),
            Instruction::TakeCensus => report(&Report::Census(format!("{:?}", self.count()))),
        }
    }

    fn open(&mut self) -> Addresses {
        let options = SubscriberOptions::new(&format!("wire://{}:0", self.config.address));
        let reader = self.reader.insert(Subscriber::new(&self.runtime, options).unwrap());
        reader.start().unwrap();
        let endpoint = self.node.directory().endpoint();
        Addresses {
            incarnation: self.config.incarnation,
            ticket: endpoint.ticket().to_string(),
            member: self.node.member().to_string(),
            stream: reader.urls().remove(0),
        }
    }

    fn start(&mut self, round: u64, seed: u64, addresses: &[Addresses]) {
        let (own, mut traffic) = (self.config.index, Traffic::new(seed));
        for (index, other) in addresses.iter().enumerate().filter(|&(index, _)| index != own) {
            let peer = self.connect(index, other.ticket.parse().unwrap());
            traffic.fetch(index, other.incarnation, peer, self.config.fetches_bulk);
        }

        let mut members: Vec<_> = addresses.iter().map(|it| it.member.parse().unwrap()).collect();
        members.rotate_left(seed as usize % NODES);
        let group = Arc::new(Group::form(&self.node, &round.to_string(), members).unwrap());
        self.groups += 1;
        traffic.reduce(group.clone());

        let options = PublisherOptions::new(&addresses[(own + 1) % NODES].stream);
        traffic.publish(self.config.incarnation, Publisher::open(&self.runtime, options).unwrap());
        traffic.read(addresses[(own + NODES - 1) % NODES].incarnation, self.reader.take().unwrap());
        self.round = Some((traffic, group));
    }

    fn connect(&mut self, index: usize, ticket: Ticket) -> Peer {
        let directory = self.node.directory();
        if let Some((earlier, _)) = self.peers[index].take().filter(|(known, _)| *known != ticket) {
            let answer = traffic::fetch_now(&directory.endpoint().connect(&earlier), Fetch::new("0 0"), None);
            assert!(answer.unwrap_err().message.contains("may have restarted"));
        }
        let peer = directory.introduce(&index.to_string(), Some(&ticket)).unwrap();
        self.peers[index].insert((ticket, peer)).1.clone()
    }

    fn stop_traffic(&mut self, leaving: &[usize]) -> u64 {
        if let Some((traffic, group)) = self.round.take() {
            group.abort(Code::Aborted.because("the round is over"));
            traffic.end();
        }
        // Or the next round might start on a connection that the other side has given up.
        let must_close = |index| leaving.contains(&index) || leaving.contains(&self.config.index);
        for (_, peer) in
            (0..NODES).filter(|&index| must_close(index)).filter_map(|it| self.peers[it].as_ref())
        {
            peer.close();
            while peer.failure().is_none() {
                thread::sleep(Duration::from_millis(1));
            }
        }
        let carried = self.runtime.stats().into_iter().filter(|(_, stats)| stats.bytes_received > 0);
        let bytes = carried
            .inspect(|(name, _)| assert_eq!(*name, self.config.transport))
            .map(|it| it.1.bytes_received);
        let before = std::mem::replace(&mut self.bytes_reported, bytes.sum());
        self.bytes_reported - before
    }

    fn count(&mut self) -> Census {
        let pool = self.runtime.pool();
        // The driver finds a hang here if a buffer is never given back.
        while pool.stats().tensors + pool.stats().staging > 0 {
            thread::sleep(Duration::from_millis(10));
        }
        pool.trim(Duration::ZERO);
        match self.census {
            Some(first) => first.allowing(self.groups * BYTES_PER_ENDED_GROUP).assert_restored(),
            None => *self.census.insert(Census::at_rest()),
        }
    }
}
