//! What ranks tell each other beside data. While collectives come and go as they should, that is only the
//! time.

use serde::{Deserialize, Serialize};
use tfwire::Error;

use crate::collective::Signature;
use crate::monitor::Time;
use crate::protocol::Entry;
use crate::{CollectiveId, Rank};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Control {
    /// To the coordinator, which ignores those of an earlier view.
    Requests {
        view: u64,
        requests: Vec<Request>,
    },
    Responses(Vec<Response>),
    /// The sender will send nothing more, except for these collectives.
    Ending {
        cause: Error,
        running: Vec<u64>,
        /// The ranks that it knows to be lost, or to have left.
        lost: Vec<Rank>,
    },
    /// Asks the coordinator for its time, and gives the sender's.
    Ping(Time),
    Pong {
        sent: Time,
        answered: Time,
    },
    AskHistory,
    History(Vec<Entry>),
}

/// To the coordinator.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// End the direct view.
    Coordinate,
    /// The sender has started this directly. Has every rank?
    Probe(Occurrence, u64),
    /// The sender never will start what was probed.
    Invalidate(Occurrence),
    /// The sender runs nothing directly any more, and has asked for all that it has.
    Drained,
    Match(CollectiveId, Signature),
    /// Take it back, unless it has been matched.
    Withdraw(CollectiveId),
}

/// From the coordinator. Each `Match` gets one `Run`, `Launch`, `Joined` or `Refuse`, or else a `View`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Response {
    /// The next view begins. They take turns at being coordinated and direct.
    View,
    Probe(Occurrence, u64),
    Invalidate(Occurrence),
    Run {
        id: CollectiveId,
        /// The same at every rank.
        number: u64,
        /// Ranks that have joined, and so take no part.
        absent: Vec<Rank>,
    },
    Joined {
        id: CollectiveId,
        last: Rank,
        missed: Vec<usize>,
    },
    Refuse(CollectiveId, Error),
    Warn(String),
    /// In place of `Run`, for a call on a GPU.
    Launch(CollectiveId, Launch),
}

/// All that a rank needs to know of the others' calls before it launches its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Launch {
    /// As in `Run`.
    pub(crate) number: u64,
    pub(crate) absent: Vec<Rank>,
    /// If not, the others have been told to `Run`.
    pub(crate) is_on_all_gpus: bool,
    /// In an all-gather or an all-to-all, the rows that come from each rank.
    pub(crate) counts: Vec<usize>,
    /// Of a broadcast.
    pub(crate) root: Rank,
    /// The rank that the others have waited for.
    pub(crate) last: Rank,
}

/// The nth collective of a name in a direct view.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Occurrence {
    /// Its hash.
    pub(crate) name: u64,
    pub(crate) number: u64,
}
