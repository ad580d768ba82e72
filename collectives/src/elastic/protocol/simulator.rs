//! A whole elastic job on a virtual clock: processes that train, a network that fails, and an arbiter.
//!
//! It checks after every event that at most one group goes on.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::ops::Range;
use std::time::{Duration, Instant};

use super::{Action, Config, Envelope, Generation, Intent, Protocol, Role};

/// A process, for one life.
pub(super) type Id = usize;
/// In milliseconds.
pub(super) type Time = u64;

pub(super) const PEER_TIMEOUT: Time = 2000;
/// How often a process takes a step, or looks at its timers.
const TICK: Time = 250;

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    Kill(Id),
    Freeze(Id, Time),
    /// The processes in the mask lose all others, for a time.
    Partition(u64, Time),
    /// Only these two lose each other.
    Cut(Id, Id, Time),
    /// A new process starts, if a task has none.
    Restart,
    Preempt(Id),
}

enum Event {
    Tick(Id),
    Deliver(Id, Envelope<Id>),
    /// A process learns that its connection to another has failed.
    Lost(Id, Id),
    Propose(Id, Generation<Id>),
    Decision(Id, Generation<Id>),
    Fault(Fault),
}

pub(super) struct Process {
    pub(super) protocol: Protocol<Id>,
    pub(super) is_alive: bool,
    /// Its last finished step, once it has the state.
    pub(super) step: Option<u64>,
    task: usize,
    frozen_until: Time,
    is_preempted: bool,
    /// Since when its group has been unable to take a step.
    stuck_since: Option<Time>,
    /// Those that it has a connection with.
    peers: BTreeSet<Id>,
}

pub(super) struct Simulator {
    pub(super) processes: Vec<Process>,
    pub(super) now: Time,
    pub(super) messages: usize,
    pub(super) last_step_at: Time,
    /// What the arbiter has recorded, if there is one.
    pub(super) recorded: Option<Generation<Id>>,
    pub(super) config: Config,
    /// The longest that a message takes.
    pub(super) latency: Time,
    random: fastrand::Rng,
    start: Instant,
    /// Until when each pair is cut off, the lower first.
    cuts: BTreeMap<(Id, Id), Time>,
    queue: BinaryHeap<Reverse<(Time, usize)>>,
    events: Vec<Option<Event>>,
}

impl Simulator {
    pub(super) fn new(seed: u64, ranks: usize, config: Config) -> Self {
        let first = Generation { number: 0, members: (0..ranks).collect(), step: 0 };
        let mut this = Self {
            processes: Vec::new(),
            now: 0,
            messages: 0,
            last_step_at: 0,
            recorded: config.has_arbiter.then(|| first.clone()),
            config,
            latency: 1,
            random: fastrand::Rng::with_seed(seed),
            start: Instant::now(),
            cuts: BTreeMap::new(),
            queue: BinaryHeap::new(),
            events: Vec::new(),
        };
        (0..ranks).for_each(|task| this.spawn(task, first.clone(), Some(0)));
        this
    }

    pub(super) fn inject(&mut self, at: Time, fault: Fault) {
        self.schedule(at, Event::Fault(fault));
    }

    /// Runs until `is_done`, and says whether that was before the deadline.
    pub(super) fn run(&mut self, deadline: Time, is_done: impl Fn(&Self) -> bool) -> bool {
        while !is_done(self) {
            let Some(Reverse((at, index))) = self.queue.pop().filter(|it| it.0.0 <= deadline) else {
                return false;
            };
            self.now = at;
            let event = self.events[index].take().expect("each is queued once");
            self.handle(event);
        }
        true
    }

    pub(super) fn living(&self) -> impl Iterator<Item = (Id, &Process)> {
        self.processes.iter().enumerate().filter(|(_, process)| process.is_alive)
    }

    pub(super) fn describe(&self) -> String {
        let line = |(id, Process { protocol, step, task, .. }): (Id, &Process)| {
            let (role, generation) = (protocol.role(), protocol.generation());
            let wait_reason = protocol.is_waiting().then(|| protocol.wait_reason());
            format!("{id}, task {task}, step {step:?}: {role:?} of {generation:?}, {wait_reason:?}\n")
        };
        self.living().map(line).collect()
    }

    fn spawn(&mut self, task: usize, generation: Generation<Id>, step: Option<u64>) {
        let id = self.processes.len();
        self.processes.push(Process {
            protocol: Protocol::new(id, Config { task, ..self.config }, generation, self.instant()),
            is_alive: true,
            step,
            task,
            frozen_until: 0,
            is_preempted: false,
            stuck_since: None,
            peers: BTreeSet::new(),
        });
        self.schedule_in(0..TICK, Event::Tick(id));
    }

