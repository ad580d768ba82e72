//! How a collective starts in each kind of view, and how the group goes from one to the other.
//!
//! ```text
//! rank                     coordinator
//! Coordinate      ->
//!                 <- View, to all       Nobody starts anything more directly.
//! Probe           ->, and on to all     For each collective that is running.
//! Invalidate      ->, and on to all     From a rank that has not started it, or not alike. Then nobody has
//!                                       finished it either, so all stop it. Any other runs to its end.
//! Match, Drained  ->                    For all that was stopped or has been started since, in order.
//!                 <- Run, Launch, Refuse, Joined
//!                 <- View, to all       Once all have drained, and nothing waits.
//! ```

use std::mem;

use rustc_hash::{FxHashMap, FxHashSet};
use tfwire::{Code, Error};

use super::{Protocol, State};
use crate::collective::agreement;
use crate::network::control::{Occurrence, Request, Response};
use crate::network::{Header, Network};
use crate::{CollectiveId, Outcome, Rank};

/// A view is ended when it has seen this many names, so that names which never come back take no memory.
const MOST_NAMES: usize = 8192;

/// The first view is coordinated, since a rank may form the group long after the others.
pub(crate) fn is_direct(view: u64) -> bool {
    view % 2 == 1
}

pub(super) enum Mode {
    Direct,
    /// The view is direct, and this rank has asked for its end.
    Leaving,
    /// The view is coordinated, but these are left from the one before.
    Draining {
        ids: FxHashSet<CollectiveId>,
        by_occurrence: FxHashMap<Occurrence, CollectiveId>,
    },
    Coordinated,
}

impl Mode {
    /// Notes that an attempt is over.
    pub(super) fn forget(&mut self, id: CollectiveId) {
        if let Self::Draining { ids, .. } = self {
            ids.remove(&id);
        }
    }

    fn collective_at(&self, occurrence: Occurrence) -> Option<CollectiveId> {
        match self {
            Self::Draining { ids, by_occurrence } => {
                by_occurrence.get(&occurrence).copied().filter(|id| ids.contains(id))
            }
            _ => None,
        }
    }
}

impl<N: Network> Protocol<N> {
    /// Has a collective fail soon with `cause`, unless every rank has started it.
    pub(crate) fn cancel(&mut self, id: CollectiveId, cause: Error) {
        let Some(pending) = self.pending.get_mut(&id).filter(|pending| pending.cancel.is_none()) else {
            return;
        };
        pending.cancel = Some(cause.clone());
        match pending.state {
            State::Queued => self.complete_with(id, Err(cause)),
            State::AwaitingMatch => self.requests.push(Request::Withdraw(id)),
            State::Running(Some(_)) => self.leave_direct_view(),
            State::Running(None) | State::Launched | State::Stopping(_) => {}
        }
    }

    /// Starts a queued collective in the way of the view, or leaves it queued for the next.
    pub(super) fn dispatch(&mut self, id: CollectiveId) {
        let Some(pending) = self.pending.get_mut(&id).filter(|it| matches!(it.state, State::Queued)) else {
            return;
        };
        if let Some(cause) = pending.cancel.take() {
            return self.complete_with(id, Err(cause));
        }
        if self.ending.is_some() {
            return self.fail(id);
        }
        if let Some(matched) = &pending.collective.matched {
            let (header, absent) = (matched.header, matched.absent.clone());
            return self.run(id, header, None, &absent);
        }
        let signature = &pending.collective.signature;
        match self.mode {
            Mode::Direct if agreement::may_start_directly(signature, self.names.len()) => {
                let name = signature.name_hash();
                let count = self.occurrences.entry(name).or_default();
                let occurrence = Occurrence { name, number: *count };
                *count += 1;
                let header =
                    Header { view: self.view, collective: signature.match_hash(occurrence), message_id: 0 };
                self.run(id, header, Some(occurrence), &[]);
                if self.occurrences.len() > MOST_NAMES + 2 * self.pending.len() {
                    self.leave_direct_view();
                }
            }
            Mode::Coordinated => {
                self.requests.push(Request::Match(id, signature.clone()));
                (pending.state, pending.last_progress) = (State::AwaitingMatch, self.now);
            }
            _ => {
                self.queue.push(id);
                self.leave_direct_view();
            }
        }
    }

    pub(super) fn leave_direct_view(&mut self) {
        if let Mode::Direct = self.mode {
            self.mode = Mode::Leaving;
            self.requests.push(Request::Coordinate);
        }
    }

