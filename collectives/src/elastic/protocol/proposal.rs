//! The next generation, from the answers to a poll.

use std::collections::{BTreeMap, BTreeSet};

use super::{Config, Generation, Status, WaitReason};

pub(super) struct Proposal<M> {
    pub(super) generation: Generation<M>,
    /// The old members that have answered, including those that leave.
    pub(super) voters: Vec<M>,
}

pub(super) fn propose<M: Clone + Ord>(
    config: &Config,
    old: &Generation<M>,
    newcomers: &[M],
    statuses: &BTreeMap<M, Status<M>>,
) -> Result<Proposal<M>, WaitReason<M>> {
    let (voters, missing): (Vec<M>, Vec<M>) =
        old.members.iter().cloned().partition(|member| statuses.contains_key(member));
    if !config.has_arbiter && !is_majority(&voters, &old.members) && !has_every_task(config, statuses) {
        return Err(WaitReason::NoQuorum(missing));
    }
    let step_of = |process: &M| statuses[process].intent.step;
    if voters.iter().all(|voter| step_of(voter).is_none()) {
        return Err(WaitReason::NoState);
    }

    let newcomers = newcomers.iter().filter(|newcomer| statuses.contains_key(newcomer));
    let mut members: Vec<M> = voters.iter().chain(newcomers).cloned().collect();
    members.retain(|member| !statuses[member].intent.leaves);
    // The sort is stable, so ranks keep their order, and each pair keeps its connection.
    members.sort_by_key(|member| step_of(member).is_none());
    let step = members.iter().filter_map(step_of).min();
    if step.is_none() {
        // All that have the state are leaving.
        members.clear();
    }

    if members == old.members {
        if members.len() < config.min_ranks {
            return Err(WaitReason::TooFew(members.len()));
        }
        if old.number > 0 && step <= Some(old.step) {
            drop_last_accused(&mut members, statuses);
        }
    }
    let generation = Generation { number: old.number + 1, members, step: step.unwrap_or(old.step) };
    Ok(Proposal { generation, voters })
}

/// Of two halves, the one with the first rank counts. So any two majorities share a member.
fn is_majority<M: Ord>(voters: &[M], members: &[M]) -> bool {
    2 * voters.len() > members.len()
        || (2 * voters.len() == members.len() && voters.first() == members.first())
}

/// If every task has answered, as a member or after a restart, no process is left to form another group.
fn has_every_task<M>(config: &Config, statuses: &BTreeMap<M, Status<M>>) -> bool {
    let answered: BTreeSet<usize> = statuses.values().map(|status| status.task).collect();
    (0..config.tasks).all(|task| answered.contains(&task))
}

/// Two members may reach the leader and not each other. If the same group has failed again with no step done,
/// one of them must go.
fn drop_last_accused<M: Ord>(members: &mut Vec<M>, statuses: &BTreeMap<M, Status<M>>) {
    let accused: BTreeSet<&M> = statuses.values().flat_map(|status| &status.lost).collect();
    // The first rank stays, since it may be the only one with the state.
    if let Some(rank) = members.iter().rposition(|member| accused.contains(member)).filter(|&rank| rank > 0) {
        members.remove(rank);
    }
}
