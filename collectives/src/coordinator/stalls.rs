//! Calls that wait for too long: who is missing, and whether anyone can still come.

use std::mem;
use std::time::{Duration, Instant};

use tfwire::{Code, Result, Settings};

use super::Coordinator;
use crate::Rank;
use crate::member::enumerate;
use crate::network::control::Response;

/// Time for another thread of a blocked rank to start what the others wait for.
pub(crate) const BLOCKED_DEADLOCK: Duration = Duration::from_secs(5);

/// How long ranks may wait for each other. Zero is for ever.
#[derive(Clone, Copy)]
pub(crate) struct Timeouts {
    pub(crate) warning: Duration,
    pub(crate) stall: Duration,
    pub(crate) deadlock: Duration,
}

impl From<&Settings> for Timeouts {
    fn from(settings: &Settings) -> Self {
        Self {
            warning: settings.stall_warning,
            stall: settings.stall_timeout,
            deadlock: settings.deadlock_timeout,
        }
    }
}

pub(crate) fn has_passed(limit: Duration, waited: Duration) -> bool {
    !limit.is_zero() && waited >= limit
}

impl Coordinator {
    /// Whether [`check_stalls`](Self::check_stalls) could find anything.
    pub(crate) fn is_waiting(&self) -> bool {
        !self.waiting.is_empty() || self.joined.iter().any(Option::is_some)
    }

    /// Says whether it has warned of a stall, or broken a deadlock. An error ends the group.
    ///
    /// `is_running` says whether the coordinator's own rank is in a collective.
    pub(crate) fn check_stalls(&mut self, now: Instant, is_running: bool) -> Result<bool> {
        if is_running {
            self.last_progress = now;
        }
        if !self.is_waiting() {
            return Ok(false);
        }
        if self.check_deadlock(now) {
            return Ok(true);
        }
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
        let is_over = has_passed(self.timeouts.stall, now - since);
        if callers.is_empty()
            || !(is_over || has_passed(self.timeouts.warning, now - since.max(self.last_warning)))
        {
            return Ok(false);
        }
        self.last_warning = now;
        let missing =
            self.names.list(ranks.filter(|&rank| !callers.contains(&rank) && self.joined[rank].is_none()));
        let stall = format!("{what} has waited {:.1} s for {missing}", (now - since).as_secs_f32());
        if is_over {
            // For good, or a latecomer's call would be matched with the others' next one.
            return Err(Code::DeadlineExceeded.because(format!("{stall} (TFWIRE_STALL_TIMEOUT)")));
        }
        callers.into_iter().for_each(|rank| self.respond(rank, Response::Warn(stall.clone())));
        Ok(true)
    }

    /// If every rank waits for something that another has not asked for, they disagree on names.
    fn check_deadlock(&mut self, now: Instant) -> bool {
        let signatures_of = |rank: Rank| self.waiting.values().flat_map(move |it| it.by_rank[rank].values());
        let active = (0..self.joined.len()).filter(|&rank| self.joined[rank].is_none());
        if active.clone().any(|rank| signatures_of(rank).next().is_none()) {
            return false;
        }
        let mut limit = self.timeouts.deadlock;
        if active.clone().all(|rank| signatures_of(rank).any(|signature| signature.is_blocking)) {
            limit = limit.min(BLOCKED_DEADLOCK);
        }
        if !has_passed(limit, now - self.last_progress) {
            return false;
        }
        let names_of = |rank| enumerate(signatures_of(rank).map(|signature| signature.label()).collect());
        let difference = self.names.contrast(active.map(|rank| (rank, names_of(rank))));
        let source = if limit < self.timeouts.deadlock {
            "the limit for eager calls; see TFWIRE_DEADLOCK_TIMEOUT"
        } else {
            "TFWIRE_DEADLOCK_TIMEOUT"
        };
        let cause = Code::FailedPrecondition.because(format!(
            "the ranks disagree about names, and all have waited {limit:?} ({source}): {difference}"
        ));
        self.names_by_id.clear();
        for waiting in mem::take(&mut self.waiting).into_values() {
            for (rank, signatures) in waiting.by_rank.into_iter().enumerate() {
                signatures.into_iter().for_each(|(id, _)| self.refuse(rank, id, cause.clone()));
            }
        }
        true
    }
}
