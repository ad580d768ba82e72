//! What the driver and a node tell each other, as lines of JSON.

use std::io::Write;

use serde::{Deserialize, Serialize};

pub(crate) const NODES: usize = 3;

#[derive(Serialize, Deserialize)]
pub(crate) struct NodeConfig {
    pub(crate) index: usize,
    /// Different for each process. It is in all that the process sends.
    pub(crate) incarnation: u64,
    pub(crate) address: String,
    pub(crate) transport: String,
    /// Whether each round starts with a tensor that is large enough to open streams.
    pub(crate) fetches_bulk: bool,
}

/// How to reach a node in one round.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Addresses {
    pub(crate) incarnation: u64,
    pub(crate) ticket: String,
    pub(crate) member: String,
    pub(crate) stream: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Instruction {
    /// Answer with the node's `Addresses`.
    Open,
    /// Start every flow, and report each as `Up` once it has carried something.
    Start { round: u64, seed: u64, addresses: Vec<Addresses> },
    /// Report each flow as `Up` again.
    ReportFlows,
    /// Move as much as possible for a moment, so that a fault finds transfers under way.
    Burst,
    /// End every flow, and the connections with these nodes.
    StopTraffic { leaving: Vec<usize> },
    /// Take a census the first time, and check against it from then on.
    TakeCensus,
}

/// The traffic into one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Flow {
    FetchesFrom(usize),
    Reductions,
    /// From the node before it in the ring.
    Stream,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    Addresses(Addresses),
    Up(Flow),
    Down(Flow, String),
    /// With the bytes that its transport has delivered since the last.
    Stopped(u64),
    Census(String),
}

impl Flow {
    pub(crate) fn all_into(node: usize) -> impl Iterator<Item = Self> {
        let others = (0..NODES).filter(move |&other| other != node);
        others.map(Self::FetchesFrom).chain([Self::Reductions, Self::Stream])
    }

    pub(crate) fn needs(self, other: usize, node: usize) -> bool {
        match self {
            Self::FetchesFrom(source) => source == other,
            Self::Reductions => true,
            Self::Stream => (other + 1) % NODES == node,
        }
    }
}

pub(crate) fn send_line(mut to: impl Write, line: &impl Serialize) -> std::io::Result<()> {
    // On a line of its own: UCX writes its warnings to standard output too.
    to.write_all(format!("\n{}\n", serde_json::to_string(line)?).as_bytes())
}
