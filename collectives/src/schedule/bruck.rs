//! Bruck's all-gather and all-to-all, which take ⌈log n⌉ steps for any number of ranks.
//!
//! The logarithm's base is the radix. At a radix of n there is one step, in which all talk to all. Neither
//! reduces on the way, since partial sums would change the order of the arithmetic.

use super::{Region, Sequence};
use crate::Rank;

/// So that a sequence may use both.
const GATHER_ID: u32 = u32::MAX >> 8;
const SCATTER_ID: u32 = GATHER_ID - 1;

/// The ranks in a circle, as one of them sees it.
#[derive(Clone, Copy)]
pub(super) struct Bruck<'a> {
    pub(super) ranks: &'a [Rank],
    /// This rank's place among them.
    pub(super) index: usize,
    pub(super) radix: usize,
}

impl Bruck<'_> {
    /// Returns every rank's block, in the order of the ranks. `lens` has their lengths.
    ///
    /// A rank holds the blocks of those that follow it, and each step makes that run `radix` times as long.
    pub(super) fn all_gather(self, sequence: &mut Sequence, own: Region, lens: &[usize]) -> Vec<Region> {
        let size = self.ranks.len();
        let mut run = vec![own];
        while run.len() < size {
            let held = run.len();
            let count = |distance: usize| held.min(size - distance);
            for distance in self.distances(held) {
                let data = sequence.pack(run[..count(distance)].iter().copied());
                sequence.send(self.behind(distance), GATHER_ID, data);
            }
            for distance in self.distances(held) {
                let arriving = (0..count(distance)).map(|block| lens[(self.index + distance + block) % size]);
                let message = sequence.receive(self.ahead(distance), GATHER_ID, arriving.clone().sum());
                run.extend(message.cut(arriving));
            }
        }
        run.rotate_right(self.index);
        run
    }

    /// Gives each rank its block, and returns theirs, in the order of the ranks. All the blocks for one rank
    /// are equally long.
    ///
    /// A block that must go a distance d moves by one digit of d in each step.
    pub(super) fn all_to_all(self, sequence: &mut Sequence, blocks: &[Region]) -> Vec<Region> {
        let size = self.ranks.len();
        let len_for = |distance: usize| blocks[(self.index + distance) % size].len;
        let mut by_distance: Vec<_> =
            (0..size).map(|distance| blocks[(self.index + distance) % size]).collect();
        let mut unit = 1;
        while unit < size {
            let moving =
                |hop: usize| (0..size).filter(move |distance| distance / unit % self.radix == hop / unit);
            for hop in self.distances(unit) {
                let data = sequence.pack(moving(hop).map(|distance| by_distance[distance]));
                sequence.send(self.ahead(hop), SCATTER_ID, data);
            }
            for hop in self.distances(unit) {
                let lens = moving(hop).map(|distance| len_for(distance - distance % (unit * self.radix)));
                let message = sequence.receive(self.behind(hop), SCATTER_ID, lens.clone().sum());
                for (distance, block) in moving(hop).zip(message.cut(lens)) {
                    by_distance[distance] = block;
                }
            }
            unit *= self.radix;
        }
        (0..size).map(|source| by_distance[(self.index + size - source) % size]).collect()
    }

    /// How far away the partners of one step are.
    fn distances(self, unit: usize) -> impl Iterator<Item = usize> {
        (1..self.radix)
            .map(move |digit| digit * unit)
            .take_while(move |&distance| distance < self.ranks.len())
    }

    fn ahead(self, distance: usize) -> Rank {
        self.ranks[(self.index + distance) % self.ranks.len()]
    }

    fn behind(self, distance: usize) -> Rank {
        self.ahead(self.ranks.len() - distance)
    }
}
