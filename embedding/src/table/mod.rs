//! One rank's view of a table.

mod gradient;
mod write;

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use tfwire::{Code, Error, Result};

pub use self::gradient::{Gradient, PooledGradient};
use crate::dynamic::DynamicTable;
use crate::rows::placement::{Place, Placement};
use crate::rows::values::{AsValues, Values, ValuesMut};
use crate::support::invalid;

/// A table. `Shard` is `&[f32]`, or `&mut [f32]` where it is to be written. With [`Values`] and
/// [`ValuesMut`] in their place it may be float16 too.
#[derive(Clone)]
pub struct Table<'a, Shard = &'a [f32]> {
    /// The same at every rank.
    pub name: &'a str,
    /// The length of a row.
    pub dimension: usize,
    /// Which rank has which row.
    pub placement: Placement,
    /// This rank's rows.
    pub rows: Rows<Shard>,
}

/// Where a rank keeps its rows.
#[derive(Clone)]
pub enum Rows<Shard> {
    /// In the caller's memory.
    Static {
        /// The number of rows at all ranks together. Ids go from 0 to below it.
        count: usize,
        /// This rank's rows, in the order of their ids.
        shard: Shard,
    },
    /// In a hash table, which takes any id.
    Dynamic(Arc<DynamicTable>),
}

impl Rows<&[f32]> {
    pub(crate) fn as_float32(&self) -> Rows<Values<'_>> {
        match self {
            Self::Static { count, shard } => Rows::Static { count: *count, shard: Values::Float32(shard) },
            Self::Dynamic(table) => Rows::Dynamic(table.clone()),
        }
    }
}

impl Rows<&mut [f32]> {
    pub(crate) fn as_float32_mut(&mut self) -> Rows<ValuesMut<'_>> {
        match self {
            Self::Static { count, shard } => Rows::Static { count: *count, shard: ValuesMut::Float32(shard) },
            Self::Dynamic(table) => Rows::Dynamic(table.clone()),
        }
    }
}

impl<Shard> Rows<Shard> {
    pub(crate) fn is_float16(&self) -> bool
    where
        Shard: AsValues,
    {
        match self {
            Self::Static { shard, .. } => matches!(shard.as_values(), Values::Float16(_)),
            Self::Dynamic(table) => table.is_float16(),
        }
    }
}

impl Rows<ValuesMut<'_>> {
    /// Whether `slot` is float32, and has a row for each of these.
    pub(crate) fn has_slot(&self, slot: &Rows<ValuesMut>) -> bool {
        match (self, slot) {
            (Self::Static { shard, .. }, Rows::Static { shard: ValuesMut::Float32(values), .. }) => {
                shard.as_values().len() == values.len()
            }
            (Self::Dynamic(table), Rows::Dynamic(slot)) => table.has_slot(slot),
            _ => false,
        }
    }
}

impl Table<'_> {
    pub(crate) fn as_float32(&self) -> Table<'_, Values<'_>> {
        let Self { name, dimension, placement, .. } = *self;
        Table { name, dimension, placement, rows: self.rows.as_float32() }
    }
}

impl Table<'_, &mut [f32]> {
    pub(crate) fn as_float32_mut(&mut self) -> Table<'_, ValuesMut<'_>> {
        let Self { name, dimension, placement, .. } = *self;
        Table { name, dimension, placement, rows: self.rows.as_float32_mut() }
    }
}

impl<Shard> Table<'_, Shard> {
    /// Checks that `rows`, the table's own or an optimizer's for it, have the size that this rank should
    /// have.
    pub(crate) fn check(&self, rows: &Rows<Shard>, place: Place) -> Result<()>
    where
        Shard: AsValues,
    {
        let Place { rank, size } = place;
        if self.dimension == 0 {
            return Err(self.refuse("its dimension is 0"));
        }
        if matches!(self.placement, Placement::Localized(owner) if owner >= size) {
            return Err(self.refuse(format!("it is {}, but there are {size} ranks", self.placement)));
        }
        match (rows, &self.rows) {
            (Rows::Static { shard, .. }, &Rows::Static { count, .. }) => {
                let expected = self.placement.ids(count, place).len().saturating_mul(self.dimension);
                let (name, len) = (self.name, shard.as_values().len());
                if len != expected {
                    return Err(Code::FailedPrecondition.because(format!(
"table {name:?} has {len} values here, and rank {rank} of {size} needs {expected}: it is \
                         not initialized, could not be copied for lack of memory, or was made in another job"
)));
                }
                Ok(())
            }
            (Rows::Dynamic(table), Rows::Dynamic(_)) if table.dimension() == self.dimension => Ok(()),
            _ => Err(self.refuse("its rows or slots do not match its kind or dimension")),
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
        let (least, most) = valid.into_inner();
        let Some(id) = ids.iter().find(|&&id| id < least || id > most) else { return Ok(()) };
        Err(self.refuse(format!("id {id} is not in [{least}, {})", most + 1)))
    }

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
