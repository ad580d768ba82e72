//! Which ranks share a host, and so the way that each block of a tensor takes.
//!
//! A block has a *root*, at which its reduction ends and its broadcast starts. On each host one rank is
//! its *leader*. The leaders form a ring, and each deals directly with the rest of its host. So with a rank
//! to a host this is the ring algorithm, on one host it is direct reduction, and otherwise it has two
//! levels. The first two are *flat*, and reduce in the same order: round the ranks, ending with the root.

use std::collections::HashMap;
use std::hash::Hash;

use crate::Rank;

/// The most ranks that all talk to each other. A larger group on one host uses the ring.
pub(crate) const LARGEST_MESH: usize = 16;

pub(crate) struct Topology {
    /// The ranks that take part, host by host.
    hosts: Vec<Vec<Rank>>,
    /// For each rank of the group that takes part: its host, and its place among all those of `hosts`.
    places: Vec<(usize, usize)>,
    /// The ranks that take part, in order.
    pub(crate) ranks: Vec<Rank>,
    /// Whether all of them share memory.
    pub(crate) is_shared_memory: bool,
}

/// A rank's place in a tree.
#[derive(Debug, PartialEq)]
pub(crate) struct TreeLinks {
    /// The root has none.
    pub(crate) parent: Option<Rank>,
    pub(crate) children: Vec<Rank>,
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

impl Topology {
    /// From the host of each rank, and whether all would share memory with the others of their host.
    pub(crate) fn new(hosts: impl IntoIterator<Item = impl Hash + Eq>, may_share_memory: bool) -> Self {
        let grouped = by_host(hosts);
        let is_shared_memory = may_share_memory && grouped.len() == 1;
        match &grouped[..] {
            [all] if all.len() > LARGEST_MESH => {
                Self::of(all.iter().map(|&rank| vec![rank]).collect(), is_shared_memory)
            }
            _ => Self::of(grouped, is_shared_memory),
        }
    }

    /// `absent` is sorted.
    pub(crate) fn without(&self, absent: &[Rank]) -> Self {
        let present =
            |host: &Vec<Rank>| host.iter().copied().filter(|it| absent.binary_search(it).is_err()).collect();
        let hosts = self.hosts.iter().map(present).filter(|host: &Vec<Rank>| !host.is_empty());
        Self::of(hosts.collect(), self.is_shared_memory)
    }

    fn of(hosts: Vec<Vec<Rank>>, is_shared_memory: bool) -> Self {
        let mut ranks = hosts.concat();
        let mut places = vec![(0, 0); ranks.iter().max().map_or(0, |last| last + 1)];
        let by_host =
            hosts.iter().enumerate().flat_map(|(host, ranks)| ranks.iter().map(move |&rank| (host, rank)));
        by_host.enumerate().for_each(|(place, (host, rank))| places[rank] = (host, place));
        ranks.sort_unstable();
        Self { hosts, places, ranks, is_shared_memory }
    }

    pub(crate) fn host_count(&self) -> usize {
        self.hosts.len()
    }

    pub(crate) fn most_on_a_host(&self) -> usize {
        self.hosts.iter().map(Vec::len).max().unwrap_or(0)
    }

    pub(crate) fn is_flat(&self) -> bool {
        self.hosts.len() == 1 || self.hosts.len() == self.ranks.len()
    }

    /// A rank's place in `ranks`.
    pub(crate) fn index(&self, rank: Rank) -> usize {
        self.ranks.partition_point(|&other| other < rank)
    }

    /// A rank folds its children's parts in this order, then its own, and sends that to its parent.
    pub(crate) fn reduction(&self, rank: Rank, root: Rank) -> TreeLinks {
        let (distance, hosts) = (self.distance(rank, root), self.hosts.len());
        // The ring starts just after the root's host.
        let previous = (distance + hosts - 1) % hosts;
        self.tree_links(
            rank,
            root,
            (distance > 0).then_some(distance + 1),
            (previous > 0).then_some(previous),
        )
    }

