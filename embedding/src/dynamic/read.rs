//! The ways to read a dynamic table, which differ in what they do with a missing key.

use std::sync::atomic::Ordering;

use tfwire::api::sync::Mutex;
use tfwire::{Buffer, Pool, Result};

use super::DynamicTable;
use super::stripe::{KeyAccess, Operation};
use crate::support::hash::{mix, to_unit};
use crate::support::memory::{floats, with_capacity, zeros};
use crate::support::workers::Workers;

/// What a lookup does with the keys that a dynamic table lacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum UnknownKeys {
    /// It inserts them.
    #[default]
    Insert,
    /// It inserts each with the table's [chance](super::DynamicConfig::admission), so that rare keys seldom
    /// take room. The others give zeros, and get no gradient.
    Filter,
    /// They give zeros, and get no gradient. The lookup changes nothing, not even the order of eviction.
    Zeros,
}

/// The keys that were evicted to make room for others.
#[derive(Debug, Default)]
pub struct Evicted {
    /// In no set order.
    pub keys: Vec<i64>,
    /// The row that each had.
    pub rows: Vec<f32>,
}

impl DynamicTable {
    /// The keys, and a float32 row for each.
    pub fn export(&self, pool: &Pool, workers: &Workers) -> Result<(Vec<i64>, Buffer)> {
        let keys = self.try_keys()?;
        let mut rows = floats(pool, keys.len(), self.dimension())?;
        self.peek(&keys, bytemuck::cast_slice_mut(&mut rows), workers)?;
        Ok((keys, rows))
    }

    /// Fills `out` with the keys' rows. A key that is missing is inserted.
    pub fn read(&self, keys: &[i64], out: &mut [f32], workers: &Workers) -> Result<()> {
        self.check_len(keys, out)?;
        self.copy_rows(
            self.operation(KeyAccess::Inserting),
            keys,
            out.chunks_exact_mut(self.dimension()),
            workers,
        )
    }

    /// As [`read`](Self::read), but it changes nothing. A key that is missing gives the row that it would
    /// get.
    pub fn peek(&self, keys: &[i64], out: &mut [f32], workers: &Workers) -> Result<()> {
        self.check_len(keys, out)?;
        let (are_found, sampler) =
            (self.read_present(KeyAccess::Present, keys, out, workers)?, self.sampler());
        for ((out, &key), is_found) in out.chunks_exact_mut(self.dimension()).zip(keys).zip(are_found) {
            if !is_found {
                sampler.fill(key, out);
            }
        }
        Ok(())
    }

    /// As [`read`](Self::read), and returns what that has evicted. Keys in `keys` are evicted last.
    pub fn read_and_evict(&self, keys: &[i64], out: &mut [f32], workers: &Workers) -> Result<Evicted> {
        self.check_len(keys, out)?;
        let mut are_found = self.read_present(KeyAccess::Using, keys, out, workers)?;
        // Reserve room for every possible eviction now, so that nothing fails after the first.
        let max_evicted = self.config.capacity.map_or(0, |_| are_found.iter().filter(|&&it| !it).count());
        let evicted = Mutex::new(Evicted {
            keys: with_capacity(max_evicted)?,
            rows: with_capacity(max_evicted * self.dimension())?,
        });
        let keep = |key, row: &[f32]| {
            let mut evicted = evicted.lock();
            evicted.keys.push(key);
            evicted.rows.extend_from_slice(row);
        };
        let operation = Operation { on_eviction: Some(&keep), ..self.operation(KeyAccess::Inserting) };
        self.admit(operation, keys, &mut are_found, |_| true, out, workers)?;
        Ok(std::mem::take(&mut evicted.lock()))
    }

    /// Fills `out` for a lookup of distinct keys, and returns which of them have rows.
    pub(crate) fn look_up(
        &self,
        keys: &[i64],
        unknown: UnknownKeys,
        out: &mut [f32],
        workers: &Workers,
    ) -> Result<Vec<bool>> {
        if unknown == UnknownKeys::Insert && self.config.capacity.is_none() {
            self.read(keys, out, workers)?;
            return Ok(vec![true; keys.len()]);
        }
        // Read the known keys first, so that no new key evicts a trained row that this batch needs.
        let access = if unknown == UnknownKeys::Zeros { KeyAccess::Present } else { KeyAccess::Using };
        let mut have_rows = self.read_present(access, keys, out, workers)?;
        let draw = self.draws.fetch_add(u64::from(unknown == UnknownKeys::Filter), Ordering::Relaxed);
        // The draw does not depend on which rank has the key, so any number of ranks admits the same keys.
        let salt = mix(mix(!self.sampler().seed) ^ draw);
        let is_admitted = |key: i64| match unknown {
            UnknownKeys::Insert => true,
            UnknownKeys::Filter => to_unit(mix(salt ^ mix(key as u64))) < self.config.admission,
            UnknownKeys::Zeros => false,
        };
        self.admit(self.operation(KeyAccess::Inserting), keys, &mut have_rows, is_admitted, out, workers)?;
        Ok(have_rows)
    }

    /// Fills in the rows of the keys that are present, and returns which those are.
    fn read_present(
        &self,
        access: KeyAccess,
        keys: &[i64],
        out: &mut [f32],
        workers: &Workers,
    ) -> Result<Vec<bool>> {
        let mut are_found: Vec<bool> = zeros(keys.len())?;
        let rows = out.chunks_exact_mut(self.dimension()).zip(&mut are_found);
        self.for_each_row(self.operation(access), keys, rows, workers, |(out, is_found), row, _| {
            out.copy_from_slice(row);
            **is_found = true;
        })?;
        Ok(are_found)
    }

    /// Fills in the other rows: by inserting their keys if they are admitted, and otherwise with zeros.
    fn admit(
        &self,
        operation: Operation,
        keys: &[i64],
        have_rows: &mut [bool],
        is_admitted: impl Fn(i64) -> bool,
        out: &mut [f32],
        workers: &Workers,
    ) -> Result<()> {
        let (mut new_keys, mut new_rows) = (Vec::new(), Vec::new());
        for ((out, &key), has_row) in out.chunks_exact_mut(self.dimension()).zip(keys).zip(have_rows) {
            if *has_row {
                continue;
            }
            *has_row = is_admitted(key);
            if *has_row {
                new_keys.push(key);
                new_rows.push(out);
            } else {
                out.fill(0.0);
            }
        }
        self.copy_rows(operation, &new_keys, new_rows.into_iter(), workers)
    }

    fn copy_rows<'a>(
        &self,
        operation: Operation,
        keys: &[i64],
        out: impl Iterator<Item = &'a mut [f32]>,
        workers: &Workers,
    ) -> Result<()> {
        self.for_each_row(operation, keys, out, workers, |out, row, _| out.copy_from_slice(row))
    }
}