    fn instant(&self) -> Instant {
        self.start + Duration::from_millis(self.now)
    }

    fn schedule(&mut self, at: Time, event: Event) {
        self.queue.push(Reverse((at, self.events.len())));
        self.events.push(Some(event));
    }

    fn schedule_in(&mut self, delay: Range<Time>, event: Event) {
        let at = self.now + self.random.u64(delay);
        self.schedule(at, event);
    }

    fn is_cut(&self, a: Id, b: Id) -> bool {
        self.cuts.get(&(a.min(b), a.max(b))).is_some_and(|&until| self.now < until)
    }

    fn is_frozen(&self, id: Id) -> bool {
        self.now < self.processes[id].frozen_until
    }

    fn handle(&mut self, event: Event) {
        let id = match event {
            Event::Fault(fault) => return self.apply(fault),
            Event::Propose(proposer, generation) => return self.arbitrate(proposer, generation),
            Event::Tick(id) | Event::Deliver(id, _) | Event::Lost(id, _) | Event::Decision(id, _) => id,
        };
        if !self.processes[id].is_alive {
            return;
        }
        if self.is_frozen(id) {
            return self.schedule(self.processes[id].frozen_until, event);
        }
        let (now, known) = (self.instant(), self.processes[id].protocol.generation().number);
        self.processes[id].protocol.tick(now);
        match event {
            Event::Deliver(_, envelope) => {
                self.processes[id].peers.insert(envelope.from);
                self.processes[id].protocol.handle(envelope);
            }
            Event::Lost(_, other) => {
                self.processes[id].peers.remove(&other);
                self.processes[id].protocol.lost(&other);
            }
            Event::Decision(_, generation) => self.processes[id].protocol.learn(generation),
            _ => {
                self.watch_connections(id);
                self.work(id);
                self.schedule(self.now + TICK, Event::Tick(id));
            }
        }
        if self.processes[id].protocol.generation().number != known {
            self.check_agreement(id);
            self.processes[id].stuck_since = None;
        }
        for action in self.processes[id].protocol.take_actions() {
            self.perform(id, action);
        }
        if self.processes[id].protocol.role() == Role::Removed {
            self.apply(Fault::Kill(id));
        }
    }

    fn perform(&mut self, from: Id, action: Action<Id>) {
        self.messages += 1;
        let delay = 1..self.latency + 1;
        match action {
            Action::Propose { generation, .. } => self.schedule_in(delay, Event::Propose(from, generation)),
            Action::Send(to, envelope) => {
                self.processes[from].peers.insert(to);
                if self.is_cut(from, to) {
                    // A cut that heals within the timeout may still cost the connection.
                    self.schedule_in(1..PEER_TIMEOUT, Event::Lost(from, to));
                } else if self.processes[to].is_alive {
                    self.schedule_in(delay, Event::Deliver(to, envelope));
                } else {
                    self.schedule_in(delay, Event::Lost(from, to));
                }
            }
        }
    }

    /// As heartbeats would. Each gives up at a time of its own, which is the timeout on average.
    fn watch_connections(&mut self, id: Id) {
        for other in self.processes[id].peers.clone() {
            let is_silent = self.is_cut(id, other) || self.is_frozen(other);
            if !self.processes[other].is_alive || (is_silent && self.random.u64(..PEER_TIMEOUT) < TICK) {
                self.schedule_in(0..1, Event::Lost(id, other));
                self.schedule_in(1..PEER_TIMEOUT, Event::Lost(other, id));
            }
        }
    }

    fn arbitrate(&mut self, proposer: Id, generation: Generation<Id>) {
        let recorded = self.recorded.as_mut().expect("only a job with an arbiter proposes");
        if generation.number == recorded.number + 1 && recorded.members.contains(&proposer) {
            *recorded = generation;
        }
        let recorded = recorded.clone();
        for id in 0..self.processes.len() {
            self.schedule_in(1..self.latency + 1, Event::Decision(id, recorded.clone()));
        }
    }

    fn apply(&mut self, fault: Fault) {
        let count = self.processes.len();
        match fault {
            Fault::Kill(id) => self.kill(id % count),
            Fault::Freeze(id, time) => self.processes[id % count].frozen_until = self.now + time,
            Fault::Preempt(id) => self.processes[id % count].is_preempted = true,
            Fault::Cut(a, b, time) => self.cut(a % count, b % count, time),
            Fault::Partition(mask, time) => {
                let is_inside = |id: &Id| mask >> (id % 64) & 1 == 1;
                for a in (0..count).filter(is_inside) {
                    (0..count).filter(|b| !is_inside(b)).for_each(|b| self.cut(a, b, time));
                }
            }
            Fault::Restart => self.restart(),
        }
    }