    /// The hosts form a tree of this arity. At one it is the ring.
    pub(crate) fn broadcast(&self, rank: Rank, root: Rank, arity: usize) -> TreeLinks {
        let distance = self.distance(rank, root);
        let children = (distance * arity + 1..=(distance + 1) * arity).filter(|&it| it < self.hosts.len());
        self.tree_links(rank, root, distance.checked_sub(1).map(|it| it / arity), children)
    }

    /// From the parent and the children of the rank's host, each by its distance from the root's.
    fn tree_links(
        &self,
        rank: Rank,
        root: Rank,
        parent: Option<usize>,
        children: impl IntoIterator<Item = usize>,
    ) -> TreeLinks {
        let (host, leader) = (self.places[rank].0, self.leader(self.places[rank].0, root));
        if rank != leader {
            return TreeLinks { parent: Some(leader), children: Vec::new() };
        }
        let leader_at = |distance| self.leader((self.places[root].0 + distance) % self.hosts.len(), root);
        let neighbours = self.round(host, root).filter(|&other| other != rank);
        TreeLinks {
            parent: parent.map(leader_at),
            children: children.into_iter().map(leader_at).chain(neighbours).collect(),
        }
    }

    /// How many hosts after the root's the rank's is.
    fn distance(&self, rank: Rank, root: Rank) -> usize {
        (self.places[rank].0 + self.hosts.len() - self.places[root].0) % self.hosts.len()
    }

    /// The order in which the ranks' parts of a block are reduced, by any algorithm.
    pub(crate) fn order(&self, root: Rank) -> impl Iterator<Item = Rank> {
        let (home, hosts) = (self.places[root].0, self.hosts.len());
        (1..=hosts).flat_map(move |step| self.round((home + step) % hosts, root))
    }

    fn leader(&self, host: usize, root: Rank) -> Rank {
        let ((home, place), ranks) = (self.places[root], &self.hosts[host]);
        if host == home { root } else { ranks[place % ranks.len()] }
    }

    /// The ranks of a host, ending with the leader.
    fn round(&self, host: usize, root: Rank) -> impl Iterator<Item = Rank> + Clone {
        let (ranks, leader) = (&self.hosts[host], self.leader(host, root));
        let (up_to_leader, rest) = ranks.split_at(ranks.partition_point(|&rank| rank <= leader));
        rest.iter().chain(up_to_leader).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ranks under `rank` in a tree, each after its children.
    fn walk(tree: &dyn Fn(Rank) -> TreeLinks, rank: Rank) -> Vec<Rank> {
        let children = tree(rank).children;
        assert!(children.iter().all(|&child| tree(child).parent == Some(rank)));
        children.iter().flat_map(|&child| walk(tree, child)).chain([rank]).collect()
    }

    #[test]
    fn in_any_topology_the_trees_reach_every_rank_and_follow_the_order() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..500 {
            let (size, hosts, arity) = (random.usize(1..24), random.usize(1..8), random.usize(1..5));
            let absent: Vec<_> = (1..size).filter(|_| random.u8(..5) == 0).collect();
            let topology = Topology::new((0..size).map(|_| random.usize(..hosts)), true).without(&absent);
            for &root in &topology.ranks {
                let reduced = walk(&|rank| topology.reduction(rank, root), root);
                assert_eq!(reduced, topology.order(root).collect::<Vec<_>>());
                for mut ranks in [reduced, walk(&|rank| topology.broadcast(rank, root, arity), root)] {
                    ranks.sort_unstable();
                    assert_eq!(ranks, topology.ranks);
                }
            }
        }
    }

    #[test]
    fn one_host_and_a_host_each_reduce_in_the_same_order() {
        for topology in [Topology::new([0; 5], true), Topology::new(0..5, true)] {
            assert_eq!(topology.order(2).collect::<Vec<_>>(), [3, 4, 0, 1, 2]);
        }
    }
}
