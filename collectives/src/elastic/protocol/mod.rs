//! How the processes of an elastic job agree on each generation, as a state machine with no socket or clock.
//!
//! The *leader* is the first member that is not lost. It polls the other members and the newcomers, and makes
//! a [`proposal`] of those that answer. The members then decide it by Paxos, in a [`round`]. So it does no
//! harm if two believe that they lead, or if the leader is lost half way. Under `tfwire run` the launcher
//! decides instead, as the job's *arbiter*, and no majority is needed.

mod message;
mod proposal;
mod round;
#[cfg(test)]
mod simulator;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use self::message::{Ballot, Message, Status};
pub(crate) use self::message::{Envelope, Generation, Intent};
use self::round::Round;

/// How often a request is repeated, and a round that came to nothing is tried again.
pub(crate) const RETRY: Duration = Duration::from_millis(500);
/// A member starts a round itself after this time for each rank before it, in case the leader cannot win one.
const TAKEOVER: Duration = Duration::from_secs(3);
/// A newcomer that has found every member unreachable this often gives up. A new process can search again.
const MOST_FAILED_SWEEPS: u32 = 20;

#[derive(Clone, Copy)]
pub(crate) struct Config {
    /// This process's place in the launcher's list.
    pub(crate) task: usize,
    /// The length of that list. No two processes that run at one time have the same place.
    pub(crate) tasks: usize,
    pub(crate) min_ranks: usize,
    pub(crate) has_arbiter: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    Newcomer,
    Member,
    /// It has left, the others have gone on without it, or it has given up on joining. That is final.
    Removed,
}

pub(crate) enum Action<M> {
    /// The network [reports](Protocol::lost) a process that it cannot reach.
    Send(M, Envelope<M>),
    /// To the arbiter, whose decision is then [learned](Protocol::learn).
    Propose { generation: Generation<M>, voters: Vec<M> },
}

/// Why there is no next generation yet.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum WaitReason<M> {
    /// They are alive, and still at work.
    Awaited(Vec<M>),
    /// They cannot be reached, and might go on by themselves.
    NoQuorum(Vec<M>),
    /// Only these many are there.
    TooFew(usize),
    NoState,
}

/// After any of its methods, do its [actions](Self::take_actions). While it [waits](Self::is_waiting), call
/// [`tick`](Self::tick) too.
pub(crate) struct Protocol<M> {
    own: M,
    config: Config,
    role: Role,
    generation: Generation<M>,
    /// While this process waits for the next generation.
    status: Option<Status<M>>,
    /// The members that are not asked, since their connections have failed.
    suspects: BTreeSet<M>,
    /// Whether to try them again at the next retry.
    retries_suspects: bool,
    /// Those that have asked this member to let them in, oldest first.
    newcomers: Vec<M>,
    failed_sweeps: u32,
    wait_reason: Option<WaitReason<M>>,

    promised: Ballot,
    accepted: Option<(Ballot, Generation<M>)>,
    round: Option<Round<M>>,
    rounds: u64,

    now: Instant,
    retry_at: Instant,
    takeover_at: Instant,
    /// What this process has sent to itself.
    loopback: VecDeque<Envelope<M>>,
    actions: Vec<Action<M>>,
}

impl<M: Clone + Ord> Protocol<M> {
    /// It is a newcomer unless it is in `generation`.
    pub(crate) fn new(own: M, config: Config, generation: Generation<M>, now: Instant) -> Self {
        Self {
            role: if generation.members.contains(&own) { Role::Member } else { Role::Newcomer },
            own,
            config,
            generation,
            status: None,
            suspects: BTreeSet::new(),
            retries_suspects: false,
            newcomers: Vec::new(),
            failed_sweeps: 0,
            wait_reason: None,
            promised: Ballot::default(),
            accepted: None,
            round: None,
            rounds: 0,
            now,
            retry_at: now,
            takeover_at: now,
            loopback: VecDeque::new(),
            actions: Vec::new(),
        }
    }

    pub(crate) fn role(&self) -> Role {
        self.role
    }

    /// The latest that this process knows of.
    pub(crate) fn generation(&self) -> &Generation<M> {
        &self.generation
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.status.is_some()
    }

    /// Only the first rank says so, since it will lead.
    pub(crate) fn has_newcomers(&self) -> bool {
        !self.newcomers.is_empty() && self.rank() == Some(0)
    }

    pub(crate) fn wait_reason(&self) -> WaitReason<M> {
        match (&self.wait_reason, &self.round) {
            (Some(wait_reason), _) => wait_reason.clone(),
            (None, Some(round)) => WaitReason::Awaited(round.awaited()),
            _ if self.role == Role::Member && self.generation.members.len() < self.config.min_ranks => {
                WaitReason::TooFew(self.generation.members.len())
            }
            _ => WaitReason::Awaited(self.leader().into_iter().cloned().collect()),
        }
    }

    pub(crate) fn take_actions(&mut self) -> Vec<Action<M>> {
        std::mem::take(&mut self.actions)
    }

    /// This process has stopped working, and waits for the next generation.
    ///
    /// The loss of the members in `lost` has ended its group. Those in `suspects` are not worth asking.
    pub(crate) fn start_waiting(&mut self, intent: Intent, lost: Vec<M>, suspects: Vec<M>, now: Instant) {
        if self.role == Role::Removed || self.is_waiting() {
            return;
        }
        self.status = Some(Status { intent, task: self.config.task, lost });
        self.suspects = suspects.into_iter().filter(|member| *member != self.own).collect();
        self.now = now;
        self.retry_at = now;
        self.postpone_takeover();
        self.advance();
    }

