//! Which algorithm is expected to be fastest. Ranks must come to the same answer, so this is integer
//! arithmetic on nominal figures, and nothing in it is measured.

use crate::schedule::topology::{LARGEST_MESH, Topology};

/// Bruck's algorithms hold several copies of a tensor, so a longer one is always pipelined.
const LONGEST_UNPIPELINED: u128 = 16 << 20;
/// Picoseconds to copy or fold a byte.
const COPY: u128 = 100;

/// In picoseconds.
#[derive(Clone, Copy)]
struct Link {
    latency: u128,
    /// The processor's time for a message.
    overhead: u128,
    byte: u128,
    /// Small enough to be folded from the cache that it lands in.
    chunk: usize,
}

/// Ten gigabits a second, in a data centre.
const NETWORK: Link = Link { latency: 25_000_000, overhead: 5_000_000, byte: 800, chunk: 512 << 10 };
const SHARED_MEMORY: Link = Link { latency: 500_000, overhead: 300_000, byte: 100, chunk: 64 << 10 };

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Algorithm {
    /// Every rank gets every tensor by Bruck's all-gather of this radix, and does all the arithmetic.
    GatherAll(usize),
    /// Each rank reduces one block. The blocks move by Bruck's algorithms of this radix.
    Bruck(usize),
    /// As `GatherAll` in one step, and in chunks.
    Exchange,
    /// As `Bruck`, but round the hosts, reduced on the way, and in chunks.
    Ring,
}

pub(super) struct CostModel {
    link: Link,
    ranks: u128,
    hosts: u128,
    /// The ranks that share a network card.
    sharers: u128,
}

impl CostModel {
    pub(super) fn new(topology: &Topology) -> Self {
        Self {
            link: if topology.is_shared_memory { SHARED_MEMORY } else { NETWORK },
            ranks: topology.ranks.len() as u128,
            hosts: topology.host_count() as u128,
            sharers: if topology.is_flat() { 1 } else { topology.most_on_a_host() as u128 },
        }
    }

    pub(super) fn chunk(&self) -> usize {
        self.link.chunk
    }

    pub(super) fn all_reduce(&self, len: usize) -> Algorithm {
        let (len, others) = (len as u128, self.ranks - 1);
        let mut costs = Vec::new();
        for radix in self.radices() {
            let both = self.bruck_scatter(radix, len).saturating_add(self.bruck_gather(radix, len));
            costs.push((Algorithm::GatherAll(radix), self.bruck_gather(radix, len * self.ranks)));
            costs.push((Algorithm::Bruck(radix), both));
        }
        if len > 0 && self.ranks == 2 {
            costs.push((Algorithm::Exchange, self.pipelined(1, 2, others * len)));
        }
        if len > 0 {
            costs.push((Algorithm::Ring, 2 * self.ring(len)));
        }
        cheapest(costs)
    }

    /// `Bruck` or `Ring`, for tensors of `len` bytes.
    pub(super) fn reduce_scatter(&self, len: usize) -> Algorithm {
        self.bruck_or_ring(len, |radix| self.bruck_scatter(radix, len as u128))
    }

    /// `Bruck` or `Ring`, for a result of `len` bytes.
    pub(super) fn all_gather(&self, len: usize) -> Algorithm {
        self.bruck_or_ring(len, |radix| self.bruck_gather(radix, len as u128))
    }

    /// The radix for a few bytes from each rank.
    pub(super) fn small_radix(&self) -> usize {
        cheapest(self.radices().map(|radix| (radix, self.bruck_gather(radix, 0))))
    }

    /// The arity of the tree of hosts. At one it is a chain, in which no host sends a byte twice.
    pub(super) fn broadcast(&self, len: usize) -> usize {
        let Link { latency, overhead, byte, chunk } = self.link;
        let cost = |arity: u128| {
            let (mut depth, mut reached, mut level) = (0, 1, 1);
            while reached < self.hosts {
                level *= arity;
                (depth, reached) = (depth + 1, reached + level);
            }
            let first = len.min(chunk) as u128;
            depth * (latency + arity * (overhead + first * byte)) + arity * (len as u128 - first) * byte
        };
        cheapest([1, 2, 4, 8].map(|arity| (arity, cost(arity as u128))))
    }

    fn bruck_or_ring(&self, len: usize, bruck: impl Fn(usize) -> u128) -> Algorithm {
        let ring = (Algorithm::Ring, self.ring(len as u128));
        cheapest(self.radices().map(|radix| (Algorithm::Bruck(radix), bruck(radix))).chain([ring]))
    }

    /// A higher radix has fewer steps and more connections.
    fn radices(&self) -> impl Iterator<Item = usize> + use<> {
        let ranks = self.ranks as usize;
        (3..=LARGEST_MESH).contains(&ranks).then_some(ranks).into_iter().chain([2])
    }

    fn bruck_gather(&self, radix: usize, total: u128) -> u128 {
        self.bruck(radix, total, |_| total - total / self.ranks)
    }

    fn bruck_scatter(&self, radix: usize, len: u128) -> u128 {
        self.bruck(radix, len, |steps| steps * (len - len / radix as u128))
    }

    /// `sent` gives a rank's bytes, from the number of steps.
    fn bruck(&self, radix: usize, held: u128, sent: impl Fn(u128) -> u128) -> u128 {
        let Link { latency, overhead, byte, .. } = self.link;
        if held > LONGEST_UNPIPELINED {
            return u128::MAX;
        }
        let steps = (self.ranks - 1).checked_ilog(radix as u128).map_or(0, |it| u128::from(it) + 1);
        steps * (latency + (radix as u128 - 1) * overhead) + sent(steps) * (self.sharers * byte + COPY)
    }

    /// Half of an all-reduce.
    fn ring(&self, len: u128) -> u128 {
        let hops = self.hosts - 1 + u128::from(self.hosts < self.ranks);
        let parties = if self.hosts > 1 { self.hosts } else { self.ranks };
        self.pipelined(hops, self.ranks - 1, len - len / parties)
    }

    fn pipelined(&self, hops: u128, messages: u128, sent: u128) -> u128 {
        let Link { latency, overhead, byte, chunk } = self.link;
        // Only the last chunk's arithmetic is not hidden behind the link.
        hops * latency + messages * overhead + sent * byte + sent.min(chunk as u128) * COPY
    }
}

/// The first of those that cost least.
fn cheapest<T>(costs: impl IntoIterator<Item = (T, u128)>) -> T {
    costs.into_iter().min_by_key(|(_, cost)| *cost).expect("there is a choice").0
}
