//! One rank's part in a group, as a state machine with no socket, thread or clock.
//!
//! The group goes through numbered *views*. In a direct one a collective starts at once. Its messages carry a
//! hash of its name, how often that name has occurred, and its signature, so they match only if the ranks
//! agree, and no [schedule](crate::schedule) finishes before all have. In a coordinated view each is first
//! matched by the [coordinator](crate::coordinator), which knows what to do about everything else: a
//! mismatch, a join, a cancel or a long wait. [`views`] has the way from one to the other, and [`ending`] the
//! way out.

mod clock;
mod ending;
mod history;
mod launches;
mod report;
#[cfg(test)]
mod simulator;
mod stalls;
#[cfg(test)]
mod tests;
mod views;

use std::collections::BTreeMap;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};
use tfwire::{Code, Error, Pool, Result};

use self::clock::Clock;
use self::ending::Ending;
pub(crate) use self::history::Entry;
use self::history::{History, Status};
use self::report::Reporting;
pub(crate) use self::stalls::{TICK, Waits};
use self::views::Mode;
pub(crate) use self::views::is_direct;

use crate::collective::Done;
use crate::coordinator::{Coordinator, Timeouts};
use crate::executor::{Attempt, CollectiveRef, Context, Event, Inbox};
use crate::member::Names;
use crate::monitor::{Monitor, Time};
use crate::network::control::{Control, Occurrence, Request, Response};
use crate::network::{Header, LastStart, Network, Token};
use crate::schedule::Planner;
use crate::schedule::topology::Topology;
use crate::{Collective, CollectiveId, Outcome, Rank, gpu};

/// After any of its methods, call [`flush`](Self::flush). While it [is busy](Self::is_busy), call
/// [`tick`](Self::tick) too. It must not be dropped until it is no longer busy.
pub(crate) struct Protocol<N: Network> {
    pub(crate) network: N,
    rank: Rank,
    names: Names,
    timeouts: Timeouts,
    pool: Pool,
    planner: Planner,
    inbox: Inbox<N::Message>,
    /// The first rank's, until the group ends.
    coordinator: Option<Box<Coordinator>>,

    view: u64,
    mode: Mode,
    /// How many collectives of each name have been started in the latest direct view.
    occurrences: FxHashMap<u64, u64>,
    /// The collectives that may still get messages although their view, or the group, has ended.
    surviving: FxHashSet<u64>,
    /// Discarding them is a pass over the inbox, so it is done once for many events.
    has_stale_messages: bool,
    ending: Option<Ending>,

    pending: FxHashMap<CollectiveId, Box<Pending<N::Message>>>,
    started: u64,
    /// Those that are [`State::Queued`], and some that no longer are.
    queue: Vec<CollectiveId>,
    requests: Vec<Request>,
    completions: Vec<Completion>,
    /// For the GPU's thread, in the coordinator's order.
    pub(crate) launched: Vec<gpu::Job>,

    clock: Clock,
    monitor: Monitor,
    history: History,
    reporting: Reporting,

    /// The time of the last tick. It is coarse, and costs the collectives nothing.
    now: Instant,
    last_data: Instant,
    last_response: Instant,
    last_warning: Instant,
}

struct Pending<M> {
    collective: Collective,
    /// Gone if it has failed already, and only its memory is left, in quarantine.
    done: Option<Done>,
    state: State,
    /// While it is running or stopping.
    attempt: Option<Box<Attempt<M>>>,
    /// What it fails with, if it turns out that a rank has not started it.
    cancel: Option<Error>,
    last_progress: Instant,
    start: Time,
    last_start: LastStart,
}

enum State {
    /// It waits for the view to change.
    Queued,
    /// It waits for the coordinator.
    AwaitingMatch,
    /// With its occurrence, if it was started directly.
    Running(Option<Occurrence>),
    /// The GPU's thread has it, and alone can end it.
    Launched,
    /// It waits for its transfers to end. Then it fails so, or is queued again.
    Stopping(Option<Error>),
}

/// A collective that has ended, for the caller to announce once it holds no lock.
pub(crate) struct Completion {
    /// Dropping it gives its input back.
    collective: Option<Collective>,
    done: Option<Done>,
    result: Result<Outcome>,
}

impl Completion {
    pub(crate) fn announce(self) {
        let Self { collective, done, result } = self;
        // A destructor of the caller's may panic.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(collective)));
        if let Some(mut done) = done {
            done.complete(result);
        }
    }
}

/// What a rank knows of its group from the start.
pub(crate) struct Setup {
    pub(crate) rank: Rank,
    pub(crate) names: Names,
    pub(crate) topology: Topology,
    pub(crate) timeouts: Timeouts,
    pub(crate) pool: Pool,
    pub(crate) monitor: Monitor,
}