    pub(crate) fn tick(&mut self, now: Instant) {
        self.now = now;
        self.advance();
    }

    pub(crate) fn handle(&mut self, envelope: Envelope<M>) {
        self.dispatch(envelope);
        self.advance();
    }

    /// A connection to a process has failed.
    pub(crate) fn lost(&mut self, process: &M) {
        self.newcomers.retain(|newcomer| newcomer != process);
        // A suspicion from the time of work may be hours old when it counts. The group's end says more.
        if !self.is_waiting() {
            return;
        }
        if self.leader() == Some(process) && !self.retries_suspects {
            self.retry_at = self.now;
        }
        if self.generation.members.contains(process) {
            self.suspects.insert(process.clone());
        }
        self.remove_from_round(process);
        self.advance();
    }

    /// A generation has been decided.
    pub(crate) fn learn(&mut self, generation: Generation<M>) {
        if generation.number <= self.generation.number {
            return;
        }
        let is_included = generation.members.contains(&self.own);
        self.role = match self.role {
            Role::Newcomer if !is_included => Role::Newcomer,
            Role::Newcomer | Role::Member if is_included => Role::Member,
            _ => Role::Removed,
        };
        if self.role != Role::Newcomer {
            self.status = None;
        }
        self.newcomers.retain(|newcomer| !generation.members.contains(newcomer));
        self.generation = generation;
        self.suspects.clear();
        self.retries_suspects = false;
        self.failed_sweeps = 0;
        self.wait_reason = None;
        self.promised = Ballot::default();
        self.accepted = None;
        self.round = None;
        self.retry_at = self.now;
    }

    fn rank(&self) -> Option<usize> {
        self.generation.members.iter().position(|member| *member == self.own)
    }

    fn leader(&self) -> Option<&M> {
        self.generation.members.iter().find(|member| !self.suspects.contains(member))
    }

    fn postpone_takeover(&mut self) {
        self.takeover_at = self.now + TAKEOVER * self.rank().unwrap_or(1) as u32;
    }

    fn dispatch(&mut self, Envelope { from, generation, message }: Envelope<M>) {
        match message {
            Message::Decided(decided) => self.learn(decided),
            // A newcomer has no vote, so it need not be up to date.
            Message::Poll(round) if self.role == Role::Newcomer => self.answer_poll(from, generation, round),
            _ if generation < self.generation.number => {
                self.send(from, Message::Decided(self.generation.clone()));
            }
            _ if generation > self.generation.number => self.send(from, Message::Ready),
            _ if self.role != Role::Member => {}
            Message::Join => self.add_newcomer(from),
            Message::Ready => self.repeat_request(&from),
            Message::Poll(round) => self.answer_poll(from, generation, round),
            Message::Prepare(ballot) | Message::Accept(ballot, _) if ballot < self.promised => {
                self.send(from, Message::Reject(self.promised));
            }
            Message::Prepare(ballot) => {
                self.promised = ballot;
                self.send(from, Message::Promise(ballot, self.accepted.clone()));
            }
            Message::Accept(ballot, proposal) => {
                self.promised = ballot;
                self.accepted = Some((ballot, proposal));
                self.send(from, Message::Accepted(ballot));
            }
            answer => self.take_answer(from, answer),
        }
    }

    fn add_newcomer(&mut self, newcomer: M) {
        if !self.newcomers.contains(&newcomer) && !self.generation.members.contains(&newcomer) {
            self.newcomers.push(newcomer);
        }
    }

    /// One that is still at work stays silent, and is asked again.
    fn answer_poll(&mut self, leader: M, generation: u64, round: u64) {
        if let Some(status) = self.status.clone() {
            let message = Message::Status(round, status);
            self.post(leader, Envelope { from: self.own.clone(), generation, message });
        }
    }

    fn advance(&mut self) {
        loop {
            if let Some(envelope) = self.loopback.pop_front() {
                self.dispatch(envelope);
            } else if self.is_waiting() && self.now >= self.retry_at {
                self.retry();
            } else {
                return;
            }
        }
    }

    fn retry(&mut self) {
        self.retry_at = self.now + RETRY;
        if std::mem::take(&mut self.retries_suspects) {
            self.suspects.clear();
        }
        if self.role == Role::Newcomer {
            return self.ask_to_join();
        }
        if let Some(round) = &self.round {
            return round.awaited().iter().for_each(|process| self.repeat_request(process));
        }
        match self.leader().cloned() {
            Some(leader) if leader != self.own && self.now < self.takeover_at => {
                self.send(leader, Message::Ready);
            }
            _ => self.start_round(),
        }
    }

    fn ask_to_join(&mut self) {
        let Some(leader) = self.leader().cloned() else {
            self.wait_reason = Some(WaitReason::NoQuorum(self.generation.members.clone()));
            self.retries_suspects = true;
            self.failed_sweeps += 1;
            if self.failed_sweeps == MOST_FAILED_SWEEPS {
                self.role = Role::Removed;
                self.status = None;
            }
            return;
        };
        self.send(leader, Message::Join);
        // Only the first rank lets it in while all goes well, so that must not stay under suspicion.
        if self.now >= self.takeover_at {
            self.postpone_takeover();
            self.wait_reason = None;
            self.retries_suspects = !self.suspects.is_empty();
        }
    }

    fn send(&mut self, to: M, message: Message<M>) {
        self.post(to, Envelope { from: self.own.clone(), generation: self.generation.number, message });
    }

    fn post(&mut self, to: M, envelope: Envelope<M>) {
        if to == self.own {
            self.loopback.push_back(envelope);
        } else {
            self.actions.push(Action::Send(to, envelope));
        }
    }
}
