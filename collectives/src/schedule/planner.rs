//! Makes each operation's schedule, and keeps those that will be needed again.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Space::{Input, Output};
use super::bruck::Bruck;
use super::cost::{Algorithm, CostModel};
use super::pipeline::Pipeline;
use super::{Lane, Region, Schedule};
use crate::Rank;
use crate::layout::{LARGEST_MESH, Layout};

/// The cache is emptied when its schedules have more steps than this, which take about 20 MB.
const MOST_CACHED_STEPS: usize = 1 << 17;
/// A count, or a root.
const WORD: usize = size_of::<u64>();

pub(crate) struct Planner {
    pub(crate) layout: Layout,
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
    pub(crate) fn new(layout: Layout, rank: Rank) -> Self {
        Self { cost: CostModel::new(&layout), layout, rank, cache: FxHashMap::default(), cached_steps: 0 }
    }

    /// With no bytes it is a barrier.
    pub(crate) fn all_reduce(&mut self, len: usize, element: usize) -> Arc<Schedule> {
        self.cached(Key::AllReduce { len, element }, |this| this.all_reduce_lanes(len, element))
    }

    pub(crate) fn reduce_scatter(&mut self, rows: usize, row_len: usize) -> Arc<Schedule> {
        self.cached(Key::ReduceScatter { rows, row_len }, |this| {
            let shares = (0..this.layout.ranks.len()).map(|index| this.share(rows, index) * row_len);
            this.reduce_scatter_lanes(&shares.collect::<Vec<_>>())
        })
    }

    /// The rows that the rank at `index` gets from a reduce-scatter.
    pub(crate) fn share(&self, rows: usize, index: usize) -> usize {
        let size = self.layout.ranks.len();
        rows / size + usize::from(index < rows % size)
    }

    /// An all-gather of one word from each rank.
    pub(crate) fn gather_words(&mut self) -> Arc<Schedule> {
        self.cached(Key::GatherWords, |this| {
            vec![this.bruck_gather_lane(this.cost.small_radix(), &vec![WORD; this.layout.ranks.len()])]
        })
    }

    /// An all-to-all of one word for each rank.
    pub(crate) fn transpose_words(&mut self) -> Arc<Schedule> {
        self.cached(Key::TransposeWords, |this| {
            let (size, mut lane) = (this.layout.ranks.len(), Lane::default());
            let words =
                this.bruck(this.cost.small_radix()).all_to_all(&mut lane, &Input.cut(&vec![WORD; size]));
            lane.copy_all(words, Output.first(size * WORD));
            vec![lane]
        })
    }

    /// It follows an exchange of words, as do the other schedules below, so it need not hear from all.
    pub(crate) fn broadcast(&mut self, root: Rank, len: usize) -> Arc<Schedule> {
        self.cached(Key::Broadcast { root, len }, |this| {
            let arity = this.cost.broadcast(len);
            vec![this.pipeline(root, len).broadcast(Input.first(len), Output.first(len), arity).lane]
        })
    }

    pub(crate) fn all_gather(&self, lens: &[usize]) -> Arc<Schedule> {
        self.schedule(match self.cost.all_gather(lens.iter().sum()) {
            Algorithm::Bruck(radix) => vec![self.bruck_gather_lane(radix, lens)],
            _ => (self.layout.ranks.iter().zip(Output.cut(lens)))
                .map(|(&root, to)| self.pipeline(root, to.len).broadcast(Input.first(to.len), to, 1).lane)
                .collect(),
        })
    }

    /// Whether an all-gather is best done as an all-to-all is, which needs no lengths to start.
    pub(crate) fn gathers_directly(&self) -> bool {
        self.layout.is_flat() && self.layout.ranks.len() <= LARGEST_MESH
    }

    /// Sends each other rank its block of the input, given as offset and length.
    pub(crate) fn send_blocks(&self, blocks: &[(usize, usize)]) -> Arc<Schedule> {
        let (mut lane, own) = (Lane::default(), self.index());
        // Each rank starts with another, so that they do not all send to the same one at once.
        for index in (own + 1..blocks.len()).chain(0..own) {
            let (offset, len) = blocks[index];
            if len > 0 {
                lane.send(self.layout.ranks[index], 0, Region { space: Input, offset, len });
            }
        }
        self.schedule(vec![lane])
    }

    /// Receives what [`send_blocks`](Self::send_blocks) sends. This rank's own block is at `own_offset`.
    pub(crate) fn receive_blocks(&self, lens: &[usize], own_offset: usize) -> Arc<Schedule> {
        let mut lanes = Vec::new();
        let mut own = Lane::default();
        for (&from, to) in self.layout.ranks.iter().zip(Output.cut(lens)).filter(|(_, to)| to.len > 0) {
            if from == self.rank {
                own.copy(Region { space: Input, offset: own_offset, len: to.len }, to);
            } else {
                let mut lane = Lane::default();
                lane.receive_into(from, 0, to);
                lanes.push(lane);
            }
        }
        // Last, so that the others' blocks are on their way meanwhile.
        lanes.push(own);
        self.schedule(lanes)
    }

    pub(crate) fn index(&self) -> usize {
        self.layout.index(self.rank)
    }

