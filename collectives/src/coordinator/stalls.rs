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
        !self.waiting.is_empty()
    }

    pub(crate) fn check_stalls(&mut self, now: Instant) {
        self.check_deadlock(now);
        let oldest = self.waiting.iter_mut().min_by_key(|(_, waiting)| waiting.since);
        let Some((name, waiting)) = oldest else { return };
        let waited = now - waiting.since;
        let is_over = has_passed(self.patience.stall, waited);
        if !is_over && !has_passed(self.patience.warning * (waiting.warnings + 1), waited) {
            return;
        }
        waiting.warnings += 1;
        let missing = self.names.list(waiting.missing(&self.joined));
        let stall = format!("{name:?} has waited {:.1} s for {missing}", waited.as_secs_f32());
        if is_over {
            // For good, or a latecomer's call would be matched with the others' next one.
            return self.end(Code::DeadlineExceeded.because(format!("{stall} (TFWIRE_STALL_TIMEOUT)")));
        }
        let callers = (0..self.joined.len()).filter(|&rank| !waiting.by_rank[rank].is_empty());
        self.verdicts.extend(callers.map(|rank| (rank, Verdict::Warn(stall.clone()))));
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
