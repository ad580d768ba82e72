//! Which rank has which row.

use std::fmt;

/// A rank, and the size of its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// From 0.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
}

/// How a table's rows are sharded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// Among N ranks, id k belongs to rank k mod N. A static table has it at row k div N there.
    Distributed,
    /// This rank has them all.
    Localized(usize),
}

impl Placement {
    #[inline]
    pub(crate) fn owner(self, id: i64, ranks: usize) -> usize {
        match self {
            // This is done for each id, and a division is slow.
            Self::Distributed if ranks.is_power_of_two() => id as usize & (ranks - 1),
            Self::Distributed => id.rem_euclid(ranks as i64) as usize,
            Self::Localized(owner) => owner,
        }
    }

    /// The row of a static table's id in its owner's shard.
    #[inline]
    pub(crate) fn row(self, id: i64, ranks: usize) -> usize {
        match self {
            Self::Distributed if ranks.is_power_of_two() => id as usize >> ranks.trailing_zeros(),
            Self::Distributed => id as usize / ranks,
            Self::Localized(_) => id as usize,
        }
    }

    /// The ids of a static table that a rank has, in the order of its shard.
    pub(crate) fn ids(self, count: usize, place: Place) -> impl ExactSizeIterator<Item = i64> {
        let (first, step) = match self {
            Self::Distributed => (place.rank, place.size),
            Self::Localized(owner) => (if owner == place.rank { 0 } else { count }, 1),
        };
        (first..count).step_by(step).map(|id| id as i64)
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Distributed => f.write_str("distributed"),
            Self::Localized(owner) => write!(f, "localized:{owner}"),
        }
    }
}
