//! Lanes for large tensors. Each carries one segment, a piece at a time, so that moving overlaps reducing.

use super::{Lane, Region};
use crate::Rank;
use crate::layout::{Layout, Relay};

/// One segment's lane at one rank.
pub(super) struct Pipeline<'a> {
    layout: &'a Layout,
    rank: Rank,
    /// The rank at which its reduction ends and its broadcast starts.
    root: Rank,
    /// This and the next number are the ids of its messages.
    id: u32,
    pub(super) lane: Lane,
}

impl<'a> Pipeline<'a> {
    pub(super) fn new(layout: &'a Layout, rank: Rank, root: Rank, len: usize) -> Self {
        Self { layout, rank, root, id: 2 * root as u32, lane: Lane::pipelined(len) }
    }

    /// Reduces the segment on its way to the root, which alone writes `output`.
    pub(super) fn reduce(mut self, input: Region, output: Region) -> Self {
        let Relay { parent, children } = self.layout.reduction(self.rank, self.root);
        let mut parts: Vec<_> =
            children.iter().map(|&from| self.lane.receive(from, self.id, input.len)).collect();
        parts.push(input);
        match parent {
            None => self.lane.reduce(&parts, output),
            Some(parent) if children.is_empty() => self.lane.send(parent, self.id, input),
            Some(parent) => {
                let partial = self.lane.allocate(input.len);
                self.lane.fold(&parts, partial);
                self.lane.send(parent, self.id, partial);
            }
        }
        self
    }

    /// Takes the root's `source` to every rank's `output`, down a tree of hosts with this arity.
    pub(super) fn broadcast(mut self, source: Region, output: Region, arity: usize) -> Self {
        let Relay { parent, children } = self.layout.broadcast(self.rank, self.root, arity);
        match parent {
            Some(parent) => self.lane.receive_into(parent, self.id + 1, output),
            None => self.lane.copy(source, output),
        }
        for child in children {
            self.lane.send(child, self.id + 1, output);
        }
        self
    }

    /// Every rank sends its part to every other, and does all the arithmetic.
    pub(super) fn exchange(mut self, input: Region, output: Region) -> Self {
        for &other in self.layout.ranks.iter().filter(|&&other| other != self.rank) {
            self.lane.send(other, self.id, input);
        }
        let part = |rank| if rank == self.rank { input } else { self.lane.receive(rank, self.id, input.len) };
        let parts: Vec<_> = self.layout.order(self.root).map(part).collect();
        self.lane.reduce(&parts, output);
        self
    }
}
