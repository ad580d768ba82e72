//! What the processes of an elastic job tell each other. `M` identifies a process, for one life.

use serde::{Deserialize, Serialize};

/// The members of a job between two changes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Generation<M> {
    pub(crate) number: u64,
    /// By rank. The first has the job's state.
    pub(crate) members: Vec<M>,
    /// The last step that all members with state had finished when it was agreed.
    pub(crate) step: u64,
}

/// What a process brings to the next generation. It does not change until that is decided.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Intent {
    /// The last step that it has finished. A process that lacks the job's state has none.
    pub(crate) step: Option<u64>,
    pub(crate) leaves: bool,
}

/// The answer to a poll.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Status<M> {
    pub(crate) intent: Intent,
    /// Its place in the launcher's list, which it keeps when it is restarted.
    pub(crate) task: usize,
    /// The members whose loss has ended its group.
    pub(crate) lost: Vec<M>,
}

/// Orders the attempts to decide one generation: a count, and the proposer's rank.
pub(crate) type Ballot = (u64, usize);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Message<M> {
    /// From a newcomer to the leader.
    Join,
    /// From a member to the leader, once it has stopped working. It also asks for a missed decision.
    Ready,
    /// With the number of the leader's round.
    Poll(u64),
    Status(u64, Status<M>),
    Prepare(Ballot),
    /// With the proposal that the sender accepted last.
    Promise(Ballot, Option<(Ballot, Generation<M>)>),
    Accept(Ballot, Generation<M>),
    Accepted(Ballot),
    /// The sender has promised this ballot.
    Reject(Ballot),
    Decided(Generation<M>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Envelope<M> {
    pub(crate) from: M,
    /// The number of the generation whose successor is being decided.
    pub(crate) generation: u64,
    pub(crate) message: Message<M>,
}
