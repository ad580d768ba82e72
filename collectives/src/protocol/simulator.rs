//! The real protocol and schedules for any number of ranks, on a network and a clock that are not real.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tfwire::api::Segment;
use tfwire::api::sync::Mutex;
use tfwire::{Code, Pool, Result};

use super::{Completion, Protocol, Setup, TICK};
use crate::collective::Done;
use crate::coordinator::Timeouts;
use crate::member::Names;
use crate::monitor::{Monitor, Time};
use crate::network::control::Control;
use crate::network::{Header, LastStart, Message, Network, Sending, Token};
use crate::schedule::topology::Topology;
use crate::{Collective, CollectiveId, Outcome, Rank};

pub(super) const TIMEOUTS: Timeouts = Timeouts {
    warning: Duration::from_secs(30),
    stall: Duration::from_secs(100),
    deadlock: Duration::from_secs(20),
};

#[derive(Clone, Copy)]
pub(super) struct Conditions {
    /// One way, between any two ranks.
    pub(super) latency: Duration,
    /// Of each host's network card, in bytes a second.
    pub(super) bandwidth: f64,
    /// If set, each message is delayed at random, and may be offered, or wait to be sent.
    pub(super) seed: Option<u64>,
}

impl Conditions {
    pub(super) const LATENCY: Duration = Duration::from_micros(50);
    /// Only trips take time.
    pub(super) const IDEAL: Self = Self { latency: Self::LATENCY, bandwidth: f64::INFINITY, seed: None };
}

/// What a rank has sent.
#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    pub(super) bytes: usize,
    /// The part of `bytes` that went to other hosts.
    pub(super) remote_bytes: usize,
    /// Without those that set the clock, which come by the time and not by the collective.
    pub(super) controls: usize,
}

enum Event {
    Data(Rank, Header, LastStart, Payload),
    Control(Rank, Control),
    Sent(Token),
    Fetched(Token, Result<()>),
    Lost(Rank),
    Tick,
}

/// What all ranks share.
struct Medium {
    conditions: Conditions,
    hosts: Vec<usize>,
    random: fastrand::Rng,
    now: Duration,
    events: BTreeMap<(Duration, u64), (Rank, Event)>,
    posted: u64,
    /// When each host's card is free.
    cards: HashMap<usize, Duration>,
    /// When the last message from one rank to another arrives.
    last_arrivals: HashMap<(Rank, Rank), Duration>,
    traffic: Vec<Traffic>,
    dead: BTreeSet<Rank>,
}

impl Medium {
    fn post(&mut self, at: Duration, rank: Rank, event: Event) {
        self.posted += 1;
        self.events.insert((at, self.posted), (rank, event));
    }

    /// When `len` bytes have left, and when they arrive. Only `in_order` ones never overtake.
    fn transmit(&mut self, from: Rank, to: Rank, len: usize, in_order: bool) -> (Duration, Duration) {
        let mut departure = self.now;
        if self.hosts[from] != self.hosts[to] {
            let card = self.cards.entry(self.hosts[from]).or_default();
            *card = departure.max(*card) + Duration::from_secs_f64(len as f64 / self.conditions.bandwidth);
            departure = *card;
        }
        let slowdown = if self.chance(0.3) { self.random.u32(1..30) } else { 1 };
        let last = self.last_arrivals.entry((from, to)).or_default();
        let registration = departure + self.conditions.latency * slowdown;
        *last = registration.max(*last);
        (departure, if in_order { *last } else { registration })
    }

    fn chance(&mut self, probability: f64) -> bool {
        self.conditions.seed.is_some() && self.random.f64() < probability
    }
}

type SharedMedium = Rc<RefCell<Medium>>;

pub(super) enum Payload {
    Bytes(Vec<u8>),
    Offer(Offer),
}

/// The sender's own memory, which it hears to be free when this is dropped.
pub(super) struct Offer {
    medium: SharedMedium,
    from: Rank,
    data: Segment,
    token: Token,
}

impl Drop for Offer {
    fn drop(&mut self) {
        let mut medium = self.medium.borrow_mut();
        let at = medium.now + medium.conditions.latency;
        medium.post(at, self.from, Event::Sent(self.token));
    }
}

impl Message for Payload {
    fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Offer(offer) => offer.data.len,
        }
    }

    fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Bytes(bytes) => Some(bytes),
            Self::Offer(_) => None,
        }
    }
}

pub(super) struct Port {
    rank: Rank,
    medium: SharedMedium,
    contacts: BTreeSet<Rank>,
}

/// # Safety
/// `data` is readable.
unsafe fn to_vec(data: Segment) -> Vec<u8> {
    if data.len == 0 {
        return Vec::new();
    }
    // SAFETY: by the caller.
    unsafe { std::slice::from_raw_parts(data.data, data.len) }.to_vec()
}

impl Network for Port {
    type Message = Payload;

    /// No two ranks agree on it.
    fn now(&self) -> Time {
        let error = Duration::from_secs(3600 * (1 + self.rank as u64 * 7 % 5));
        (self.medium.borrow().now + error).as_micros() as Time
    }

