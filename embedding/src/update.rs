//! Writing to a rank's own rows.

use multiversion::multiversion;
use tfwire::Result;

use crate::prefetch::{AHEAD, prefetch};
use crate::{Rows, Table, Workers, shard_lock};

/// What becomes of a row. A key that is given twice is updated twice, in order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Update {
    /// It gets the new values.
    Overwrite,
    /// It gets this multiple of them added.
    Add(f32),
    /// As `Overwrite`, but a dynamic table takes a key that it lacks, which the first two skip.
    Insert,
    /// As `Insert`, and a dynamic table drops all its other keys. More keys than it can hold are an error.
    Replace,
}

impl Update {
    #[inline(always)]
    pub(crate) fn apply(self, row: &mut [f32], values: &[f32]) {
        match self {
            Self::Add(scale) => row.iter_mut().zip(values).for_each(|(it, value)| *it += scale * value),
            _ => row.copy_from_slice(values),
        }
    }
}

impl Table<'_, &mut [f32]> {
    /// Updates rows of this rank. As in a [`Gradient`](crate::Gradient), `indices` are rows of the shard,
    /// or a dynamic table's keys.
    pub fn update(
        &mut self,
        update: Update,
        indices: &[i64],
        values: &[f32],
        workers: &Workers,
    ) -> Result<()> {
        let dimension = self.dimension;
        if dimension == 0 || indices.len().checked_mul(dimension) != Some(values.len()) {
            let (rows, len) = (indices.len(), values.len());
            return Err(self.refuse(format!("{len} values do not make {rows} rows of {dimension}")));
        }
        let shard = match &mut self.rows {
            Rows::Static { shard, .. } => shard,
            Rows::Dynamic(table) => {
                let table = table.clone();
                self.check_ids(indices)?;
                return table.update(update, indices, values, workers);
            }
        };
        let rows = shard.len() / dimension;
        if let Some(index) = indices.iter().find(|&&index| index as usize >= rows) {
            return Err(self.refuse(format!("row {index} is not among the {rows} of this rank's shard")));
        }
        let _lock = shard_lock::write(shard);
        // Each thread has a part of the shard, so that no row has two writers.
        let share = rows.div_ceil(workers.shares(values.len())).max(1);
        workers.run(values.len(), shard.chunks_mut(share * dimension).enumerate(), |(number, part)| {
            let (first, rows) = (number * share, part.len() / dimension);
            let within = indices.iter().map(|&index| (index as usize).wrapping_sub(first));
            let own: Vec<_> = within.zip(values.chunks(dimension)).filter(|it| it.0 < rows).collect();
            update_rows(update, part, dimension, &own);
        });
        Ok(())
    }
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn update_rows(update: Update, rows: &mut [f32], dimension: usize, changes: &[(usize, &[f32])]) {
    for (at, &(row, values)) in changes.iter().enumerate() {
        if let Some((later, _)) = changes.get(at + AHEAD) {
            prefetch(&rows[later * dimension..][..dimension]);
        }
        update.apply(&mut rows[row * dimension..][..dimension], values);
    }
}
