//! What ranks and their coordinator tell each other.

use serde::{Deserialize, Serialize};
use tfwire::{Code, Error};

use crate::collective::Call;
use crate::{CollectiveId, Rank};

/// To the coordinator.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    Ask(CollectiveId, Call),
    /// Take it back, unless it has been settled.
    Withdraw(CollectiveId),
}

/// From the coordinator. Each collective gets one `Run`, `Joined` or `Refuse`, or else the `End`.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Verdict {
    Run(Batch),
    Joined {
        id: CollectiveId,
        last: Rank,
        missed: Vec<usize>,
    },
    Refuse(CollectiveId, Fault),
    Warn(String),
    /// Nothing more will run.
    End(Fault),
}

/// One collective, or several all-reduces to be fused.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Batch {
    /// The same at every rank.
    pub(crate) number: u64,
    pub(crate) ids: Vec<CollectiveId>,
    /// Ranks that have joined, and so take no part.
    pub(crate) absent: Vec<Rank>,
    pub(crate) terms: Terms,
}

/// What a rank must know of the others' calls.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Terms {
    None,
    Root(Rank),
    /// The rows that it gets from each rank.
    Rows(Vec<usize>),
}

/// An [`Error`] on its way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Fault {
    code: u32,
    message: String,
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self { code: error.code as u32, message: error.message }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Code::from_grpc(fault.code).because(fault.message)
    }
}
