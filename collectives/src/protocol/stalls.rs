//! What a rank does about collectives that make no progress.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tfwire::{Code, Error};

use super::{Pending, Protocol, State};
use crate::coordinator::has_passed;
use crate::member::enumerate;
use crate::network::Network;
use crate::{CollectiveId, Operation};

/// How often [`Protocol::tick`] is due.
pub(crate) const TICK: Duration = Duration::from_millis(50);
/// The coordinator is called in when no data has moved for this long.
const QUIET: Duration = Duration::from_millis(150);
/// The same for one collective, while others keep the links busy.
const STARVED: Duration = Duration::from_secs(2);
/// The coordinator knows better who is late, so it gets this much time to say so first.
const COORDINATORS_LEAD: Duration = Duration::from_secs(2);
/// How long a peer may hold the caller's memory after a failure.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

/// A rank's collectives that the coordinator has not matched yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Waits {
    /// Quoted, as a list.
    pub(crate) names: String,
    pub(crate) is_blocking: bool,
    /// Changes whenever one is added.
    pub(crate) newest: CollectiveId,
}

impl<N: Network> Protocol<N> {
    /// Sets the time, for the first event after a spell without ticks.
    pub(crate) fn set_time(&mut self, now: Instant) {
        self.now = now;
    }

    pub(crate) fn tick(&mut self, now: Instant) {
        self.now = now;
        let direct = self.pending.values().filter(|pending| matches!(pending.state, State::Running(Some(_))));
        if let Some(oldest) = direct.map(|pending| pending.last_progress).min()
            && (now - self.last_data >= QUIET || now - oldest >= STARVED)
        {
            self.leave_direct_view();
        }
        let is_running =
            self.pending.values().any(|it| matches!(it.state, State::Running(_) | State::Launched));
        match self.coordinator.as_mut().map(|it| it.check_stalls(now, is_running)) {
            Some(Err(cause)) => self.end(cause),
            Some(Ok(true)) => self.report_stall(),
            Some(Ok(false)) | None => {}
        }
        self.check_stalls();
        self.reclaim_memory();
        // Until the first view has ended, the coordinator may not be there.
        if self.view > 0 {
            self.sync_clock();
        }
    }

    pub(crate) fn waits(&self) -> Option<Waits> {
        let ids = self.ids(|state| matches!(state, State::AwaitingMatch));
        let signatures = ids.iter().map(|id| &self.pending[id].collective.signature);
        Some(Waits {
            newest: *ids.last()?,
            is_blocking: signatures.clone().any(|signature| signature.is_blocking),
            names: enumerate(signatures.map(|signature| signature.label()).collect()),
        })
    }

    /// Cancels all that [`waits`](Self::waits).
    pub(crate) fn cancel_waits(&mut self, newest: CollectiveId, cause: &Error) {
        for id in
            self.ids(|state| matches!(state, State::AwaitingMatch)).into_iter().filter(|&id| id <= newest)
        {
            self.cancel(id, cause.clone());
        }
    }

    /// For what the coordinator cannot see: a collective that is stuck half way, or the coordinator itself.
    fn check_stalls(&mut self) {
        let since = |pending: &Pending<N::Message>| match pending.state {
            State::Running(_) | State::Stopping(None) => Some(pending.last_progress),
            // A join may wait for as long as the others work, and hears nothing meanwhile.
            State::AwaitingMatch if pending.collective.signature.operation == Operation::Join => None,
            State::Queued | State::AwaitingMatch => Some(pending.last_progress.max(self.last_response)),
            // The GPU's thread keeps its own deadlines.
            State::Launched | State::Stopping(Some(_)) => None,
        };
        let stalled = self.pending.iter().filter_map(|(id, pending)| Some((since(pending)?, id, pending)));
        let Some((since, _, pending)) = stalled.min_by_key(|(since, id, _)| (*since, **id)) else { return };

        let overdue = |since: Instant| (self.now - since).saturating_sub(COORDINATORS_LEAD);
        let is_over = has_passed(self.timeouts.stall, overdue(since));
        // The coordinator warns only of the oldest call, so a long silence from it is normal.
        let warns = pending.attempt.is_some()
            && has_passed(self.timeouts.warning, overdue(since.max(self.last_warning)));
        if !is_over && !warns {
            return;
        }
        let awaited = pending.attempt.as_ref().map_or(vec![0], |attempt| attempt.awaited());
        let stall = format!(
            "{} has made no progress for {:.1} s, and waits for {}",
            pending.collective.signature.label(),
            (self.now - since).as_secs_f32(),
            self.names.list(awaited)
        );
        if is_over {
            self.abort(Code::DeadlineExceeded.because(format!("{stall} (TFWIRE_STALL_TIMEOUT)")));
        } else {
            self.last_warning = self.now;
            tracing::warn!("{stall}");
            self.report_stall();
        }
    }

    /// A failed collective's caller waits for its memory. Only the end of a connection takes that from a
    /// stuck peer.
    fn reclaim_memory(&mut self) {
        for pending in self.pending.values() {
            if let (State::Stopping(Some(_)), Some(attempt), Some(_)) =
                (&pending.state, &pending.attempt, &pending.done)
                && self.now - pending.last_progress >= RELEASE_TIMEOUT
            {
                attempt.awaited().into_iter().for_each(|rank| self.network.disconnect(rank));
            }
        }
    }
}
