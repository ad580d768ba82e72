//! Makes each operation's schedule, and keeps those that will be needed again.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Space::{Input, Output};
use super::bruck::Bruck;
use super::cost::{Algorithm, CostModel};
use super::pipeline::Pipeline;
use super::{Region, Schedule, Sequence};
use crate::Rank;
use crate::schedule::topology::{LARGEST_MESH, Topology};

/// The cache is emptied when its schedules have more steps than this, which take about 20 MB.
const MOST_CACHED_STEPS: usize = 1 << 17;
/// A count, or a root.
const WORD: usize = size_of::<u64>();

pub(crate) struct Planner {
    pub(crate) topology: Topology,
    rank: Rank,
    cost: CostModel,
    cache: FxHashMap<Key, Arc<Schedule>>,
    cached_steps: usize,
}

#[derive(PartialEq, Eq, Hash)]
enum Key {
    AllReduce { len: usize, element: usize },
    ReduceScatter { rows: usize, row_len: usize },
    Broadcast { root: Rank, len: usize },
    GatherWords,
    TransposeWords,
}

impl Planner {
    pub(crate) fn new(topology: Topology, rank: Rank) -> Self {
        Self { cost: CostModel::new(&topology), topology, rank, cache: FxHashMap::default(), cached_steps: 0 }
    }

    /// With no bytes it is a barrier.
    pub(crate) fn all_reduce(&mut self, len: usize, element: usize) -> Arc<Schedule> {
        self.cached(Key::AllReduce { len, element }, |this| this.all_reduce_sequences(len, element))
    }

    pub(crate) fn reduce_scatter(&mut self, rows: usize, row_len: usize) -> Arc<Schedule> {
        self.cached(Key::ReduceScatter { rows, row_len }, |this| {
            let shares = (0..this.topology.ranks.len()).map(|index| this.share(rows, index) * row_len);
            this.reduce_scatter_sequences(&shares.collect::<Vec<_>>())
        })
    }

    /// The rows that the rank at `index` gets from a reduce-scatter.
    pub(crate) fn share(&self, rows: usize, index: usize) -> usize {
        let size = self.topology.ranks.len();
        rows / size + usize::from(index < rows % size)
    }

    /// An all-gather of one word from each rank.
    pub(crate) fn gather_words(&mut self) -> Arc<Schedule> {
        self.cached(Key::GatherWords, |this| {
            vec![this.bruck_gather_sequence(this.cost.small_radix(), &vec![WORD; this.topology.ranks.len()])]
        })
    }

    /// An all-to-all of one word for each rank.
    pub(crate) fn transpose_words(&mut self) -> Arc<Schedule> {
        self.cached(Key::TransposeWords, |this| {
            let (size, mut sequence) = (this.topology.ranks.len(), Sequence::default());
            let words =
                this.bruck(this.cost.small_radix()).all_to_all(&mut sequence, &Input.cut(&vec![WORD; size]));
            sequence.copy_all(words, Output.first(size * WORD));
            vec![sequence]
        })
    }

    /// It follows an exchange of words, as do the other schedules below, so it need not hear from all.
    pub(crate) fn broadcast(&mut self, root: Rank, len: usize) -> Arc<Schedule> {
        self.cached(Key::Broadcast { root, len }, |this| {
            let arity = this.cost.broadcast(len);
            vec![this.pipeline(root, len).broadcast(Input.first(len), Output.first(len), arity).sequence]
        })
    }

    pub(crate) fn all_gather(&self, lens: &[usize]) -> Arc<Schedule> {
        self.schedule(match self.cost.all_gather(lens.iter().sum()) {
            Algorithm::Bruck(radix) => vec![self.bruck_gather_sequence(radix, lens)],
            _ => (self.topology.ranks.iter().zip(Output.cut(lens)))
                .map(|(&root, to)| self.pipeline(root, to.len).broadcast(Input.first(to.len), to, 1).sequence)
                .collect(),
        })
    }

    /// Whether an all-gather is best done as an all-to-all is, which needs no lengths to start.
    pub(crate) fn gathers_directly(&self) -> bool {
        self.topology.is_flat() && self.topology.ranks.len() <= LARGEST_MESH
    }

    /// Sends each other rank its block of the input, given as offset and length.
    pub(crate) fn send_blocks(&self, blocks: &[(usize, usize)]) -> Arc<Schedule> {
        let (mut sequence, own) = (Sequence::default(), self.index());
        // Each rank starts with another, so that they do not all send to the same one at once.
        for index in (own + 1..blocks.len()).chain(0..own) {
            let (offset, len) = blocks[index];
            if len > 0 {
                sequence.send(self.topology.ranks[index], 0, Region { space: Input, offset, len });
            }
        }
        self.schedule(vec![sequence])
    }

    /// Receives what [`send_blocks`](Self::send_blocks) sends. This rank's own block is at `own_offset`.
    pub(crate) fn receive_blocks(&self, lens: &[usize], own_offset: usize) -> Arc<Schedule> {
        let mut sequences = Vec::new();
        let mut own = Sequence::default();
        for (&from, to) in self.topology.ranks.iter().zip(Output.cut(lens)).filter(|(_, to)| to.len > 0) {
            if from == self.rank {
                own.copy(Region { space: Input, offset: own_offset, len: to.len }, to);
            } else {
                let mut sequence = Sequence::default();
                sequence.receive_into(from, 0, to);
                sequences.push(sequence);
            }
        }
        // Last, so that the others' blocks are on their way meanwhile.
        sequences.push(own);
        self.schedule(sequences)
    }

