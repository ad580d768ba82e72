//! Writes to a rank's own rows of a table.

use tfwire::{Pool, Result};

use super::gradient::{Gradient, PooledGradient};
use super::{Rows, Table};
use crate::dynamic::KeyAccess;
use crate::rows::edit::{RowArrays, RowRef, Slots, edit_rows};
use crate::rows::rule::{Rule, add_scaled};
use crate::rows::shard_lock;
use crate::rows::update::Update;
use crate::rows::values::{AsValues, ValuesMut};
use crate::support::workers::Workers;

impl Table<'_, &mut [f32]> {
    /// Updates rows of this rank. As in a [`Gradient`], `indices` are rows of the shard,
    /// or a dynamic table's keys.
    pub fn update(
        &mut self,
        update: Update,
        indices: &[i64],
        values: &[f32],
        workers: &Workers,
    ) -> Result<()> {
        self.as_float32_mut().write(update, indices, values, workers)
    }
}

impl Table<'_, ValuesMut<'_>> {
    /// As [`update`](Table::update), for either precision.
    pub fn write(
        &mut self,
        update: Update,
        indices: &[i64],
        values: &[f32],
        workers: &Workers,
    ) -> Result<()> {
        self.check_len(indices, values)?;
        if let Rows::Dynamic(table) = &self.rows {
            self.check_ids(indices)?;
            return table.update(update, indices, values, workers);
        }
        let dimension = self.dimension;
        self.edit(
            &mut [],
            KeyAccess::Present,
            indices,
            workers,
            #[inline(always)]
            |at, row, _| {
                update.apply(row, &values[at * dimension..][..dimension]);
            },
        )
    }

    /// Adds `scale` times a gradient, without merging it first. A dynamic table skips keys that it lacks.
    pub fn add_gradient(
        &mut self,
        scale: f32,
        gradient: PooledGradient,
        pool: &Pool,
        workers: &Workers,
    ) -> Result<()> {
        let dimension = self.dimension;
        if gradient.dimension != dimension {
            return Err(self.refuse(format!(
                "its dimension is {dimension}, but the gradient's is {}",
                gradient.dimension
            )));
        }
        if self.rows.is_float16() {
            // Merged first, since each addition to a float16 row would be rounded.
            let Gradient { indices, values } = gradient.merge(pool, workers)?;
            return self.write(Update::Add(scale), &indices, bytemuck::cast_slice(&values), workers);
        }
        let (matrix, bags) = (&gradient.matrix, gradient.matrix.row_of_each_entry());
        self.edit(
            &mut [],
            KeyAccess::Present,
            &matrix.columns,
            workers,
            #[inline(always)]
            |entry, row, _| {
                let vector = &gradient.vectors[bags[entry] as usize * dimension..][..dimension];
                add_scaled(row, scale * matrix.weight(entry), vector);
            },
        )
    }

    /// Takes an optimizer's step on distinct rows. Each first shrinks by the fraction `decay`.
    ///
    /// The `slots` are float32, and of the table's kind. A dynamic table inserts missing keys.
    pub fn step(
        &mut self,
        rule: Rule,
        decay: f32,
        slots: &mut [Rows<ValuesMut>],
        indices: &[i64],
        gradient: &[f32],
        workers: &Workers,
    ) -> Result<()> {
        self.check_len(indices, gradient)?;
        if slots.len() != rule.slots() {
            return Err(self.refuse(format!("{rule:?} has {} slots, and not {}", rule.slots(), slots.len())));
        }
        let dimension = self.dimension;
        self.edit(
            slots,
            KeyAccess::Inserting,
            indices,
            workers,
            #[inline(always)]
            |at, row, slots| {
                if decay != 0.0 {
                    for value in row.iter_mut() {
                        *value -= *value * decay;
                    }
                }
                rule.apply(row, slots, &gradient[at * dimension..][..dimension]);
            },
        )
    }

    fn check_len(&self, indices: &[i64], values: &[f32]) -> Result<()> {
        let (rows, dimension, len) = (indices.len(), self.dimension, values.len());
        if dimension == 0 || rows.checked_mul(dimension) != Some(len) {
            return Err(self.refuse(format!("{len} values do not make {rows} rows of {dimension}")));
        }
        Ok(())
    }

    /// Calls `action` with the position, the row and the slots of each index, or fails before any call.
    fn edit(
        &mut self,
        slots: &mut [Rows<ValuesMut>],
        access: KeyAccess,
        indices: &[i64],
        workers: &Workers,
        action: impl Fn(usize, &mut [f32], Slots) + Sync,
    ) -> Result<()> {
        if !slots.iter().all(|slot| self.rows.has_slot(slot)) {
            return Err(self.refuse("a slot is not float32, or does not have the table's rows"));
        }
        self.check_indices(indices)?;
        match &mut self.rows {
            Rows::Static { shard, .. } => {
                let mut arrays = slots.iter_mut().filter_map(|slot| match slot {
                    Rows::Static { shard: ValuesMut::Float32(values), .. } => Some(&mut **values),
                    _ => None,
                });
                let slots = std::array::from_fn(|_| arrays.next().unwrap_or_default());
                let arrays = RowArrays { dimension: self.dimension, table: shard.reborrow(), slots };
                edit_shard(arrays, indices, workers, action);
                Ok(())
            }
            Rows::Dynamic(table) => {
                let slots = slots.iter().filter_map(|slot| match slot {
                    Rows::Dynamic(slot) => Some(&**slot),
                    Rows::Static { .. } => None,
                });
                table.edit(slots, access, indices, workers, action)
            }
        }
    }

    fn check_indices(&self, indices: &[i64]) -> Result<()> {
        let rows = match &self.rows {
            Rows::Static { shard, .. } => shard.as_values().len() / self.dimension,
            Rows::Dynamic(table) if table.dimension() == self.dimension => return self.check_ids(indices),
            Rows::Dynamic(_) => return Err(self.refuse("its dynamic table has a different dimension")),
        };
        match indices.iter().find(|&&index| index as usize >= rows) {
            Some(index) => {
                Err(self.refuse(format!("row {index} is not among the {rows} of this rank's shard")))
            }
            None => Ok(()),
        }
    }
}

/// Each thread gets a range of the shard's rows, so that no row has two writers.
fn edit_shard(
    RowArrays { dimension, table, slots }: RowArrays,
    indices: &[i64],
    workers: &Workers,
    action: impl Fn(usize, &mut [f32], Slots) + Sync,
) {
    let _lock = shard_lock::write(table.as_values());
    let work = indices.len() * dimension;
    let rows_per_job = (table.as_values().len() / dimension).div_ceil(workers.job_count(work)).max(1);
    let mut slots = slots.map(|slot| slot.chunks_mut(rows_per_job * dimension));
    let chunks = table.chunks(rows_per_job * dimension).into_iter().map(|table| RowArrays {
        dimension,
        table,
        slots: slots.each_mut().map(|chunks| chunks.next().unwrap_or_default()),
    });
    workers.run(work, chunks.enumerate(), |(number, chunk)| {
        let mut targets = Vec::with_capacity(indices.len());
        for (position, &index) in indices.iter().enumerate() {
            let row = (index as usize).wrapping_sub(number * rows_per_job);
            if row < rows_per_job {
                targets.push(RowRef { row, position });
            }
        }
        edit_rows(
            chunk,
            &targets,
            #[inline(always)]
            |position, row, slots| action(position, row, slots),
        );
    });
}
