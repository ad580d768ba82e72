//! A hash table of rows, which many threads may use at once.

mod arena;
mod capacity;
mod index;
mod recency;
mod stripe;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use tfwire::api::sync::Mutex;
use tfwire::{Buffer, Pool, Result};

pub(crate) use self::capacity::KeyCounts;
use self::stripe::{Access, Stripe};
use crate::initializer::mix;
use crate::matrix::floats;
use crate::memory::{reserve, with_capacity, zeros};
use crate::{Initializer, Update, Workers, invalid};

const STRIPES: usize = 16;
/// Each stripe evicts for itself. From this capacity on they fill evenly, to within a few in a hundred.
const STRIPED_FROM: usize = 1 << 16;
/// The keys that are sorted into stripes at a time.
const BATCH: usize = 1 << 16;

/// What a [`DynamicTable`] is made with.
#[derive(Clone, Copy, Debug)]
pub struct DynamicOptions {
    /// The length of a row.
    pub dimension: usize,
    /// For a key that is read for the first time, or again after it was evicted.
    pub initializer: Initializer,
    /// The most keys. Beyond that, a new one evicts the one that was read or inserted longest ago.
    pub capacity: Option<usize>,
    /// Whether lookups refuse wider ids, and dumps have 32-bit keys.
    pub has_int32_keys: bool,
}

/// One rank's rows of a table that takes any id.
pub struct DynamicTable {
    options: DynamicOptions,
    stripes: Arc<[Mutex<Stripe>]>,
    plane: u64,
}

impl DynamicTable {
    /// An empty table.
    pub fn new(options: DynamicOptions) -> Result<Self> {
        let DynamicOptions { dimension, capacity, .. } = options;
        if dimension == 0 || capacity == Some(0) {
            return Err(invalid("a dynamic table's dimension and capacity must be at least 1"));
        }
        let count = if capacity.is_some_and(|it| it < STRIPED_FROM) { 1 } else { STRIPES };
        let share = |number| capacity.map(|it| it / count + usize::from(number < it % count));
        Self::in_stripes(
            options,
            (0..count).map(|it| Mutex::new(Stripe::new(dimension, share(it)))).collect(),
        )
    }

    /// A table for an optimizer's state, which always has this one's keys: they come and go in both.
    pub fn slot(&self, initializer: Initializer) -> Result<Self> {
        Self::in_stripes(DynamicOptions { initializer, ..self.options }, self.stripes.clone())
    }

    fn in_stripes(options: DynamicOptions, stripes: Arc<[Mutex<Stripe>]>) -> Result<Self> {
        static PLANES: AtomicU64 = AtomicU64::new(0);
        let table = Self { options, stripes, plane: PLANES.fetch_add(1, Ordering::Relaxed) };
        table.stripes.iter().try_for_each(|it| it.lock().add_plane(table.plane, options.initializer))?;
        Ok(table)
    }

    /// The length of a row.
    pub fn dimension(&self) -> usize {
        self.options.dimension
    }

    pub(crate) fn has_int32_keys(&self) -> bool {
        self.options.has_int32_keys
    }

    /// The number of keys.
    pub fn count(&self) -> usize {
        self.stripes.iter().map(|stripe| stripe.lock().len()).sum()
    }

    /// The keys, in no set order.
    pub fn keys(&self) -> Vec<i64> {
        let mut keys = Vec::with_capacity(self.count());
        self.stripes.iter().for_each(|stripe| stripe.lock().list_keys(&mut keys));
        keys
    }

    /// As [`keys`](Self::keys), with an error if there is no memory for them.
    pub(crate) fn try_keys(&self) -> Result<Vec<i64>> {
        let mut keys = with_capacity(self.count())?;
        for stripe in self.stripes.iter() {
            let stripe = stripe.lock();
            // Another thread may have added some.
            reserve(&mut keys, stripe.len())?;
            stripe.list_keys(&mut keys);
        }
        Ok(keys)
    }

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
        let rows = out.chunks_exact_mut(self.dimension());
        self.visit(Access::Inserting, keys, rows, workers, |row, out| out.copy_from_slice(row))
    }

    /// As [`read`](Self::read), but it changes nothing. A key that another thread has evicted since it was
    /// listed gives the row that it would get.
    pub(crate) fn peek(&self, keys: &[i64], out: &mut [f32], workers: &Workers) -> Result<()> {
        let mut are_found: Vec<bool> = zeros(keys.len())?;
        let rows = out.chunks_exact_mut(self.dimension()).zip(&mut are_found);
        self.visit(Access::Present, keys, rows, workers, |row, (out, is_found)| {
            out.copy_from_slice(row);
            **is_found = true;
        })?;
        let missing = out.chunks_exact_mut(self.dimension()).zip(keys).zip(are_found).filter(|it| !it.1);
        missing.for_each(|((out, &key), _)| self.options.initializer.fill(key, out));
        Ok(())
    }

    /// Updates the keys' rows with those of `values`.
    pub fn update(&self, update: Update, keys: &[i64], values: &[f32], workers: &Workers) -> Result<()> {
        self.check_len(keys, values)?;
        if update == Update::Replace {
            self.check_capacity_for(keys)?;
            for (number, stripe) in self.stripes.iter().enumerate() {
                stripe.lock().keep_only(keys.iter().copied().filter(|&key| self.stripe_of(key) == number))?;
            }
        }
        let access = if update == Update::Insert { Access::Inserting } else { Access::Present };
        let rows = values.chunks_exact(self.dimension());
        self.visit(access, keys, rows, workers, |row, values| update.apply(row, values))
    }

    fn check_len(&self, keys: &[i64], values: &[f32]) -> Result<()> {
        let (rows, dimension, len) = (keys.len(), self.dimension(), values.len());
        let wrong = || invalid(format!("{len} values do not make {rows} rows of {dimension}"));
        (rows.checked_mul(dimension) == Some(len)).then_some(()).ok_or_else(wrong)
    }

    fn stripe_of(&self, key: i64) -> usize {
        mix(key as u64) as usize & (self.stripes.len() - 1)
    }

    /// Calls `action` with each key's row and item. The stripes are shared out among the workers.
    fn visit<T: Send>(
        &self,
        access: Access,
        keys: &[i64],
        mut items: impl Iterator<Item = T>,
        workers: &Workers,
        action: impl Fn(&mut [f32], &mut T) + Sync,
    ) -> Result<()> {
        let (failure, room) = (OnceLock::new(), keys.len().min(BATCH) / self.stripes.len() * 9 / 8);
        let mut sorted = self.stripes.iter().map(|_| with_capacity(room)).collect::<Result<Vec<_>>>()?;
        for keys in keys.chunks(BATCH) {
            for (&key, item) in keys.iter().zip(&mut items) {
                let of_stripe = &mut sorted[self.stripe_of(key)];
                reserve(of_stripe, 1)?;
                of_stripe.push((key, item));
            }
            let jobs = self.stripes.iter().zip(&mut sorted).filter(|(_, items)| !items.is_empty());
            workers.run(keys.len() * self.dimension(), jobs, |(stripe, items)| {
                let visited = stripe.lock().visit(self.plane, access, items, &action);
                let _ = visited.map_err(|error| failure.set(error));
                items.clear();
            });
        }
        failure.into_inner().map_or(Ok(()), Err)
    }
}

impl Drop for DynamicTable {
    fn drop(&mut self) {
        self.stripes.iter().for_each(|stripe| stripe.lock().remove_plane(self.plane));
    }
}
