//! One report of every rank's [`history`], when a group stalls or fails.
//!
//! The reporter is the first rank that is not lost. In a stall it asks the others. At the group's end they
//! send their histories unasked, since they may be about to exit. The reporter's own collectives fail only
//! once it has reported, for the same reason.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use tfwire::Code;

use super::history::{self, Entry, Status};
use super::{Protocol, State};
use crate::Rank;
use crate::network::Network;
use crate::network::control::Control;

/// How long the reporter waits for the others' histories.
const TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Reporting {
    histories: BTreeMap<Rank, Vec<Entry>>,
    /// Ranks whose connections have ended.
    gone: BTreeSet<Rank>,
    /// While histories are awaited.
    deadline: Option<Instant>,
    /// Whether there is something to report. A group that ends between collectives has nothing.
    is_wanted: bool,
    /// How many collectives had ended here at the last report of a stall.
    ended_at_last_stall: Option<u64>,

    /// Whether the group's end has failed a collective here.
    has_failed: bool,
    has_gathered_at_end: bool,
    has_reported_end: bool,
    /// Whom this rank has sent its history at the end, and whether that had a failure.
    sent: Option<(Rank, bool)>,
    text: Option<String>,
}

impl Reporting {
    pub(super) fn is_gathering(&self) -> bool {
        self.deadline.is_some()
    }

    pub(super) fn delays_completions(&self) -> bool {
        self.is_gathering() && self.is_wanted
    }

    pub(super) fn note_failure(&mut self) {
        self.has_failed = true;
    }

    pub(super) fn note_gone(&mut self, rank: Rank) {
        self.gone.insert(rank);
    }

    /// For a rank that is leaving, and should not wait for a report that nobody wants.
    pub(super) fn give_up(&mut self) {
        if !self.is_wanted {
            self.deadline = None;
            self.has_gathered_at_end = true;
        }
    }
}

impl<N: Network> Protocol<N> {
    /// The report, once it is ready to be logged.
    pub(crate) fn take_report(&mut self) -> Option<String> {
        self.reporting.text.take()
    }

    /// Once for each stall, at the coordinator.
    pub(super) fn report_stall(&mut self) {
        let ended = Some(self.started - self.pending.len() as u64);
        if self.rank != 0 || self.ending.is_some() || self.reporting.ended_at_last_stall == ended {
            return;
        }
        self.reporting.ended_at_last_stall = ended;
        self.reporting.histories = [(0, self.own_history())].into();
        self.reporting.deadline = Some(self.now + TIMEOUT);
        self.reporting.is_wanted = true;
        for rank in 1..self.names.len() {
            self.network.send_control(rank, Control::AskHistory);
        }
    }

    pub(super) fn send_history(&mut self, to: Rank) {
        let history = self.own_history();
        self.network.send_control(to, Control::History(history));
    }

    pub(super) fn take_history(&mut self, from: Rank, entries: Vec<Entry>) {
        let has_failed = entries.iter().any(|entry| entry.status == Status::Failed);
        self.reporting.is_wanted |= has_failed && !self.reporting.has_reported_end;
        self.reporting.histories.insert(from, entries);
    }

    /// Those of a stall are out of date when the group ends.
    pub(super) fn forget_histories(&mut self) {
        self.reporting.histories.clear();
        self.reporting.deadline = None;
        self.reporting.is_wanted = false;
    }

    pub(super) fn advance_report(&mut self) {
        if self.ending.is_some() && !self.advance_at_end() {
            return;
        }
        let Reporting { histories, gone, deadline, .. } = &self.reporting;
        if let Some(deadline) = *deadline {
            let lost = self.lost_ranks();
            let is_awaited = |rank| {
                rank != self.rank
                    && !histories.contains_key(&rank)
                    && !gone.contains(&rank)
                    && !lost.contains(&rank)
            };
            if self.now < deadline && (0..self.names.len()).any(is_awaited) {
                return;
            }
            self.reporting.deadline = None;
        }
        if std::mem::take(&mut self.reporting.is_wanted) {
            self.reporting.text = Some(self.write_report());
        }
    }

    /// Does this rank's part after the group's end, and says whether it has a report to make.
    fn advance_at_end(&mut self) -> bool {
        let is_deliberate =
            self.end_cause().is_some_and(|it| matches!(it.code, Code::Aborted | Code::Cancelled));
        let reporter = (0..self.names.len()).find(|rank| !self.lost_ranks().contains(rank));
        let Some(reporter) = reporter.filter(|_| !is_deliberate && self.names.len() > 1) else {
            self.forget_histories();
            return false;
        };
        let reporting = &mut self.reporting;
        if reporter == self.rank {
            reporting.is_wanted |= reporting.has_failed && !reporting.has_reported_end;
            if !std::mem::replace(&mut reporting.has_gathered_at_end, true) {
                reporting.deadline = Some(self.now + TIMEOUT);
            }
            return true;
        }
        // It may have been the reporter until it heard that the others count it as lost.
        reporting.deadline = None;
        // Any other pair of ranks may need a new connection, which is not worth making at a normal exit.
        let is_connected = reporter == 0 || self.rank == 0;
        let current = Some((reporter, reporting.has_failed));
        if (is_connected || reporting.has_failed) && reporting.sent != current {
            reporting.sent = current;
            self.send_history(reporter);
        }
        false
    }

    fn write_report(&mut self) -> String {
        let heading = match self.end_cause() {
            Some(cause) => format!("the group has failed ({cause})"),
            None => "the group has stalled".into(),
        };
        if self.ending.is_some() {
            self.reporting.has_reported_end = true;
            self.reporting.histories.insert(self.rank, self.own_history());
        }
        let histories = std::mem::take(&mut self.reporting.histories);
        let comparison = history::compare(&histories, self.lost_ranks(), &self.names);
        format!("{heading}. The last collectives of each rank:\n{comparison}")
    }

    fn own_history(&self) -> Vec<Entry> {
        self.history.with(self.pending.iter().map(|(&id, pending)| {
            let status = if matches!(pending.state, State::Stopping(Some(_))) {
                Status::Failed
            } else {
                Status::Waiting
            };
            Entry { id, signature: pending.collective.signature.clone(), status }
        }))
    }
}
