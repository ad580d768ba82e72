//! One process of a cluster, which does as the director says. Any panic, even inside tfwire, ends it.

use std::sync::Arc;
use std::time::Duration;
use std::{io, panic, process, thread};

use rustix::process::{Signal, set_parent_process_death_signal};
use tfwire::{Code, Fetch, Options, Peer, Runtime, Settings, Ticket};
use tfwire_collectives::{Group, Node};
use tfwire_conformance::Census;
use tfwire_streams::{Publisher, PublisherOptions, Subscriber, SubscriberOptions};

use crate::script::{Card, NODES, Order, Report, Role, say};
use crate::traffic::{self, Traffic};

pub(crate) const ROLE: &str = "TFWIRE_FAULTS_ROLE";
/// An endpoint remembers each group that has ended, and why, for the members that are yet to ask.
const EPITAPH: usize = 600;

struct Actor {
    role: Role,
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

pub(crate) fn run(role: Role) {
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |it| {
        print(it);
        process::exit(101);
    }));
    let (runtime, life) = (Runtime::new(Settings::from_env().unwrap()), role.life);
    let options = Options::new(format!("node {}", role.index), &role.address).transport(&role.transport);
    let node = Node::open(&runtime, options, move |request| traffic::serve(life, request)).unwrap();
    let (peers, reader, round, groups, bytes_reported, census) = Default::default();
    let mut actor = Actor { role, runtime, node, peers, reader, round, groups, bytes_reported, census };
    for order in serde_json::Deserializer::from_reader(io::stdin()).into_iter() {
        actor.obey(order.unwrap());
    }
}

pub(crate) fn report(report: &Report) {
    say(io::stdout().lock(), report).unwrap();
}

impl Actor {
    fn obey(&mut self, order: Order) {
        match order {
            Order::Open => report(&Report::Card(self.open())),
            Order::Start { round, seed, cards } => self.start(round, seed, &cards),
            Order::Prove => self.round.as_ref().unwrap().0.prove(),
            Order::Hurry => self.round.as_ref().unwrap().0.hurry(),
            Order::Rest { leaving } => report(&Report::Resting(self.rest(&leaving))),
            Order::Count => report(&Report::Counted(format!("{:?}", self.count()))),
        }
    }

    fn open(&mut self) -> Card {
        let options = SubscriberOptions::new(&format!("wire://{}:0", self.role.address));
        let reader = self.reader.insert(Subscriber::new(&self.runtime, options).unwrap());
        reader.start().unwrap();
        let endpoint = self.node.directory().endpoint();
        Card {
            life: self.role.life,
            ticket: endpoint.ticket().to_string(),
            member: self.node.member().to_string(),
            stream: reader.urls().remove(0),
        }
    }

    fn start(&mut self, round: u64, seed: u64, cards: &[Card]) {
        let (own, mut traffic) = (self.role.index, Traffic::new(seed));
        for (index, card) in cards.iter().enumerate().filter(|&(index, _)| index != own) {
            let peer = self.connect(index, card.ticket.parse().unwrap());
            traffic.fetch(index, card.life, peer, self.role.fetches_bulk);
        }

        let mut members: Vec<_> = cards.iter().map(|card| card.member.parse().unwrap()).collect();
        members.rotate_left(seed as usize % NODES);
        let group = Arc::new(Group::form(&self.node, &round.to_string(), members).unwrap());
        self.groups += 1;
        traffic.reduce(group.clone());

        let options = PublisherOptions::new(&cards[(own + 1) % NODES].stream);
        traffic.publish(self.role.life, Publisher::open(&self.runtime, options).unwrap());
        traffic.read(cards[(own + NODES - 1) % NODES].life, self.reader.take().unwrap());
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

    fn rest(&mut self, leaving: &[usize]) -> u64 {
        if let Some((traffic, group)) = self.round.take() {
            group.abort(Code::Aborted.because("the round is over"));
            traffic.end();
        }
        // Or the next round might start on a connection that the other side has given up.
        let must_close = |index| leaving.contains(&index) || leaving.contains(&self.role.index);
        for (_, peer) in
            (0..NODES).filter(|&index| must_close(index)).filter_map(|it| self.peers[it].as_ref())
        {
            peer.close();
            while peer.failure().is_none() {
                thread::sleep(Duration::from_millis(1));
            }
        }
        let carried = self.runtime.stats().into_iter().filter(|(_, stats)| stats.bytes_received > 0);
        let bytes =
            carried.inspect(|(name, _)| assert_eq!(*name, self.role.transport)).map(|it| it.1.bytes_received);
        let before = std::mem::replace(&mut self.bytes_reported, bytes.sum());
        self.bytes_reported - before
    }

    fn count(&mut self) -> Census {
        let pool = self.runtime.pool();
        // The director finds a hang here if a buffer is never given back.
        while pool.stats().tensors + pool.stats().staging > 0 {
            thread::sleep(Duration::from_millis(10));
        }
        pool.trim(Duration::ZERO);
        match self.census {
            Some(first) => first.allowing(self.groups * EPITAPH).assert_restored(),
            None => *self.census.insert(Census::at_rest()),
        }
    }
}