    fn cut(&mut self, a: Id, b: Id, time: Time) {
        if a != b {
            self.cuts.insert((a.min(b), a.max(b)), self.now + time);
        }
    }

    /// Some of what it has just sent never leaves, unless it has left in good order.
    fn kill(&mut self, id: Id) {
        self.processes[id].is_alive = false;
        if self.processes[id].protocol.role() == Role::Removed {
            return;
        }
        for &Reverse((_, index)) in &self.queue {
            if let Some(Event::Deliver(to, envelope)) = &self.events[index]
                && envelope.from == id
                && self.random.bool()
            {
                self.events[index] = Some(Event::Lost(*to, id));
            }
        }
    }

    /// The new process learns of a generation from any living member.
    fn restart(&mut self) {
        let is_free = |task: &usize| self.living().all(|(_, process)| process.task != *task);
        let free: Vec<usize> = (0..self.config.tasks).filter(is_free).collect();
        let members = self.living().filter(|(_, process)| process.protocol.role() == Role::Member);
        let known: Vec<_> = members.map(|(_, process)| process.protocol.generation().clone()).collect();
        let (Some(task), Some(generation)) = (self.random.choice(free), self.random.choice(known)) else {
            return;
        };
        // Starting takes longer than any message of its former life.
        let is_from_former_life = |event: &Event| match event {
            Event::Deliver(_, envelope) => self.processes[envelope.from].task == task,
            _ => false,
        };
        if !self.queue.iter().filter_map(|it| self.events[it.0.1].as_ref()).any(is_from_former_life) {
            self.spawn(task, generation, None);
        }
    }

    /// What the program does between two ticks.
    fn work(&mut self, id: Id) {
        let protocol = &self.processes[id].protocol;
        if protocol.is_waiting() || protocol.role() == Role::Removed {
            return;
        }
        let generation = protocol.generation().clone();
        if protocol.role() == Role::Newcomer || generation.members.len() < self.config.min_ranks {
            return self.start_waiting(id, Vec::new());
        }
        let members = &generation.members;
        let is_cut_off = |&a: &Id| self.is_frozen(a) || members.iter().any(|&b| self.is_cut(a, b));
        let dead: Vec<Id> = members.iter().copied().filter(|&it| !self.processes[it].is_alive).collect();
        let silent: Vec<Id> = members.iter().copied().filter(is_cut_off).collect();
        let protocols = members.iter().map(|&member| &self.processes[member].protocol);
        let has_ended = protocols.clone().any(|it| {
            it.generation().number > generation.number
                || (it.generation().number == generation.number && it.is_waiting())
        });
        let is_formed = protocols.clone().all(|it| it.generation().number == generation.number);

        if !dead.is_empty() || has_ended {
            self.start_waiting(id, dead);
        } else if !silent.is_empty() {
            if self.now - *self.processes[id].stuck_since.get_or_insert(self.now) >= PEER_TIMEOUT {
                self.start_waiting(id, silent);
            }
        } else if is_formed && members[0] == id {
            self.take_step(&generation);
        }
    }

    fn start_waiting(&mut self, id: Id, lost: Vec<Id>) {
        let (now, process) = (self.instant(), &mut self.processes[id]);
        let intent = Intent { step: process.step, leaves: process.is_preempted && process.step.is_some() };
        let suspects = lost.iter().copied().filter(|_| self.random.bool()).collect();
        process.protocol.start_waiting(intent, lost, suspects, now);
    }

    /// All get the first rank's state, take a step and commit it.
    fn take_step(&mut self, generation: &Generation<Id>) {
        let step = 1 + self.processes[generation.members[0]].step.expect("the first rank has the state");
        assert!(step > generation.step, "step {step} is taken again in {generation:?}");
        for (id, process) in self.living().filter(|(id, _)| !generation.members.contains(id)) {
            assert!(process.step < Some(step), "two groups go on: {generation:?}, and that of process {id}");
        }
        for &member in &generation.members {
            self.processes[member].step = Some(step);
            self.processes[member].stuck_since = None;
        }
        self.last_step_at = self.now;
        let wants_change =
            |&id: &Id| self.processes[id].is_preempted || self.processes[id].protocol.has_newcomers();
        if generation.members.iter().any(wants_change) {
            self.start_waiting(generation.members[0], Vec::new());
        }
    }

    fn check_agreement(&self, id: Id) {
        let learned = self.processes[id].protocol.generation();
        let members = self.living().filter(|(_, process)| process.protocol.role() == Role::Member);
        for known in members.map(|(_, process)| process.protocol.generation()) {
            let is_member = self.processes[id].protocol.role() == Role::Member;
            assert!(
                !is_member || known.number != learned.number || known == learned,
                "{known:?} or {learned:?}"
            );
        }
    }
}