    fn all_reduce_lanes(&self, len: usize, element: usize) -> Vec<Lane> {
        let (ranks, mut lane) = (&self.layout.ranks, Lane::default());
        let lens = segment_lens(len, element, ranks.len());
        // The first segment starts at the first rank, and so ends at the last.
        let roots = ranks.iter().copied().cycle().skip(ranks.len() - 1);
        let segments = roots.zip(Input.cut(&lens).into_iter().zip(Output.cut(&lens)));
        let segments = segments.filter(|(_, (input, _))| input.len > 0);
        match self.cost.all_reduce(len) {
            Algorithm::GatherAll(radix) => {
                let tensors =
                    self.bruck(radix).all_gather(&mut lane, Input.first(len), &vec![len; ranks.len()]);
                for (root, (input, output)) in segments {
                    let part = |tensor: Region| Region {
                        offset: tensor.offset + input.offset,
                        len: input.len,
                        ..tensor
                    };
                    let parts: Vec<_> = self.in_order(&tensors, root).into_iter().map(part).collect();
                    lane.reduce(&parts, output);
                }
                vec![lane]
            }
            Algorithm::Bruck(radix) => {
                let (mut inputs, mut outputs) = (Input.cut(&lens), Output.cut(&lens));
                inputs.rotate_left(1);
                outputs.rotate_left(1);
                let (bruck, own) = (self.bruck(radix), outputs[self.index()]);
                let parts = bruck.all_to_all(&mut lane, &inputs);
                lane.reduce(&self.in_order(&parts, self.rank), own);
                let lens: Vec<_> = outputs.iter().map(|output| output.len).collect();
                for (block, output) in bruck.all_gather(&mut lane, own, &lens).into_iter().zip(outputs) {
                    lane.copy(block, output);
                }
                vec![lane]
            }
            Algorithm::Exchange => segments
                .map(|(root, (input, output))| self.pipeline(root, input.len).exchange(input, output).lane)
                .collect(),
            Algorithm::Ring => segments
                .map(|(root, (input, output))| {
                    self.pipeline(root, input.len).reduce(input, output).broadcast(output, output, 1).lane
                })
                .collect(),
        }
    }

    fn reduce_scatter_lanes(&self, lens: &[usize]) -> Vec<Lane> {
        let (inputs, output, mut lane) = (Input.cut(lens), Output.first(lens[self.index()]), Lane::default());
        if let Algorithm::Bruck(radix) = self.cost.reduce_scatter(lens.iter().sum()) {
            let parts = self.bruck(radix).all_to_all(&mut lane, &inputs);
            lane.reduce(&self.in_order(&parts, self.rank), output);
            return vec![lane];
        }
        if lens.contains(&0) {
            // A rank without a share would not hear from all.
            self.bruck(2).all_gather(&mut lane, Input.first(0), &vec![0; lens.len()]);
        }
        let shares = self.layout.ranks.iter().zip(inputs);
        shares
            .map(|(&root, input)| self.pipeline(root, input.len).reduce(input, output).lane)
            .chain([lane])
            .collect()
    }

    fn bruck_gather_lane(&self, radix: usize, lens: &[usize]) -> Lane {
        let mut lane = Lane::default();
        let blocks = self.bruck(radix).all_gather(&mut lane, Input.first(lens[self.index()]), lens);
        lane.copy_all(blocks, Output.first(lens.iter().sum()));
        lane
    }

    /// The ranks' `parts` of the segment that ends at `root`, in the order in which they are folded.
    fn in_order(&self, parts: &[Region], root: Rank) -> Vec<Region> {
        self.layout.order(root).map(|rank| parts[self.layout.index(rank)]).collect()
    }

    fn bruck(&self, radix: usize) -> Bruck<'_> {
        Bruck { ranks: &self.layout.ranks, index: self.index(), radix }
    }

    fn pipeline(&self, root: Rank, len: usize) -> Pipeline<'_> {
        Pipeline::new(&self.layout, self.rank, root, len)
    }

    fn schedule(&self, mut lanes: Vec<Lane>) -> Arc<Schedule> {
        lanes.retain(|lane| !lane.steps.is_empty() && lane.pipelined != Some(0));
        Arc::new(Schedule::new(lanes, self.cost.piece()))
    }

    fn cached(&mut self, key: Key, lanes: impl FnOnce(&Self) -> Vec<Lane>) -> Arc<Schedule> {
        if let Some(schedule) = self.cache.get(&key) {
            return schedule.clone();
        }
        if self.cached_steps > MOST_CACHED_STEPS {
            self.cache.clear();
            self.cached_steps = 0;
        }
        let schedule = self.schedule(lanes(self));
        self.cached_steps += 1 + schedule.lanes.iter().map(|lane| lane.steps.capacity()).sum::<usize>();
        self.cache.insert(key, schedule.clone());
        schedule
    }
}

/// A tensor's segments, cut where TensorFlow's own ring cuts them, so that the bits are the same too.
fn segment_lens(len: usize, element: usize, count: usize) -> Vec<usize> {
    let step = ((len / element).div_ceil(count) * element / 64 + 1) * 64;
    (0..count).map(|index| ((index + 1) * step).min(len) - (index * step).min(len)).collect()
}
