//! The leader's side: a poll, and then the two phases of Paxos.
//!
//! Each phase waits for all that answered the poll, and not just for a majority. One that is lost meanwhile
//! would be in the proposal, so it is better to start again without it.

use std::collections::{BTreeMap, BTreeSet};

use super::proposal::{Proposal, propose};
use super::{Action, Ballot, Generation, Message, Protocol, RETRY, Status, WaitReason};

/// Leaders that get in each other's way wait for different times, up to this many retries.
const LONGEST_BACKOFF: usize = 8;

pub(super) struct Round<M> {
    phase: Phase<M>,
    /// Those that have yet to answer the phase's request.
    awaited: BTreeSet<M>,
}

enum Phase<M> {
    Poll {
        number: u64,
        statuses: BTreeMap<M, Status<M>>,
    },
    Prepare {
        ballot: Ballot,
        proposal: Proposal<M>,
        /// The latest that any voter has accepted. It may have been decided, so it replaces the proposal.
        accepted: Option<(Ballot, Generation<M>)>,
    },
    Accept {
        ballot: Ballot,
        generation: Generation<M>,
    },
}

impl<M: Clone> Round<M> {
    pub(super) fn awaited(&self) -> Vec<M> {
        self.awaited.iter().cloned().collect()
    }

    fn request(&self) -> Message<M> {
        match &self.phase {
            Phase::Poll { number, .. } => Message::Poll(*number),
            Phase::Prepare { ballot, .. } => Message::Prepare(*ballot),
            Phase::Accept { ballot, generation } => Message::Accept(*ballot, generation.clone()),
        }
    }
}

impl<M: Clone + Ord> Protocol<M> {
    pub(super) fn start_round(&mut self) {
        self.rounds += 1;
        let members = self.generation.members.iter().filter(|member| !self.suspects.contains(member));
        let asked = members.chain(&self.newcomers).cloned().collect();
        self.start_phase(Phase::Poll { number: self.rounds, statuses: BTreeMap::new() }, asked);
    }

    pub(super) fn repeat_request(&mut self, to: &M) {
        if let Some(round) = self.round.as_ref().filter(|round| round.awaited.contains(to)) {
            self.send(to.clone(), round.request());
        }
    }

    pub(super) fn take_answer(&mut self, from: M, answer: Message<M>) {
        let Some(Round { phase, awaited }) =
            self.round.as_mut().filter(|round| round.awaited.contains(&from))
        else {
            return;
        };
        match (phase, answer) {
            (Phase::Poll { number, statuses }, Message::Status(answered, status)) if answered == *number => {
                statuses.insert(from.clone(), status);
            }
            (Phase::Prepare { ballot, accepted, .. }, Message::Promise(promised, theirs))
                if promised == *ballot =>
            {
                if theirs.as_ref().map(|it| it.0) > accepted.as_ref().map(|it| it.0) {
                    *accepted = theirs;
                }
            }
            (Phase::Accept { ballot, .. }, Message::Accepted(accepted)) if accepted == *ballot => {}
            (Phase::Prepare { ballot, .. } | Phase::Accept { ballot, .. }, Message::Reject(promised))
                if promised > *ballot =>
            {
                return self.back_off(promised);
            }
            _ => return,
        }
        awaited.remove(&from);
        self.finish_phase();
    }

    pub(super) fn remove_from_round(&mut self, process: &M) {
        let Some(Round { phase, awaited }) = &mut self.round else { return };
        if let Phase::Poll { statuses, .. } = phase {
            statuses.remove(process);
            awaited.remove(process);
            self.finish_phase();
        } else if awaited.contains(process) {
            self.round = None;
            self.retry_at = self.now;
        }
    }

    fn start_phase(&mut self, phase: Phase<M>, asked: Vec<M>) {
        self.round = Some(Round { phase, awaited: asked.iter().cloned().collect() });
        asked.iter().for_each(|process| self.repeat_request(process));
    }

    fn finish_phase(&mut self) {
        let Some(round) = self.round.take_if(|round| round.awaited.is_empty()) else { return };
        match round.phase {
            Phase::Poll { statuses, .. } => self.finish_poll(&statuses),
            Phase::Prepare { ballot, proposal, accepted } => {
                let generation = accepted.map_or(proposal.generation, |(_, generation)| generation);
                self.start_phase(Phase::Accept { ballot, generation }, proposal.voters);
            }
            Phase::Accept { generation, .. } => self.announce(generation),
        }
    }

    fn finish_poll(&mut self, statuses: &BTreeMap<M, Status<M>>) {
        let proposal = propose(&self.config, &self.generation, &self.newcomers, statuses);
        self.wait_reason = proposal.as_ref().err().cloned();
        self.retry_at = self.now + RETRY;
        match proposal {
            Ok(Proposal { generation, voters }) if self.config.has_arbiter => {
                self.actions.push(Action::Propose { generation, voters });
            }
            Ok(proposal) => {
                let ballot = (self.promised.0 + 1, self.rank().unwrap_or_default());
                let voters = proposal.voters.clone();
                self.start_phase(Phase::Prepare { ballot, proposal, accepted: None }, voters);
            }
            Err(wait_reason) => self.retries_suspects = !matches!(wait_reason, WaitReason::TooFew(_)),
        }
    }

    fn back_off(&mut self, promised: Ballot) {
        self.round = None;
        self.promised = self.promised.max(promised);
        let backoff = 1 + self.rank().unwrap_or_default() % LONGEST_BACKOFF;
        self.retry_at = self.now + RETRY * backoff as u32;
        self.postpone_takeover();
    }

    /// A suspect is not told, since that might wait for a frozen process. It asks, if it ever wakes.
    fn announce(&mut self, generation: Generation<M>) {
        let old = self.generation.members.iter().filter(|member| !self.suspects.contains(member));
        let told: BTreeSet<M> = old.chain(&generation.members).cloned().collect();
        for process in told {
            self.send(process, Message::Decided(generation.clone()));
        }
        self.learn(generation);
    }
}
