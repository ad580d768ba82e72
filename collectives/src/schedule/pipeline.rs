//! Sequences for large tensors. Each carries one block, a chunk at a time, so that moving overlaps reducing.

use super::{Region, Sequence};
use crate::Rank;
use crate::schedule::topology::{Topology, TreeLinks};

/// One block's sequence at one rank.
pub(super) struct Pipeline<'a> {
    topology: &'a Topology,
    rank: Rank,
    /// The rank at which its reduction ends and its broadcast starts.
    root: Rank,
    /// This and the next number are the ids of its messages.
    id: u32,
    pub(super) sequence: Sequence,
}

impl<'a> Pipeline<'a> {
    pub(super) fn new(topology: &'a Topology, rank: Rank, root: Rank, len: usize) -> Self {
        Self { topology, rank, root, id: 2 * root as u32, sequence: Sequence::pipelined(len) }
    }

    /// Reduces the block on its way to the root, which alone writes `output`.
    pub(super) fn reduce(mut self, input: Region, output: Region) -> Self {
        let TreeLinks { parent, children } = self.topology.reduction(self.rank, self.root);
        let mut regions: Vec<_> =
            children.iter().map(|&from| self.sequence.receive(from, self.id, input.len)).collect();
        regions.push(input);
        match parent {
            None => self.sequence.reduce(&regions, output),
            Some(parent) if children.is_empty() => self.sequence.send(parent, self.id, input),
            Some(parent) => {
                let partial = self.sequence.allocate(input.len);
                self.sequence.fold(&regions, partial);
                self.sequence.send(parent, self.id, partial);
            }
        }
        self
    }

    /// Takes the root's `source` to every rank's `output`, down a tree of hosts with this arity.
    pub(super) fn broadcast(mut self, source: Region, output: Region, arity: usize) -> Self {
        let TreeLinks { parent, children } = self.topology.broadcast(self.rank, self.root, arity);
        match parent {
            Some(parent) => self.sequence.receive_into(parent, self.id + 1, output),
            None => self.sequence.copy(source, output),
        }
        for child in children {
            self.sequence.send(child, self.id + 1, output);
        }
        self
    }

    /// Every rank sends its part to every other, and does all the arithmetic.
    pub(super) fn exchange(mut self, input: Region, output: Region) -> Self {
        for &other in self.topology.ranks.iter().filter(|&&other| other != self.rank) {
            self.sequence.send(other, self.id, input);
        }
        let region =
            |rank| if rank == self.rank { input } else { self.sequence.receive(rank, self.id, input.len) };
        let regions: Vec<_> = self.topology.order(self.root).map(region).collect();
        self.sequence.reduce(&regions, output);
        self
    }
}
