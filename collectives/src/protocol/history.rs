//! A rank's last collectives, and a text that compares those of all ranks.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Write;

use serde::{Deserialize, Serialize};

use crate::collective::Signature;
use crate::member::Names;
use crate::network::control::Occurrence;
use crate::{CollectiveId, Rank};

const MOST_ENDED: usize = 5;
/// Enough for the gradients of a step.
const MOST_UNFINISHED: usize = 1024;
/// Of one rank's unfinished collectives, and of the different histories.
const MOST_SHOWN: usize = 8;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(super) id: CollectiveId,
    pub(super) signature: Signature,
    pub(super) status: Status,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Status {
    Done,
    /// It was cancelled, or the ranks disagreed, and the group went on.
    Refused,
    Waiting,
    /// The group's end has failed it.
    Failed,
}

#[derive(Default)]
pub(super) struct History {
    ended: VecDeque<Entry>,
    failed: Vec<Entry>,
}

impl History {
    pub(super) fn add(&mut self, entry: Entry) {
        if entry.status != Status::Failed {
            if self.ended.len() == MOST_ENDED {
                self.ended.pop_front();
            }
            self.ended.push_back(entry);
        } else if self.failed.len() < MOST_UNFINISHED {
            self.failed.push(entry);
        }
    }

    /// With the collectives that have not ended, in the order in which all were started.
    pub(super) fn with(&self, pending: impl Iterator<Item = Entry>) -> Vec<Entry> {
        let mut entries: Vec<_> = self.ended.iter().chain(&self.failed).cloned().chain(pending).collect();
        entries.sort_unstable_by_key(|entry| entry.id);
        entries.truncate(MOST_ENDED + MOST_UNFINISHED);
        entries
    }
}

impl Entry {
    fn is_unfinished(&self) -> bool {
        matches!(self.status, Status::Waiting | Status::Failed)
    }

    /// Whether the two calls would be matched.
    fn agrees_with(&self, other: &Self) -> bool {
        let occurrence = Occurrence { name: 0, number: 0 };
        self.signature.name == other.signature.name
            && self.signature.match_hash(occurrence) == other.signature.match_hash(occurrence)
    }

    fn describe(&self) -> String {
        format!("{:?}, {}", self.signature.name, self.signature)
    }
}

/// Lists the histories, those that are alike only once, and says where they first differ.
pub(super) fn compare(histories: &BTreeMap<Rank, Vec<Entry>>, lost: &[Rank], names: &Names) -> String {
    let mut lists: Vec<(String, Vec<Rank>)> = Vec::new();
    for rank in 0..names.len() {
        let list = match histories.get(&rank) {
            Some(entries) => list(entries),
            None if lost.contains(&rank) => "\n    (lost)".into(),
            None => "\n    (no answer)".into(),
        };
        match lists.iter_mut().find(|(other, _)| *other == list) {
            Some((_, ranks)) => ranks.push(rank),
            None => lists.push((list, vec![rank])),
        }
    }

    let mut text = String::new();
    let others: Vec<_> = lists.iter().skip(MOST_SHOWN).flat_map(|(_, ranks)| ranks.clone()).collect();
    for (list, ranks) in lists.into_iter().take(MOST_SHOWN) {
        let _ = writeln!(text, "  {}:{list}", names.list(ranks));
    }
    if !others.is_empty() {
        let _ = writeln!(text, "  {}: not shown", names.list(others));
    }
    text + &first_difference(histories, lost, names)
}

fn list(entries: &[Entry]) -> String {
    let mut text = String::new();
    for entry in entries.iter().take(MOST_ENDED + MOST_SHOWN) {
        let status = match entry.status {
            Status::Done => "done",
            Status::Refused => "refused or cancelled",
            Status::Waiting | Status::Failed => "unfinished",
        };
        let _ = write!(text, "\n    #{} {}: {status}", entry.id.0, entry.describe());
    }
    match entries.len().checked_sub(MOST_ENDED + MOST_SHOWN) {
        _ if entries.is_empty() => "\n    (none)".into(),
        None | Some(0) => text,
        Some(more) => format!("{text}\n    and {more} more"),
    }
}

/// The oldest unfinished collective that some rank has not started. Ranks may start them in any order.
fn first_difference(histories: &BTreeMap<Rank, Vec<Entry>>, lost: &[Rank], names: &Names) -> String {
    let counterpart = |entries: &[Entry], wanted: &Entry| {
        // One that is done there may still be under way here.
        entries.iter().any(|it| (it.is_unfinished() || it.id == wanted.id) && it.agrees_with(wanted))
    };
    let mut unfinished: Vec<_> = histories.values().flatten().filter(|it| it.is_unfinished()).collect();
    unfinished.sort_by_key(|entry| entry.id);
    unfinished.dedup_by(|a, b| a.id == b.id && a.agrees_with(b));
    let is_everywhere = |wanted: &&Entry| histories.values().all(|entries| counterpart(entries, wanted));
    let Some(first) = unfinished.into_iter().find(|it| !is_everywhere(it)) else {
        if lost.is_empty() {
            return "The ranks that have answered wait for the same collectives.".into();
        }
        return format!("For the cause, see the output of {}.", names.list(lost.to_vec()));
    };

    let in_its_place = |entries: &[Entry]| {
        if counterpart(entries, first) {
            return first.describe();
        }
        let other = entries.iter().find(|it| it.is_unfinished() && !is_everywhere(it));
        other.map_or("nothing yet".into(), Entry::describe)
    };
    let contrast = names.contrast(histories.iter().map(|(&rank, entries)| (rank, in_its_place(entries))));
    format!("They first differ at #{}: {contrast}.", first.id.0)
}
