//! From one generation of an elastic job to the next.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use tfwire::{Code, Error, Result};

use super::World;
use crate::elastic::{Intent, names};
use crate::{Group, Member};

/// What a world's groups end with when a rank goes on to the next.
const REFORMING: Code = Code::Aborted;

impl World {
    /// How many times the job's members have been agreed anew.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// The last step that all members had finished when this generation was agreed.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// Whether the job was running when this process started, and has yet to let it in.
    ///
    /// Its rank is provisional, and its collectives fail, until it has called [`reform`](Self::reform).
    pub fn is_newcomer(&self) -> bool {
        self.is_newcomer
    }

    /// Whether a newcomer waits for all ranks to [`reform`](Self::reform). Only rank 0 knows.
    pub fn has_newcomers(&self) -> bool {
        self.task.membership.has_newcomers()
    }

    /// Lets restarted tasks find the job through this rank, or stops that. They need the job's secret.
    pub fn admit_newcomers(&self, admits: bool) {
        self.task.admit_newcomers(admits);
    }

    /// Whether a group has ended in a way that [`reform`](Self::reform) mends: a rank is lost, or is
    /// re-forming.
    pub fn needs_reforming(&self) -> bool {
        self.all_groups().iter().filter_map(|group| group.end_cause()).any(|cause| is_recoverable(&cause))
    }

    /// Ends this world's groups, waits until the other living ranks have too, and forms the next with them.
    ///
    /// `step` is the last that this rank has finished, and none if it lacks the job's state. Newcomers are
    /// let in, and get the highest ranks. The others keep their order, so rank 0 has the state. After an
    /// error this process has left the job: the others have gone on without it, or too few were left for too
    /// long.
    pub fn reform(&self, step: Option<u64>) -> Result<Self> {
        let next = self.change(Intent { step, leaves: false })?;
        Ok(next.expect("only a rank that leaves gets none"))
    }

    /// Takes part in the others' [`reform`](Self::reform) only to leave, so that they need not count it as
    /// lost.
    pub fn retire(&self, step: u64) -> Result<()> {
        self.change(Intent { step: Some(step), leaves: true }).map(drop)
    }

    fn change(&self, intent: Intent) -> Result<Option<Self>> {
        if self.is_replaced.swap(true, SeqCst) {
            return Err(
                Code::FailedPrecondition.because("this generation of the job is being replaced already")
            );
        }
        let next = self.form_next(intent);
        if !matches!(next, Ok(Some(_))) {
            self.task.close();
        }
        next
    }

    fn form_next(&self, intent: Intent) -> Result<Option<Self>> {
        let since = Instant::now();
        let mut lost = self.end_groups();
        loop {
            let Some(generation) = self.task.membership.next(intent, &lost, since)? else { return Ok(None) };
            let next = Self::form(&self.task, &generation)?;
            match next.pass_first_barrier() {
                Ok(()) => {
                    self.log_change(&next);
                    return Ok(Some(next));
                }
                Err(cause) if is_recoverable(&cause) => {
                    next.is_replaced.store(true, SeqCst);
                    lost = next.end_groups();
                }
                Err(cause) => return Err(cause),
            }
        }
    }

    /// Returns the members that they know to be lost.
    fn end_groups(&self) -> Vec<Member> {
        let cause =
            REFORMING.because(format!("{} is re-forming the group", self.task.node.member().ticket.name()));
        self.all_groups().iter().for_each(|group| Group::abort(group, cause.clone()));
        self.lost_ranks().into_iter().map(|rank| self.members[rank].clone()).collect()
    }

    fn log_change(&self, next: &Self) {
        let missing = |from: &Self, among: &Self| -> Vec<String> {
            from.members.iter().filter(|it| !among.members.contains(it)).map(Member::to_string).collect()
        };
        if next.rank() != 0 {
            return;
        }
        let ranks = if next.size() == 1 { "rank" } else { "ranks" };
        let mut line = format!("the job goes on from step {} with {} {ranks}", next.step, next.size());
        for (members, label) in [(missing(self, next), "gone"), (missing(next, self), "new")] {
            if !members.is_empty() {
                line += &format!("; {label}: {}", names(&members));
            }
        }
        tracing::info!("{line}");
    }
}

/// Any other cause, such as a limit or a stall, would only come again.
pub(super) fn is_recoverable(cause: &Error) -> bool {
    matches!(cause.code, Code::Unavailable | REFORMING)
}