impl<N: Network> Protocol<N> {
    pub(crate) fn new(
        Setup { rank, names, topology, timeouts, pool, monitor }: Setup,
        network: N,
        now: Instant,
    ) -> Self {
        Self {
            coordinator: (rank == 0).then(|| Box::new(Coordinator::new(names.clone(), timeouts, now))),
            network,
            rank,
            names,
            timeouts,
            pool,
            planner: Planner::new(topology, rank),
            inbox: Inbox::new(),
            view: 0,
            mode: Mode::Coordinated,
            occurrences: FxHashMap::default(),
            surviving: FxHashSet::default(),
            has_stale_messages: false,
            ending: None,
            pending: FxHashMap::default(),
            started: 0,
            queue: Vec::new(),
            requests: vec![Request::Drained],
            completions: Vec::new(),
            launched: Vec::new(),
            clock: Clock::default(),
            monitor,
            history: History::default(),
            reporting: Reporting::default(),
            now,
            last_data: now,
            last_response: now,
            last_warning: now,
        }
    }

    /// Connects the coordinator with every rank, so that no loss goes unnoticed.
    pub(crate) fn open(&mut self) {
        let watched = if self.rank == 0 { 1..self.names.len() } else { 0..1 };
        watched.for_each(|other| self.network.connect(other));
    }

    /// The id of the next collective.
    pub(crate) fn next_id(&self) -> CollectiveId {
        CollectiveId(self.started)
    }

    pub(crate) fn start(&mut self, collective: Collective, done: Done) {
        let id = self.next_id();
        self.started += 1;
        if self.pending.is_empty() {
            self.last_data = self.now;
        }
        let start = self.network.now();
        let pending = Pending {
            collective,
            done: Some(done),
            state: State::Queued,
            attempt: None,
            cancel: None,
            last_progress: self.now,
            start,
            last_start: self.clock.stamp(start, self.rank),
        };
        self.pending.insert(id, Box::new(pending));
        self.dispatch(id);
    }

    pub(crate) fn data(&mut self, from: Rank, header: Header, last_start: LastStart, message: N::Message) {
        if self.may_want(&header)
            && let Some((token, message)) = self.inbox.deliver(from, header, last_start, message)
        {
            if let Some(pending) = self.pending.get_mut(&token.id) {
                pending.last_start.merge(last_start);
            }
            self.resume(token, Event::Arrived(message));
        }
    }

    pub(crate) fn sent(&mut self, token: Token) {
        self.resume(token, Event::Sent);
    }

    pub(crate) fn fetched(&mut self, token: Token, result: Result<()>) {
        self.resume(token, Event::Fetched(result));
    }

    pub(crate) fn control(&mut self, from: Rank, control: Control) {
        match control {
            Control::Requests { view, requests } => {
                if let Some(coordinator) = &mut self.coordinator {
                    coordinator.handle(from, view, requests, self.now);
                }
            }
            Control::Responses(responses) => {
                self.sync_clock();
                responses.into_iter().for_each(|it| self.handle_response(it));
            }
            Control::Ending { cause, running, lost } => {
                self.end(cause);
                self.note_lost(&lost);
                self.peer_ends(from, running);
            }
            Control::Ping(sent) => self.answer_ping(from, sent),
            Control::Pong { sent, answered } => self.take_pong(sent, answered),
            Control::AskHistory => self.send_history(from),
            Control::History(entries) => self.take_history(from, entries),
        }
    }

    /// Sends what the events since the last call add up to.
    pub(crate) fn flush(&mut self) {
        loop {
            self.finish_draining();
            self.send_requests();
            if !self.send_responses() {
                break;
            }
        }
        if self.has_stale_messages {
            self.discard_stale_messages();
        }
        self.announce_ending();
        self.advance_report();
    }

    pub(crate) fn take_completions(&mut self) -> impl Iterator<Item = Completion> {
        let ready = if self.reporting.delays_completions() { 0 } else { self.completions.len() };
        self.completions.drain(..ready)
    }

    pub(crate) fn is_busy(&self) -> bool {
        !self.pending.is_empty()
            || self.reporting.is_gathering()
            || self.coordinator.as_ref().is_some_and(|it| it.is_waiting())
    }

    fn send_requests(&mut self) {
        if !self.requests.is_empty() {
            let control = Control::Requests { view: self.view, requests: mem::take(&mut self.requests) };
            if self.rank == 0 { self.control(0, control) } else { self.network.send_control(0, control) }
        }
    }

    /// Says whether this rank got any itself.
    fn send_responses(&mut self) -> bool {
        let Some(coordinator) = &mut self.coordinator else { return false };
        let responses = coordinator.take_responses();
        !responses.is_empty() && self.distribute(responses)
    }

    fn distribute(&mut self, mut responses: BTreeMap<Rank, Vec<Response>>) -> bool {
        let own = responses.remove(&0);
        for (rank, responses) in responses {
            self.network.send_control(rank, Control::Responses(responses));
        }
        let Some(own) = own else { return false };
        self.control(0, Control::Responses(own));
        true
    }