    pub(super) fn handle_response(&mut self, response: Response) {
        self.last_response = self.now;
        match response {
            Response::Refuse(id, cause) => self.refused(id, cause),
            Response::Joined { id, last, missed } => self.joined(id, last, missed),
            Response::Warn(stall) => tracing::warn!("{stall}"),
            Response::Run { id, .. } | Response::Launch(id, _) if self.ending.is_some() => self.fail(id),
            _ if self.ending.is_some() => {}
            Response::Run { id, number, absent } if self.is_awaiting_match(id) => {
                self.run(id, Header { view: self.view, collective: number, message_id: 0 }, None, &absent);
            }
            Response::Launch(id, launch) if self.is_awaiting_match(id) => self.launch(id, launch),
            Response::Run { .. } | Response::Launch(..) => {}
            Response::View => {
                // They belong to the view that has ended.
                self.requests.clear();
                self.view += 1;
                if is_direct(self.view) { self.enter_direct_view() } else { self.start_draining() }
            }
            Response::Probe(occurrence, collective) if self.contradicts(occurrence, collective) => {
                self.requests.push(Request::Invalidate(occurrence));
            }
            Response::Probe(..) => {}
            Response::Invalidate(occurrence) => self.invalidate(occurrence),
        }
    }

    /// Whether a message may be for a collective that runs here, or will.
    pub(super) fn may_want(&self, header: &Header) -> bool {
        may_want(header, self.view, self.ending.is_some(), &self.surviving)
    }

    pub(super) fn discard_stale_messages(&mut self) {
        self.inbox.retain(|header| may_want(header, self.view, self.ending.is_some(), &self.surviving));
        self.has_stale_messages = false;
    }

    fn enter_direct_view(&mut self) {
        self.mode = Mode::Direct;
        self.occurrences.clear();
        self.last_data = self.now;
        // The coordinator has dropped what it has not answered.
        for id in self.ids(|state| matches!(state, State::AwaitingMatch)) {
            self.pending.get_mut(&id).expect("it was just listed").state = State::Queued;
            self.dispatch(id);
        }
    }

    fn start_draining(&mut self) {
        let (mut ids, mut by_occurrence) = (FxHashSet::default(), FxHashMap::default());
        for (&id, pending) in &self.pending {
            if let (State::Running(Some(occurrence)), Some(attempt)) = (&pending.state, &pending.attempt) {
                self.requests.push(Request::Probe(*occurrence, attempt.header.collective));
                self.surviving.insert(attempt.header.collective);
                ids.insert(id);
                by_occurrence.insert(*occurrence, id);
            }
        }
        self.mode = Mode::Draining { ids, by_occurrence };
        self.has_stale_messages = true;
    }

    /// Whether this rank knows that not all have started `collective` at `occurrence`.
    fn contradicts(&self, occurrence: Occurrence, collective: u64) -> bool {
        let own = self.mode.collective_at(occurrence).and_then(|id| self.pending[&id].attempt.as_ref());
        match own {
            Some(attempt) => attempt.header.collective != collective,
            None => {
                self.occurrences.get(&occurrence.name).is_none_or(|&started| started <= occurrence.number)
            }
        }
    }

    fn invalidate(&mut self, occurrence: Occurrence) {
        if let Some(id) = self.mode.collective_at(occurrence) {
            self.has_stale_messages = true;
            self.stop(id, None);
        }
    }

    pub(super) fn finish_draining(&mut self) {
        if matches!(&self.mode, Mode::Draining { ids, .. } if ids.is_empty()) {
            self.mode = Mode::Coordinated;
            let mut queue = mem::take(&mut self.queue);
            queue.sort_unstable();
            queue.into_iter().for_each(|id| self.dispatch(id));
            self.requests.push(Request::Drained);
        }
    }

    fn is_awaiting_match(&self, id: CollectiveId) -> bool {
        self.pending.get(&id).is_some_and(|pending| matches!(pending.state, State::AwaitingMatch))
    }

    fn refused(&mut self, id: CollectiveId, cause: Error) {
        if self.is_awaiting_match(id) {
            let own_cause = self.pending[&id].cancel.clone().filter(|_| cause.code == Code::Cancelled);
            self.complete_with(id, Err(own_cause.unwrap_or(cause)));
        }
    }

    fn joined(&mut self, id: CollectiveId, last: Rank, missed: Vec<usize>) {
        if self.is_awaiting_match(id) {
            let outcome = self.pool.take(size_of::<i32>()).map(|mut data| {
                data.copy_from_slice(&(last as i32).to_ne_bytes());
                Outcome { data, shape: Vec::new(), counts: missed }
            });
            self.complete_with(id, outcome);
        }
    }
}

fn may_want(header: &Header, view: u64, has_ended: bool, surviving: &FxHashSet<u64>) -> bool {
    let is_over = has_ended || (is_direct(header.view) && header.view < view);
    !is_over || surviving.contains(&header.collective)
}