    fn connect(&mut self, rank: Rank) {
        let mut medium = self.medium.borrow_mut();
        if self.contacts.insert(rank) && medium.dead.contains(&rank) {
            let at = medium.transmit(rank, self.rank, 0, true).1;
            medium.post(at, self.rank, Event::Lost(rank));
        }
    }

    fn contacts(&self) -> Vec<Rank> {
        self.contacts.iter().copied().collect()
    }

    unsafe fn send(
        &mut self,
        to: Rank,
        header: Header,
        last_start: LastStart,
        data: Segment,
        token: Token,
    ) -> Sending {
        assert!(self.contacts.contains(&to));
        let (from, mut medium) = (self.rank, self.medium.borrow_mut());
        let is_remote = medium.hosts[from] != medium.hosts[to];
        medium.traffic[from].bytes += data.len;
        medium.traffic[from].remote_bytes += if is_remote { data.len } else { 0 };
        let (departure, registration) = medium.transmit(from, to, data.len, false);
        if medium.chance(0.3) {
            let offer = Offer { medium: self.medium.clone(), from, data, token };
            medium.post(registration, to, Event::Data(from, header, last_start, Payload::Offer(offer)));
            return Sending::Pending;
        }
        // SAFETY: by the caller.
        medium.post(
            registration,
            to,
            Event::Data(from, header, last_start, Payload::Bytes(unsafe { to_vec(data) })),
        );
        if medium.chance(0.5) {
            return Sending::Done;
        }
        medium.post(departure, from, Event::Sent(token));
        Sending::Pending
    }

    unsafe fn fetch(&mut self, message: Payload, into: Segment, token: Token) -> Result<()> {
        let Payload::Offer(offer) = &message else { panic!("it has arrived already") };
        let mut medium = self.medium.borrow_mut();
        let result = if medium.dead.contains(&offer.from) { Err(lost(offer.from)) } else { Ok(()) };
        if result.is_ok() && into.len > 0 {
            // SAFETY: the sender keeps its memory until the offer is dropped, and the caller vouches for
            // `into`.
            unsafe { offer.data.data.copy_to_nonoverlapping(into.data, into.len) };
        }
        let at = medium.now + 2 * medium.conditions.latency;
        medium.post(at, self.rank, Event::Fetched(token, result));
        Ok(())
    }

    fn send_control(&mut self, to: Rank, control: Control) {
        self.connect(to);
        let mut medium = self.medium.borrow_mut();
        medium.traffic[self.rank].controls +=
            usize::from(!matches!(control, Control::Ping(_) | Control::Pong { .. }));
        let registration = medium.transmit(self.rank, to, 0, true).1;
        medium.post(registration, to, Event::Control(self.rank, control));
    }

    fn disconnect(&mut self, _: Rank) {}
}

fn lost(rank: Rank) -> tfwire::Error {
    Code::Unavailable.because(format!("lost rank {rank}"))
}

type Results = Arc<Mutex<HashMap<(Rank, CollectiveId), Result<Outcome>>>>;

pub(super) struct Simulator {
    pub(super) ranks: Vec<Protocol<Port>>,
    medium: SharedMedium,
    start: Instant,
    results: Results,
    ticking: BTreeSet<Rank>,
    /// Ranks whose events wait, as if their threads were stuck.
    pub(super) frozen: BTreeSet<Rank>,
    /// With the ranks that made them.
    pub(super) reports: Vec<(Rank, String)>,
    /// When a collective last completed.
    last_completion: Duration,
}

impl Simulator {
    /// A group with a rank on each of these hosts, after it has formed.
    pub(super) fn new(hosts: impl IntoIterator<Item = usize>, conditions: Conditions) -> Self {
        let hosts: Vec<_> = hosts.into_iter().collect();
        let medium = Rc::new(RefCell::new(Medium {
            conditions,
            hosts: hosts.clone(),
            random: fastrand::Rng::with_seed(conditions.seed.unwrap_or(0)),
            now: Duration::ZERO,
            events: BTreeMap::new(),
            posted: 0,
            cards: HashMap::new(),
            last_arrivals: HashMap::new(),
            traffic: vec![Traffic::default(); hosts.len()],
            dead: BTreeSet::new(),
        }));
        let names = Names((0..hosts.len()).map(|rank| format!("rank {rank}")).collect());
        let (start, pool) = (Instant::now(), Pool::new(1 << 28));
        let open = |rank| {
            let topology = Topology::new(&hosts, true);
            let monitor = Monitor::new(rank, names.clone(), Vec::new(), Duration::ZERO);
            let setup = Setup {
                rank,
                names: names.clone(),
                topology,
                timeouts: TIMEOUTS,
                pool: pool.clone(),
                monitor,
            };
            Protocol::new(setup, Port { rank, medium: medium.clone(), contacts: BTreeSet::new() }, start)
        };
        let ranks = (0..hosts.len()).map(open).collect();
        let (results, ticking, frozen, reports, last_completion) = Default::default();
        let mut this = Self { ranks, medium, start, results, ticking, frozen, reports, last_completion };
        (0..hosts.len()).for_each(|rank| this.with(rank, Protocol::open));
        this.run();
        this
    }