    fn run(&mut self, id: CollectiveId, header: Header, occurrence: Option<Occurrence>, absent: &[Rank]) {
        let narrowed =
            (!absent.is_empty()).then(|| Planner::new(self.planner.topology.without(absent), self.rank));
        let Some(pending) = self.pending.get_mut(&id) else { return };
        pending.state = State::Running(occurrence);
        // The clock may have been set since it was started.
        pending.last_start = self.clock.stamp(pending.start, self.rank);
        pending.attempt = Some(Box::new(Attempt::new(header, narrowed.map(Box::new))));
        self.step(id, |attempt, target, planner, cx| attempt.start(target, planner, cx));
    }

    fn resume(&mut self, token: Token, event: Event<N::Message>) {
        self.last_data = self.now;
        self.step(token.id, |attempt, target, planner, cx| {
            attempt.handle((token, event), target, planner, cx)
        });
    }

    /// Lets a collective's attempt go on, and handles the result.
    fn step(
        &mut self,
        id: CollectiveId,
        action: impl FnOnce(
            &mut Attempt<N::Message>,
            CollectiveRef<'_>,
            &mut Planner,
            &mut Context<'_, N>,
        ) -> Result<()>,
    ) {
        let Self { network, inbox, pool, ending, names, planner, .. } = self;
        let Some(pending) = self.pending.get_mut(&id) else { return };
        let Pending { collective, attempt: Some(attempt), state, last_progress, last_start, .. } =
            &mut **pending
        else {
            return;
        };
        *last_progress = self.now;
        let check_sender = |rank, header| ending.as_ref().map_or(Ok(()), |it| it.check_sender(rank, header));
        let mut cx = Context { network, inbox, pool, last_start, check_sender: &check_sender };
        match (action(attempt, CollectiveRef { id, collective, names }, planner, &mut cx), state) {
            (_, State::Stopping(_)) => self.finish_stopping(id),
            (Err(mut cause), _) => {
                let own_name = &names.0[self.rank];
                if cause.code == Code::ResourceExhausted && !cause.message.starts_with(own_name) {
                    cause.message = format!("{own_name} has hit a limit: {cause}");
                }
                // The others count on this rank's part.
                self.end(cause);
                self.fail(id);
            }
            (Ok(()), _) if attempt.is_finished() => self.complete(id),
            (Ok(()), _) => {}
        }
    }

    /// Stops a running collective. Once its transfers have ended it fails with `error`, or else starts again.
    fn stop(&mut self, id: CollectiveId, error: Option<Error>) {
        let Some(pending) = self.pending.get_mut(&id) else { return };
        if let Some(attempt) = &mut pending.attempt {
            attempt.stop(&mut self.inbox);
            self.surviving.remove(&attempt.header.collective);
            // Memory that is owned can wait in quarantine, where a frozen peer delays nobody.
            if let Some(error) = &error
                && attempt.has_transfers()
                && !pending.collective.is_borrowed
            {
                let done = pending.done.take();
                self.completions.push(Completion { collective: None, done, result: Err(error.clone()) });
            }
        }
        (pending.state, pending.last_progress) = (State::Stopping(error), self.now);
        self.finish_stopping(id);
    }

    fn finish_stopping(&mut self, id: CollectiveId) {
        let Some(pending) = self.pending.get_mut(&id) else { return };
        if pending.attempt.as_ref().is_some_and(|attempt| attempt.has_transfers()) {
            return;
        }
        pending.attempt = None;
        self.mode.forget(id);
        match mem::replace(&mut pending.state, State::Queued) {
            State::Stopping(Some(error)) => self.complete_with(id, Err(error)),
            _ => self.dispatch(id),
        }
    }

    fn complete(&mut self, id: CollectiveId) {
        let Some(mut attempt) = self.pending.get_mut(&id).and_then(|pending| pending.attempt.take()) else {
            return;
        };
        self.surviving.remove(&attempt.header.collective);
        self.mode.forget(id);
        self.complete_with(id, attempt.take_result());
    }

    /// Ends a collective that has no attempt.
    fn complete_with(&mut self, id: CollectiveId, result: Result<Outcome>) {
        let Some(pending) = self.pending.remove(&id) else { return };
        let timing = self.timing(&pending);
        let Pending { mut collective, done, .. } = *pending;
        // It is counted with the collective on a GPU that it serves.
        if collective.matched.is_some() {
            return self.completions.push(Completion { collective: Some(collective), done, result });
        }
        self.monitor.record(&collective.signature, timing, result.as_ref().err());
        let status = match &result {
            Ok(_) => Status::Done,
            Err(error) if self.end_cause().is_some_and(|cause| cause.code == error.code) => Status::Failed,
            Err(_) => Status::Refused,
        };
        self.history.add(Entry { id, signature: collective.take_signature(), status });
        self.completions.push(Completion { collective: Some(collective), done, result });
    }

    /// The collectives in a state, oldest first.
    fn ids(&self, is_wanted: impl Fn(&State) -> bool) -> Vec<CollectiveId> {
        let mut ids: Vec<_> =
            self.pending.iter().filter(|(_, it)| is_wanted(&it.state)).map(|(&id, _)| id).collect();
        ids.sort_unstable();
        ids
    }
}
