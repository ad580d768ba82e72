//! Calls that wait for too long: who is missing, and whether anyone can still come.

use std::mem;
use std::time::{Duration, Instant};

use tfwire::{Code, Settings};

use super::Coordinator;
use crate::Rank;
use crate::member::enumerate;
use crate::message::Verdict;

/// Time for another thread of a blocked rank to start what the others wait for.
const BLOCKED_DEADLOCK: Duration = Duration::from_secs(5);

/// How long ranks may wait for each other. Zero is for ever.
#[derive(Clone, Copy)]
pub(crate) struct Patience {
    pub(crate) warning: Duration,
    pub(crate) stall: Duration,
    pub(crate) deadlock: Duration,
}

impl From<&Settings> for Patience {
    fn from(settings: &Settings) -> Self {
        Self {
            warning: settings.stall_warning,
            stall: settings.stall_timeout,
            deadlock: settings.deadlock_timeout,
        }
    }
}

fn has_passed(limit: Duration, waited: Duration) -> bool {
    !limit.is_zero() && waited >= limit
}

impl Coordinator {
    /// Whether [`check_stalls`](Self::check_stalls) could find anything.
    pub(crate) fn is_waiting(&self) -> bool {
        !self.has_ended && (!self.waiting.is_empty() || self.joined.iter().any(Option::is_some))
    }

    pub(crate) fn check_stalls(&mut self, now: Instant) {
        if !self.is_waiting() {
            return;
        }
        self.check_deadlock(now);
        let ranks = 0..self.joined.len();
        let (what, since, callers): (_, _, Vec<_>) = match self.waiting.iter().min_by_key(|it| it.1.since) {
            Some((name, it)) => (
                format!("{name:?}"),
                it.since,
                ranks.clone().filter(|&rank| !it.by_rank[rank].is_empty()).collect(),
            ),
            // For as long as the others do collectives, they are not late.
            None => (
                "join".into(),
                self.last_progress,
                ranks.clone().filter(|&rank| self.joined[rank].is_some()).collect(),
            ),
        };
        let is_over = has_passed(self.patience.stall, now - since);
        if callers.is_empty()
            || !(is_over || has_passed(self.patience.warning, now - since.max(self.last_warning)))
        {
            return;
        }
        self.last_warning = now;
        let missing =
            self.names.list(ranks.filter(|&rank| !callers.contains(&rank) && self.joined[rank].is_none()));
        let stall = format!("{what} has waited {:.1} s for {missing}", (now - since).as_secs_f32());
        if is_over {
            // For good, or a latecomer's call would be matched with the others' next one.
            return self.end(Code::DeadlineExceeded.because(format!("{stall} (TFWIRE_STALL_TIMEOUT)")));
        }
        self.verdicts.extend(callers.into_iter().map(|rank| (rank, Verdict::Warn(stall.clone()))));
    }

    /// If every rank waits for something that another has not asked for, they disagree on names.
    fn check_deadlock(&mut self, now: Instant) {
        let calls_of =
            |rank: Rank| self.waiting.values().flat_map(move |it| &it.by_rank[rank]).map(|it| &it.1);
        let active = (0..self.joined.len()).filter(|&rank| self.joined[rank].is_none());
        if !self.running.is_empty() || active.clone().any(|rank| calls_of(rank).next().is_none()) {
            return;
        }
        let mut limit = self.patience.deadlock;
        if active.clone().all(|rank| calls_of(rank).any(|call| call.is_blocking)) {
            limit = limit.min(BLOCKED_DEADLOCK);
        }
        if !has_passed(limit, now - self.last_progress) {
            return;
        }
        let names_of = |rank| enumerate(calls_of(rank).map(|call| format!("{:?}", call.name)).collect());
        let difference = self.names.contrast(active.map(|rank| (rank, names_of(rank))));
        let cause = Code::FailedPrecondition.because(format!(
            "the ranks disagree about names, and all have waited {limit:?} (TFWIRE_DEADLOCK_TIMEOUT): {difference}"
        ));
        for waiting in mem::take(&mut self.waiting).into_values() {
            for (rank, calls) in waiting.by_rank.into_iter().enumerate() {
                calls.into_iter().for_each(|(id, _)| self.refuse(rank, id, cause.clone()));
            }
        }
    }
}
