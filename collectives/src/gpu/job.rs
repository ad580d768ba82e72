//! A collective on a GPU that the ranks have been matched for.

use tfwire::{Code, Error, Result};

use super::{CheckedTensors, fault};
use crate::collective::Signature;
use crate::network::control::Launch;
use crate::{CollectiveId, Operation, Outcome, Rank};

pub(crate) struct Job {
    pub(crate) id: CollectiveId,
    pub(super) signature: Signature,
    pub(super) memory: CheckedTensors,
    pub(super) launch: Launch,
    /// The view that it was matched in.
    pub(super) view: u64,
    /// The result's.
    pub(super) shape: Vec<usize>,
    pub(super) output_len: usize,
    /// Why it has no output at this rank. The others are still served.
    pub(super) refusal: Option<Error>,
}

impl Job {
    pub(crate) fn new(
        id: CollectiveId,
        signature: Signature,
        memory: CheckedTensors,
        launch: Launch,
        view: u64,
    ) -> Self {
        Self { id, signature, memory, launch, view, shape: Vec::new(), output_len: 0, refusal: None }
    }

    /// Works out the result's shape, and gets its memory. An error ends the group.
    pub(super) fn prepare(&mut self, rank: Rank, size: usize) -> Result<()> {
        let rows = match self.signature.operation {
            Operation::ReduceScatter(_) => Some(self.share(rank, size)),
            Operation::AllGather | Operation::AllToAll { .. } => {
                Some(self.launch.counts.iter().fold(0usize, |total, &rows| total.saturating_add(rows)))
            }
            _ => None,
        };
        self.shape =
            rows.map_or_else(|| self.signature.shape.clone(), |rows| self.signature.shape_with(rows));
        let len = rows.unwrap_or(self.signature.rows()).checked_mul(self.signature.row_len());
        self.output_len = len.ok_or_else(|| Code::ResourceExhausted.because("a result is too large"))?;
        self.refusal = self.memory.fit(&self.signature, &self.shape, self.output_len).err();
        Ok(())
    }

    /// The rows that a reduce-scatter gives a rank.
    pub(super) fn share(&self, rank: Rank, size: usize) -> usize {
        self.signature.rows() / size + usize::from(rank < self.signature.rows() % size)
    }

    /// Whether each element of the result takes the place of one of the input.
    pub(super) fn is_elementwise(&self) -> bool {
        matches!(self.signature.operation, Operation::AllReduce(_) | Operation::Broadcast { .. })
    }

    /// Whether the caller's stream has done with the memory.
    pub(super) fn is_ready(&self) -> Result<bool> {
        self.memory.ready.as_ref().map_or(Ok(true), |event| event.is_reached().map_err(fault))
    }

    /// It lets go of the caller's memory.
    pub(super) fn into_result(self) -> Result<Outcome> {
        let outcome = Outcome { shape: self.shape, counts: self.launch.counts, ..Outcome::default() };
        self.refusal.map_or(Ok(outcome), Err)
    }
}
