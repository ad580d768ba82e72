//! Which ranks share a host, and so the way that each segment of a tensor takes.
//!
//! A segment has an *owner*, at which its reduction ends and its spreading starts. On each host one
//! rank *handles* it. The handlers form a ring, and each deals directly with the rest of its host. So
//! with a rank to a host this is the ring algorithm, on one host it is direct reduction, and otherwise
//! it has two levels. The first two reduce in the same order: round the ranks, ending with the owner.

use std::collections::HashMap;
use std::hash::Hash;

use crate::Rank;

/// Direct reduction takes a link between every two ranks, so a larger group on one host uses the ring.
const LARGEST_CLIQUE: usize = 16;

pub(crate) struct Layout {
    /// The ranks that take part, host by host.
    hosts: Vec<Vec<Rank>>,
    /// For each rank of the group that takes part: its host, and its place among all those of `hosts`.
    places: Vec<(usize, usize)>,
    /// The ranks that take part, in order.
    pub(crate) ranks: Vec<Rank>,
}

/// What one rank does with one segment.
#[derive(Debug, PartialEq)]
pub(crate) struct Duty {
    /// Whose parts it reduces, in this order and then its own.
    pub(crate) gathers: Vec<Rank>,
    /// Who gets what it has reduced, unless it is the owner.
    pub(crate) passes_to: Option<Rank>,
    /// Who has the finished segment for it, unless it is the owner.
    pub(crate) gets_from: Option<Rank>,
    /// Who gets the finished segment from it.
    pub(crate) spreads_to: Vec<Rank>,
}

/// The ranks of each host, from the host of each rank.
pub(crate) fn by_host(hosts: impl IntoIterator<Item = impl Hash + Eq>) -> Vec<Vec<Rank>> {
    let (mut numbers, mut grouped) = (HashMap::new(), Vec::<Vec<Rank>>::new());
    for (rank, host) in hosts.into_iter().enumerate() {
        let number = *numbers.entry(host).or_insert(grouped.len());
        grouped.resize(grouped.len().max(number + 1), Vec::new());
        grouped[number].push(rank);
    }
    grouped
}

impl Layout {
    /// From the host of each rank.
    pub(crate) fn new(hosts: impl IntoIterator<Item = impl Hash + Eq>) -> Self {
        let grouped = by_host(hosts);
        match &grouped[..] {
            [all] if all.len() > LARGEST_CLIQUE => Self::of(all.iter().map(|&rank| vec![rank]).collect()),
            _ => Self::of(grouped),
        }
    }

    pub(crate) fn without(&self, absent: &[Rank]) -> Self {
        let present = |host: &Vec<Rank>| host.iter().copied().filter(|rank| !absent.contains(rank)).collect();
        Self::of(self.hosts.iter().map(present).filter(|host: &Vec<Rank>| !host.is_empty()).collect())
    }

    fn of(hosts: Vec<Vec<Rank>>) -> Self {
        let mut ranks = hosts.concat();
        let mut places = vec![(0, 0); ranks.iter().max().map_or(0, |last| last + 1)];
        let by_host =
            hosts.iter().enumerate().flat_map(|(host, ranks)| ranks.iter().map(move |&rank| (host, rank)));
        by_host.enumerate().for_each(|(place, (host, rank))| places[rank] = (host, place));
        ranks.sort_unstable();
        Self { hosts, places, ranks }
    }

    /// A rank's place in `ranks`.
    pub(crate) fn index(&self, rank: Rank) -> usize {
        self.ranks.partition_point(|&other| other < rank)
    }

    pub(crate) fn duty(&self, rank: Rank, owner: Rank) -> Duty {
        let (host, home, hosts) = (self.places[rank].0, self.places[owner].0, self.hosts.len());
        let handler = self.handler(host, owner);
        if rank != handler {
            let (gathers, spreads_to) = Default::default();
            return Duty { gathers, passes_to: Some(handler), gets_from: Some(handler), spreads_to };
        }
        let (before, after) = ((host + hosts - 1) % hosts, (host + 1) % hosts);
        let (previous, next) = (self.handler(before, owner), self.handler(after, owner));
        let neighbours = self.round(host, owner).filter(|&other| other != rank);
        Duty {
            gathers: (before != home).then_some(previous).into_iter().chain(neighbours.clone()).collect(),
            passes_to: (host != home).then_some(next),
            gets_from: (host != home).then_some(previous),
            spreads_to: (after != home).then_some(next).into_iter().chain(neighbours).collect(),
        }
    }

    /// The order in which the ranks' parts of a segment are reduced, by any algorithm.
    pub(crate) fn order(&self, owner: Rank) -> impl Iterator<Item = Rank> {
        let (home, hosts) = (self.places[owner].0, self.hosts.len());
        (1..=hosts).flat_map(move |step| self.round((home + step) % hosts, owner))
    }

    fn handler(&self, host: usize, owner: Rank) -> Rank {
        let ((home, place), ranks) = (self.places[owner], &self.hosts[host]);
        if host == home { owner } else { ranks[place % ranks.len()] }
    }

    /// The ranks of a host, ending with the handler.
    fn round(&self, host: usize, owner: Rank) -> impl Iterator<Item = Rank> + Clone {
        let (ranks, handler) = (&self.hosts[host], self.handler(host, owner));
        let (up_to_handler, rest) = ranks.split_at(ranks.partition_point(|&rank| rank <= handler));
        rest.iter().chain(up_to_handler).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The parts that reach `rank`, in the order in which they are reduced.
    fn reduced_at(layout: &Layout, rank: Rank, owner: Rank) -> Vec<Rank> {
        let gathers = layout.duty(rank, owner).gathers;
        assert!(gathers.iter().all(|&from| layout.duty(from, owner).passes_to == Some(rank)));
        gathers.iter().flat_map(|&from| reduced_at(layout, from, owner)).chain([rank]).collect()
    }

    fn reached_from(layout: &Layout, rank: Rank, owner: Rank) -> Vec<Rank> {
        let spreads_to = layout.duty(rank, owner).spreads_to;
        assert!(spreads_to.iter().all(|&to| layout.duty(to, owner).gets_from == Some(rank)));
        spreads_to.iter().flat_map(|&to| reached_from(layout, to, owner)).chain([rank]).collect()
    }

    #[test]
    fn in_any_layout_the_duties_fit_together_and_follow_the_order() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..500 {
            let (size, hosts) = (random.usize(1..24), random.usize(1..8));
            let absent: Vec<_> = (1..size).filter(|_| random.u8(..5) == 0).collect();
            let layout = Layout::new((0..size).map(|_| random.usize(..hosts))).without(&absent);
            for &owner in &layout.ranks {
                assert_eq!(reduced_at(&layout, owner, owner), layout.order(owner).collect::<Vec<_>>());
                for mut ranks in [reduced_at(&layout, owner, owner), reached_from(&layout, owner, owner)] {
                    ranks.sort_unstable();
                    assert_eq!(ranks, layout.ranks);
                }
            }
        }
    }

    #[test]
    fn one_host_and_a_host_each_reduce_in_the_same_order() {
        for layout in [Layout::new([0; 5]), Layout::new(0..5)] {
            assert_eq!(layout.order(2).collect::<Vec<_>>(), [3, 4, 0, 1, 2]);
        }
    }
}
