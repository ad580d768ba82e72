//! What one rank does in a collective, as plain data: sends, receives, copies and folds.
//!
//! A schedule is a set of sequences. The steps of a sequence run in order, and sequences run side by side, on
//! memory that no other sequence writes. Every schedule keeps two rules, on which the
//! [protocol](crate::protocol) stands:
//!
//! - No rank finishes before it has heard, directly or not, from every other.
//! - The output is not written before then either, so a collective in place can be started again.

mod bruck;
mod cost;
mod pipeline;
mod planner;
pub(crate) mod topology;

pub(crate) use self::planner::Planner;
use crate::Rank;

#[derive(Debug)]
pub(crate) struct Schedule {
    pub(crate) sequences: Vec<Sequence>,
    /// The bytes of a pipelined sequence that one round moves.
    pub(crate) chunk: usize,
    pub(crate) rounds: usize,
    /// The ranks that it sends to or receives from.
    pub(crate) peers: Vec<Rank>,
}

#[derive(Debug, Default)]
pub(crate) struct Sequence {
    pub(crate) steps: Vec<Step>,
    /// The bytes of [`Space::Scratch`].
    pub(crate) scratch: usize,
    /// If set, every region has this length, and the sequence runs once for each chunk of it.
    pub(crate) pipelined: Option<usize>,
    receives: usize,
}

/// A message's `id` tells it from the others between the same two ranks.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Step {
    Send {
        to: Rank,
        id: u32,
        data: Region,
    },
    /// Waits for a message. `into` is either its own [`Space::Received`] or part of the output.
    Receive {
        from: Rank,
        id: u32,
        into: Region,
    },
    Copy {
        from: Region,
        to: Region,
    },
    /// `to` may be either operand.
    Fold {
        total: Region,
        next: Region,
        to: Region,
    },
    /// Turns the fold over all ranks into the result.
    Finish(Region),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Region {
    pub(crate) space: Space,
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Space {
    Input,
    Output,
    Scratch,
    /// One of the sequence's messages, counted in the order of its steps.
    Received(usize),
}

impl Step {
    /// What it writes.
    pub(crate) fn target(self) -> Option<Region> {
        match self {
            Self::Send { .. } => None,
            Self::Receive { into: to, .. }
            | Self::Copy { to, .. }
            | Self::Fold { to, .. }
            | Self::Finish(to) => Some(to),
        }
    }
}

impl Space {
    /// Its first `len` bytes.
    fn first(self, len: usize) -> Region {
        Region { space: self, offset: 0, len }
    }

    /// Consecutive regions from its start.
    fn cut(self, lens: &[usize]) -> Vec<Region> {
        self.first(lens.iter().sum()).cut(lens.iter().copied()).collect()
    }
}

impl Region {
    fn cut(self, lens: impl Iterator<Item = usize>) -> impl Iterator<Item = Self> {
        lens.scan(self.offset, move |next, len| {
            let offset = std::mem::replace(next, *next + len);
            Some(Self { offset, len, ..self })
        })
    }
}

impl Schedule {
    fn new(sequences: Vec<Sequence>, chunk: usize) -> Self {
        let rounds = sequences.iter().map(|sequence| sequence.rounds(chunk)).max().unwrap_or(0);
        let peer = |step: &Step| match *step {
            Step::Send { to: peer, .. } | Step::Receive { from: peer, .. } => Some(peer),
            _ => None,
        };
        let mut peers: Vec<_> =
            sequences.iter().flat_map(|sequence| &sequence.steps).filter_map(peer).collect();
        peers.sort_unstable();
        peers.dedup();
        Self { sequences, chunk, rounds, peers }
    }
}

impl Sequence {
    fn pipelined(len: usize) -> Self {
        Self { pipelined: Some(len), ..Self::default() }
    }

    pub(crate) fn rounds(&self, chunk: usize) -> usize {
        self.pipelined.map_or(1, |len| len.div_ceil(chunk))
    }

    fn send(&mut self, to: Rank, id: u32, data: Region) {
        self.steps.push(Step::Send { to, id, data });
    }

    fn receive(&mut self, from: Rank, id: u32, len: usize) -> Region {
        let into = Space::Received(self.receives).first(len);
        self.receives += 1;
        self.steps.push(Step::Receive { from, id, into });
        into
    }

    fn receive_into(&mut self, from: Rank, id: u32, output: Region) {
        self.steps.push(Step::Receive { from, id, into: output });
    }

    fn copy(&mut self, from: Region, to: Region) {
        if from.len > 0 && from != to {
            self.steps.push(Step::Copy { from, to });
        }
    }

    fn allocate(&mut self, len: usize) -> Region {
        let offset = self.scratch;
        self.scratch += len;
        Region { space: Space::Scratch, offset, len }
    }

    /// One region that holds `regions` in order. They are copied only if they do not lie so already.
    fn pack(&mut self, regions: impl IntoIterator<Item = Region>) -> Region {
        let runs = merge_adjacent(regions);
        match runs[..] {
            [] => Space::Scratch.first(0),
            [run] => run,
            _ => {
                let packed = self.allocate(runs.iter().map(|run| run.len).sum());
                self.copy_all(runs, packed);
                packed
            }
        }
    }

    fn copy_all(&mut self, regions: impl IntoIterator<Item = Region>, to: Region) {
        let runs = merge_adjacent(regions);
        for (&run, place) in runs.iter().zip(to.cut(runs.iter().map(|run| run.len))) {
            self.copy(run, place);
        }
    }

    /// Folds `regions` from left to right. Only the last step writes `to`.
    fn fold(&mut self, regions: &[Region], to: Region) {
        let [first, middle @ .., last] = regions else { return self.copy(regions[0], to) };
        let mut total = *first;
        if !middle.is_empty() {
            let partial = if to.space == Space::Scratch { to } else { self.allocate(to.len) };
            for &next in middle {
                self.steps.push(Step::Fold { total, next, to: partial });
                total = partial;
            }
        }
        self.steps.push(Step::Fold { total, next: *last, to });
    }

    /// Folds the parts of all ranks into the result.
    fn reduce(&mut self, regions: &[Region], output: Region) {
        if output.len > 0 {
            self.fold(regions, output);
            self.steps.push(Step::Finish(output));
        }
    }
}

fn merge_adjacent(regions: impl IntoIterator<Item = Region>) -> Vec<Region> {
    let mut runs: Vec<Region> = Vec::new();
    for region in regions.into_iter().filter(|region| region.len > 0) {
        match runs.last_mut() {
            Some(run) if run.space == region.space && run.offset + run.len == region.offset => {
                run.len += region.len
            }
            _ => runs.push(region),
        }
    }
    runs
}