    pub(super) fn now(&self) -> Duration {
        self.medium.borrow().now
    }

    /// What each rank has sent since the last call.
    pub(super) fn take_traffic(&self) -> Vec<Traffic> {
        std::mem::replace(&mut self.medium.borrow_mut().traffic, vec![Traffic::default(); self.ranks.len()])
    }

    /// Does what a group's threads do around each event.
    pub(super) fn with<T>(&mut self, rank: Rank, action: impl FnOnce(&mut Protocol<Port>) -> T) -> T {
        let now = self.now();
        let protocol = &mut self.ranks[rank];
        if !self.ticking.contains(&rank) {
            protocol.set_time(self.start + now);
        }
        let result = action(protocol);
        protocol.flush();
        self.reports.extend(protocol.take_report().map(|report| (rank, report)));
        for completion in protocol.take_completions() {
            Completion::announce(completion);
            self.last_completion = now;
        }
        if protocol.is_busy() && self.ticking.insert(rank) {
            self.medium.borrow_mut().post(now + TICK, rank, Event::Tick);
        }
        result
    }

    pub(super) fn start(&mut self, rank: Rank, collective: Collective) -> CollectiveId {
        collective.check(rank).unwrap();
        let (id, results) = (self.ranks[rank].next_id(), self.results.clone());
        let done = Done::new(move |result| assert!(results.lock().insert((rank, id), result).is_none()));
        self.with(rank, |protocol| protocol.start(collective, done));
        id
    }

    /// A collective's result, if it has completed.
    pub(super) fn take(&self, rank: Rank, id: CollectiveId) -> Option<Result<Outcome>> {
        self.results.lock().remove(&(rank, id))
    }

    /// Has every rank do a collective at once. Returns their outcomes, and the time until the last had its
    /// own.
    pub(super) fn on_all(&mut self, collective: impl Fn(Rank) -> Collective) -> (Vec<Outcome>, Duration) {
        let start = self.now();
        let ids: Vec<_> = (0..self.ranks.len()).map(|rank| self.start(rank, collective(rank))).collect();
        self.run();
        let outcomes = ids.into_iter().enumerate().map(|(rank, id)| self.take(rank, id).unwrap().unwrap());
        (outcomes.collect(), self.last_completion - start)
    }

    /// The rank does nothing more, and those that are connected to it hear so after all that it has sent.
    pub(super) fn kill(&mut self, victim: Rank) {
        let mut medium = self.medium.borrow_mut();
        medium.dead.insert(victim);
        for (rank, _) in self.ranks.iter().enumerate().filter(|(_, it)| it.network.contacts.contains(&victim))
        {
            let at = medium.transmit(victim, rank, 0, true).1;
            medium.post(at, rank, Event::Lost(victim));
        }
        drop(medium);
        // Its offers end with its connections.
        self.ranks[victim].abort(lost(victim));
        self.ranks[victim].discard_stale_messages();
    }

    /// Runs until nothing more happens.
    pub(super) fn run(&mut self) {
        let limit = self.now() + 10 * TIMEOUTS.stall;
        while self.step(limit) {}
        assert!(self.medium.borrow().events.is_empty(), "it never comes to rest");
    }

    pub(super) fn run_for(&mut self, time: Duration) {
        let until = self.now() + time;
        while self.step(until) {}
        self.medium.borrow_mut().now = until;
    }

    fn step(&mut self, until: Duration) -> bool {
        let mut medium = self.medium.borrow_mut();
        let Some(first) = medium.events.first_entry().filter(|first| first.key().0 <= until) else {
            return false;
        };
        let ((at, _), (rank, event)) = first.remove_entry();
        medium.now = at;
        let is_dead = medium.dead.contains(&rank);
        drop(medium);
        let now = self.start + at;
        match event {
            _ if is_dead || self.frozen.contains(&rank) => {}
            Event::Data(from, header, last_start, payload) => self.with(rank, |protocol| {
                protocol.network.connect(from);
                protocol.data(from, header, last_start, payload);
            }),
            Event::Control(from, control) => self.with(rank, |protocol| {
                protocol.network.connect(from);
                protocol.control(from, control);
            }),
            Event::Sent(token) => self.with(rank, |protocol| protocol.sent(token)),
            Event::Fetched(token, result) => self.with(rank, |protocol| protocol.fetched(token, result)),
            Event::Lost(other) => self.with(rank, |protocol| protocol.lost(other, lost(other))),
            Event::Tick => {
                self.ticking.remove(&rank);
                self.with(rank, |protocol| protocol.tick(now));
            }
        }
        true
    }

    /// Asserts that no living rank has kept anything.
    pub(super) fn assert_at_rest(&self) {
        let medium = self.medium.borrow();
        for (rank, protocol) in self.ranks.iter().enumerate().filter(|(rank, _)| !medium.dead.contains(rank))
        {
            assert!(
                !protocol.is_busy() && protocol.inbox.is_empty() && protocol.surviving.is_empty(),
                "rank {rank}"
            );
        }
    }
}