    pub(crate) fn index(&self) -> usize {
        self.topology.index(self.rank)
    }

    fn all_reduce_sequences(&self, len: usize, element: usize) -> Vec<Sequence> {
        let (ranks, mut sequence) = (&self.topology.ranks, Sequence::default());
        let lens = block_lens(len, element, ranks.len());
        // The first block starts at the first rank, and so ends at the last.
        let roots = ranks.iter().copied().cycle().skip(ranks.len() - 1);
        let blocks = roots.zip(Input.cut(&lens).into_iter().zip(Output.cut(&lens)));
        let blocks = blocks.filter(|(_, (input, _))| input.len > 0);
        match self.cost.all_reduce(len) {
            Algorithm::GatherAll(radix) => {
                let tensors =
                    self.bruck(radix).all_gather(&mut sequence, Input.first(len), &vec![len; ranks.len()]);
                for (root, (input, output)) in blocks {
                    let region = |tensor: Region| Region {
                        offset: tensor.offset + input.offset,
                        len: input.len,
                        ..tensor
                    };
                    let regions: Vec<_> = self.in_order(&tensors, root).into_iter().map(region).collect();
                    sequence.reduce(&regions, output);
                }
                vec![sequence]
            }
            Algorithm::Bruck(radix) => {
                let (mut inputs, mut outputs) = (Input.cut(&lens), Output.cut(&lens));
                inputs.rotate_left(1);
                outputs.rotate_left(1);
                let (bruck, own) = (self.bruck(radix), outputs[self.index()]);
                let regions = bruck.all_to_all(&mut sequence, &inputs);
                sequence.reduce(&self.in_order(&regions, self.rank), own);
                let lens: Vec<_> = outputs.iter().map(|output| output.len).collect();
                for (block, output) in bruck.all_gather(&mut sequence, own, &lens).into_iter().zip(outputs) {
                    sequence.copy(block, output);
                }
                vec![sequence]
            }
            Algorithm::Exchange => blocks
                .map(|(root, (input, output))| {
                    self.pipeline(root, input.len).exchange(input, output).sequence
                })
                .collect(),
            Algorithm::Ring => blocks
                .map(|(root, (input, output))| {
                    self.pipeline(root, input.len).reduce(input, output).broadcast(output, output, 1).sequence
                })
                .collect(),
        }
    }

    fn reduce_scatter_sequences(&self, lens: &[usize]) -> Vec<Sequence> {
        let (inputs, output, mut sequence) =
            (Input.cut(lens), Output.first(lens[self.index()]), Sequence::default());
        if let Algorithm::Bruck(radix) = self.cost.reduce_scatter(lens.iter().sum()) {
            let regions = self.bruck(radix).all_to_all(&mut sequence, &inputs);
            sequence.reduce(&self.in_order(&regions, self.rank), output);
            return vec![sequence];
        }
        if lens.contains(&0) {
            // A rank without a share would not hear from all.
            self.bruck(2).all_gather(&mut sequence, Input.first(0), &vec![0; lens.len()]);
        }
        let shares = self.topology.ranks.iter().zip(inputs);
        shares
            .map(|(&root, input)| self.pipeline(root, input.len).reduce(input, output).sequence)
            .chain([sequence])
            .collect()
    }

    fn bruck_gather_sequence(&self, radix: usize, lens: &[usize]) -> Sequence {
        let mut sequence = Sequence::default();
        let blocks = self.bruck(radix).all_gather(&mut sequence, Input.first(lens[self.index()]), lens);
        sequence.copy_all(blocks, Output.first(lens.iter().sum()));
        sequence
    }

    /// The ranks' `regions` of the block that ends at `root`, in the order in which they are folded.
    fn in_order(&self, regions: &[Region], root: Rank) -> Vec<Region> {
        self.topology.order(root).map(|rank| regions[self.topology.index(rank)]).collect()
    }

    fn bruck(&self, radix: usize) -> Bruck<'_> {
        Bruck { ranks: &self.topology.ranks, index: self.index(), radix }
    }

    fn pipeline(&self, root: Rank, len: usize) -> Pipeline<'_> {
        Pipeline::new(&self.topology, self.rank, root, len)
    }

    fn schedule(&self, mut sequences: Vec<Sequence>) -> Arc<Schedule> {
        sequences.retain(|sequence| !sequence.steps.is_empty() && sequence.pipelined != Some(0));
        Arc::new(Schedule::new(sequences, self.cost.chunk()))
    }

    fn cached(&mut self, key: Key, sequences: impl FnOnce(&Self) -> Vec<Sequence>) -> Arc<Schedule> {
        if let Some(schedule) = self.cache.get(&key) {
            return schedule.clone();
        }
        if self.cached_steps > MOST_CACHED_STEPS {
            self.cache.clear();
            self.cached_steps = 0;
        }
        let schedule = self.schedule(sequences(self));
        self.cached_steps +=
            1 + schedule.sequences.iter().map(|sequence| sequence.steps.capacity()).sum::<usize>();
        self.cache.insert(key, schedule.clone());
        schedule
    }
}

/// A tensor's blocks, cut where TensorFlow's own ring cuts them, so that the bits are the same too.
fn block_lens(len: usize, element: usize, count: usize) -> Vec<usize> {
    let step = ((len / element).div_ceil(count) * element / 64 + 1) * 64;
    (0..count).map(|index| ((index + 1) * step).min(len) - (index * step).min(len)).collect()
}
