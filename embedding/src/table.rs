//! One rank's view of a table.

use std::fmt;
use std::ops::{Deref, RangeInclusive};
use std::sync::Arc;

use tfwire::{Code, Error, Result};

use crate::{DynamicTable, Place, Placement, invalid};

/// A table of float32 rows. `Shard` is `&[f32]`, or `&mut [f32]` where it is to be written.
#[derive(Clone)]
pub struct Table<'a, Shard = &'a [f32]> {
    /// The same at every rank.
    pub name: &'a str,
    /// The length of a row.
    pub dimension: usize,
    /// Who has which row.
    pub placement: Placement,
    /// This rank's.
    pub rows: Rows<Shard>,
}

/// Where a rank keeps its rows.
#[derive(Clone)]
pub enum Rows<Shard> {
    /// In the caller's memory.
    Static {
        /// The rows of all ranks together. Ids go from 0 to below it.
        count: usize,
        /// This rank's, by rising id.
        shard: Shard,
    },
    /// In a hash table, which takes any id.
    Dynamic(Arc<DynamicTable>),
}

impl<Shard: Deref<Target = [f32]>> Table<'_, Shard> {
    /// That `rows`, its own or an optimizer's for it, are what this rank should have.
    pub(crate) fn check(&self, rows: &Rows<Shard>, place: Place) -> Result<()> {
        let Place { rank, size } = place;
        if self.dimension == 0 {
            return Err(self.refuse("its rows are empty"));
        }
        if matches!(self.placement, Placement::Localized(owner) if owner >= size) {
            return Err(self.refuse(format!("it is {}, but there are {size} ranks", self.placement)));
        }
        match (rows, &self.rows) {
            (Rows::Static { shard, .. }, &Rows::Static { count, .. }) => {
                let due = self.placement.ids(count, place).len().saturating_mul(self.dimension);
                let problem = || {
                    let (name, len) = (self.name, shard.len());
                    Code::FailedPrecondition.because(format!(
                        "table {name:?} has {len} values here, and rank {rank} of {size} needs {due}: it is \
                         not initialized, could not be copied for lack of memory, or was made in another job"
                    ))
                };
                (shard.len() == due).then_some(()).ok_or_else(problem)
            }
            (Rows::Dynamic(table), Rows::Dynamic(_)) if table.dimension() == self.dimension => Ok(()),
            _ => Err(self.refuse("its rows are of another kind or dimension than it is")),
        }
    }

    pub(crate) fn valid_ids(&self) -> RangeInclusive<i64> {
        match &self.rows {
            Rows::Static { count, .. } => 0..=i64::try_from(*count).unwrap_or(i64::MAX) - 1,
            Rows::Dynamic(table) if table.has_int32_keys() => i32::MIN.into()..=i32::MAX.into(),
            Rows::Dynamic(_) => i64::MIN..=i64::MAX,
        }
    }

    pub(crate) fn check_ids(&self, ids: &[i64]) -> Result<()> {
        let valid = self.valid_ids();
        let Some(id) = ids.iter().find(|id| !valid.contains(id)) else { return Ok(()) };
        Err(self.refuse(format!("id {id} is not in [{}, {})", valid.start(), valid.end() + 1)))
    }
}

impl<Shard> Table<'_, Shard> {
    pub(crate) fn refuse(&self, problem: impl fmt::Display) -> Error {
        invalid(format!("table {:?}: {problem}", self.name))
    }
}

impl<Shard> fmt::Display for Table<'_, Shard> {
    /// Shows what the ranks must agree on.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, dimension, placement, rows } = self;
        match rows {
            Rows::Static { count, .. } => write!(f, "{name:?} ({count} x {dimension}, {placement})"),
            Rows::Dynamic(_) => write!(f, "{name:?} (dynamic x {dimension}, {placement})"),
        }
    }
}
