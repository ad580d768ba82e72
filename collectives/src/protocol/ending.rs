//! How a group ends, when a rank leaves, is lost or gives up.
//!
//! Nothing new starts, but what runs may finish, so a rank that leaves after its last collective spoils
//! nothing for those that are still at it. Each rank tells its contacts why the group has ended, and which
//! collectives it still runs. A collective fails when it waits for a rank that does not run it.

use rustc_hash::{FxHashMap, FxHashSet};
use tfwire::{Code, Error, Result};

use super::{Protocol, State};
use crate::network::control::Control;
use crate::network::{Header, Network};
use crate::{CollectiveId, Rank};

pub(super) struct Ending {
    cause: Error,
    /// The ranks that are lost or have left, rising. One that has only failed with the group is not among
    /// them.
    lost: Vec<Rank>,
    /// What each rank that has ended still runs.
    running_at: FxHashMap<Rank, FxHashSet<u64>>,
    /// The ranks that know what this one still runs.
    told: FxHashSet<Rank>,
}

impl Ending {
    pub(super) fn check_sender(&self, rank: Rank, header: Header) -> Result<()> {
        match self.running_at.get(&rank) {
            Some(running) if !running.contains(&header.collective) => Err(self.cause.clone()),
            _ => Ok(()),
        }
    }
}

impl<N: Network> Protocol<N> {
    /// Why the group has ended, if it has.
    pub(crate) fn end_cause(&self) -> Option<&Error> {
        self.ending.as_ref().map(|ending| &ending.cause)
    }

    pub(crate) fn lost_ranks(&self) -> &[Rank] {
        self.ending.as_ref().map_or(&[], |ending| &ending.lost)
    }

    /// Ends the group, and lets what runs finish.
    pub(crate) fn leave(&mut self, cause: Error) {
        if self.ending.is_none() {
            self.end(cause);
            self.note_lost(&[self.rank]);
        }
        self.reporting.give_up();
        self.fail_all(|state| matches!(state, State::AwaitingMatch));
    }

    /// Ends the group, and fails every collective.
    pub(crate) fn abort(&mut self, cause: Error) {
        self.end(cause);
        self.fail_all(|_| true);
    }

    /// The connection to a rank has ended, and all that it sent has been delivered.
    pub(crate) fn lost(&mut self, rank: Rank, cause: Error) {
        // Only the coordinator is sure to be told when a rank fails with the group, before that exits.
        let is_unannounced =
            self.ending.as_ref().is_none_or(|it| self.rank == 0 && !it.running_at.contains_key(&rank));
        let is_lost = is_unannounced && cause.code != Code::ResourceExhausted;
        self.end(cause);
        if is_lost {
            self.note_lost(&[rank]);
        }
        self.reporting.note_gone(rank);
        self.peer_ends(rank, Vec::new());
    }

    pub(super) fn note_lost(&mut self, ranks: &[Rank]) {
        let Some(Ending { lost, .. }) = &mut self.ending else { return };
        lost.extend(ranks.iter().filter(|&&rank| rank < self.names.len()));
        lost.sort_unstable();
        lost.dedup();
    }

    /// After the end, a rank has said what it still runs.
    pub(super) fn peer_ends(&mut self, rank: Rank, running: Vec<u64>) {
        let ending = self.ending.as_mut().expect("it has just ended");
        ending.running_at.insert(rank, running.into_iter().collect());
        let waiting = self.inbox.waiting_for(rank);
        let failing = waiting.filter(|(header, _)| ending.check_sender(rank, *header).is_err());
        for id in failing.map(|(_, token)| token.id).collect::<Vec<_>>() {
            self.fail(id);
        }
        // Not sooner: the end of a join may be on its way from the coordinator, behind this message.
        if rank == 0 {
            self.fail_all(|state| matches!(state, State::AwaitingMatch));
        }
    }

    pub(super) fn end(&mut self, cause: Error) {
        if self.ending.is_some() {
            return;
        }
        // What the coordinator has decided still holds.
        if let Some(mut coordinator) = self.coordinator.take() {
            self.distribute(coordinator.take_responses());
        }
        self.ending.get_or_insert(Ending {
            cause,
            lost: Vec::new(),
            running_at: FxHashMap::default(),
            told: FxHashSet::default(),
        });
        self.forget_histories();
        let running = self.pending.values().filter(|pending| matches!(pending.state, State::Running(_)));
        self.surviving =
            running.filter_map(|pending| Some(pending.attempt.as_ref()?.header.collective)).collect();
        self.has_stale_messages = true;
        let is_coordinator = self.rank == 0;
        self.fail_all(|state| {
            matches!(state, State::Queued) || (is_coordinator && matches!(state, State::AwaitingMatch))
        });
    }

    /// Fails a collective with the cause of the group's end.
    pub(super) fn fail(&mut self, id: CollectiveId) {
        let (Some(ending), Some(pending)) = (&mut self.ending, self.pending.get(&id)) else { return };
        let (signature, cause) = (&pending.collective.signature, &ending.cause);
        let error =
            cause.code.because(format!("{} {:?} failed: {cause}", signature.operation, signature.name));
        match pending.state {
            State::Launched | State::Stopping(Some(_)) => return,
            State::Running(_) => {
                ending.told.clear();
                self.has_stale_messages = true;
            }
            _ => {}
        }
        self.reporting.note_failure();
        self.stop(id, Some(error));
    }

    fn fail_all(&mut self, is_failed: impl Fn(&State) -> bool) {
        self.ids(is_failed).into_iter().for_each(|id| self.fail(id));
    }

    pub(super) fn announce_ending(&mut self) {
        let Some(ending) = &mut self.ending else { return };
        for rank in self.network.contacts() {
            if ending.told.insert(rank) {
                let running = self.surviving.iter().copied().collect();
                let (cause, lost) = (ending.cause.clone(), ending.lost.clone());
                self.network.send_control(rank, Control::Ending { cause, running, lost });
            }
        }
    }
}
