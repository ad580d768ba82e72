//! A hash table of rows, which many threads may use at once.

mod arena;
mod capacity;
mod config;
mod index;
mod lru;
mod read;
mod row_array;
mod stripe;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use tfwire::api::sync::Mutex;
use tfwire::{Code, Result};

pub(crate) use self::capacity::KeyCounts;
pub use self::config::{DynamicConfig, DynamicOptions};
pub use self::read::{Evicted, UnknownKeys};
use self::row_array::RowArray;
pub(crate) use self::stripe::KeyAccess;
use self::stripe::{Operation, Stripe};
use crate::rows::edit::Slots;
use crate::rows::initializer::{Initializer, Sampler};
use crate::rows::update::Update;
use crate::support::hash::mix;
use crate::support::invalid;
use crate::support::memory::{reserve, with_capacity};
use crate::support::workers::Workers;

const STRIPES: usize = 16;
/// Each stripe evicts on its own, so a smaller table has only one. From this capacity on, the stripes fill
/// evenly to within a few percent.
const STRIPED_FROM: usize = 1 << 16;
/// How many keys are sorted into stripes at a time.
const BATCH: usize = 1 << 16;

/// The state that decides which keys a table's filter will admit, and what new rows will hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RandomState {
    /// The seed of its initializer.
    pub seed: u64,
    /// How many lookups have used its filter.
    pub draws: u64,
}

/// One rank's rows of a table that takes any id.
pub struct DynamicTable {
    config: DynamicConfig,
    stripes: Arc<[Mutex<Stripe>]>,
    array_id: u64,
    is_slot: bool,
    seed: AtomicU64,
    draws: AtomicU64,
}

impl DynamicTable {
    /// An empty table.
    pub fn new(options: DynamicOptions) -> Result<Self> {
        Self::with_config(options.into())
    }

    /// As [`new`](Self::new), with further options.
    pub fn with_config(config: DynamicConfig) -> Result<Self> {
        let DynamicConfig { dimension, capacity, tracks_changes, admission, .. } = config;
        if dimension == 0 || capacity == Some(0) {
            return Err(invalid("a dynamic table's dimension and capacity must be at least 1"));
        }
        if !(0.0..=1.0).contains(&admission) {
            return Err(invalid(format!(
                "a filter admits keys with a chance from 0 to 1, and not {admission}"
            )));
        }
        let count = if capacity.is_some_and(|it| it < STRIPED_FROM) { 1 } else { STRIPES };
        let share = |number| capacity.map(|it| it / count + usize::from(number < it % count));
        let stripes = (0..count).map(|it| Mutex::new(Stripe::new(dimension, share(it), tracks_changes)));
        Self::in_stripes(config, stripes.collect(), false)
    }

    /// A float32 table for an optimizer's state. It always has the same keys as this one: a key is inserted
    /// into both, and evicted from both.
    pub fn slot(&self, initializer: Initializer) -> Result<Self> {
        let config = DynamicConfig { sampler: initializer.into(), is_float16: false, ..self.config };
        Self::in_stripes(config, self.stripes.clone(), true)
    }

    fn in_stripes(config: DynamicConfig, stripes: Arc<[Mutex<Stripe>]>, is_slot: bool) -> Result<Self> {
        static NEXT_ARRAY_ID: AtomicU64 = AtomicU64::new(0);
        let (array_id, seed) = (NEXT_ARRAY_ID.fetch_add(1, Ordering::Relaxed), config.sampler.seed.into());
        let table = Self { config, stripes, array_id, is_slot, seed, draws: 0.into() };
        for stripe in table.stripes.iter() {
            stripe
                .lock()
                .add_array(array_id, RowArray::new(config.dimension, config.is_float16, config.sampler))?;
        }
        Ok(table)
    }

    /// The length of a row.
    pub fn dimension(&self) -> usize {
        self.config.dimension
    }

    pub(crate) fn has_int32_keys(&self) -> bool {
        self.config.has_int32_keys
    }

    pub(crate) fn is_float16(&self) -> bool {
        self.config.is_float16
    }

    pub(crate) fn has_slot(&self, slot: &Self) -> bool {
        Arc::ptr_eq(&self.stripes, &slot.stripes) && slot.is_slot && slot.array_id != self.array_id
    }

    /// Its random state, to be saved with the rows.
    pub fn random_state(&self) -> RandomState {
        RandomState { seed: self.seed.load(Ordering::Relaxed), draws: self.draws.load(Ordering::Relaxed) }
    }

    /// Restores a saved random state.
    pub fn set_random_state(&self, RandomState { seed, draws }: RandomState) {
        self.seed.store(seed, Ordering::Relaxed);
        self.draws.store(draws, Ordering::Relaxed);
        for stripe in self.stripes.iter() {
            stripe.lock().array(self.array_id).sampler.seed = seed;
        }
    }

    fn sampler(&self) -> Sampler {
        let mut sampler = self.config.sampler;
        sampler.seed = self.seed.load(Ordering::Relaxed);
        sampler
    }

    /// The number of keys.
    pub fn count(&self) -> usize {
        self.stripes.iter().map(|stripe| stripe.lock().len()).sum()
    }

    /// The keys, in no set order.
    pub fn keys(&self) -> Vec<i64> {
        let mut keys = Vec::with_capacity(self.count());
        for stripe in self.stripes.iter() {
            stripe.lock().list_keys(&mut keys);
        }
        keys
    }

    /// As [`keys`](Self::keys), but fails if there is no memory for them.
    ///
    /// A table of the same capacity into which they are inserted in this order will evict them in the same
    /// order.
    pub fn try_keys(&self) -> Result<Vec<i64>> {
        self.collect_keys(self.count(), Stripe::list_keys)
    }

    /// The keys whose rows were inserted or written at `time` or later. The table must track its changes.
    pub fn keys_changed_since(&self, time: SystemTime) -> Result<Vec<i64>> {
        if !self.config.tracks_changes {
            return Err(Code::FailedPrecondition.because("the dynamic table does not track its changes"));
        }
        self.collect_keys(0, |stripe, keys| stripe.list_keys_changed_since(time, keys))
    }

    fn collect_keys(&self, expected: usize, list: impl Fn(&Stripe, &mut Vec<i64>)) -> Result<Vec<i64>> {
        let mut keys = with_capacity(expected)?;
        for stripe in self.stripes.iter() {
            let stripe = stripe.lock();
            // Another thread may have added some.
            reserve(&mut keys, stripe.len())?;
            list(&stripe, &mut keys);
        }
        Ok(keys)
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
        let access = if update == Update::Insert { KeyAccess::Inserting } else { KeyAccess::Present };
        let dimension = self.dimension();
        self.edit([].into_iter(), access, keys, workers, |at, row, _| {
            update.apply(row, &values[at * dimension..][..dimension]);
        })
    }

    /// Lets `action` change each key's row and slots. It is also given the key's position.
    pub(crate) fn edit<'a>(
        &self,
        mut slots: impl Iterator<Item = &'a Self>,
        access: KeyAccess,
        keys: &[i64],
        workers: &Workers,
        action: impl Fn(usize, &mut [f32], Slots) + Sync,
    ) -> Result<()> {
        let slots = std::array::from_fn(|_| slots.next().map(|slot| slot.array_id));
        let operation = Operation { slots, writes: !self.is_slot, ..self.operation(access) };
        self.for_each_row(
            operation,
            keys,
            0..,
            workers,
            #[inline(always)]
            |&mut position, row, slots| action(position, row, slots),
        )
    }

    fn check_len(&self, keys: &[i64], values: &[f32]) -> Result<()> {
        let (rows, dimension, len) = (keys.len(), self.dimension(), values.len());
        if rows.checked_mul(dimension) != Some(len) {
            return Err(invalid(format!("{len} values do not make {rows} rows of {dimension}")));
        }
        Ok(())
    }

    fn operation(&self, access: KeyAccess) -> Operation<'static> {
        Operation {
            array_id: self.array_id,
            slots: Default::default(),
            access,
            writes: false,
            on_eviction: None,
        }
    }

    fn stripe_of(&self, key: i64) -> usize {
        mix(key as u64) as usize & (self.stripes.len() - 1)
    }

    /// Calls `action` with each key's item, row and slots. The stripes are divided among the workers.
    fn for_each_row<T: Send>(
        &self,
        operation: Operation,
        keys: &[i64],
        mut items: impl Iterator<Item = T>,
        workers: &Workers,
        action: impl Fn(&mut T, &mut [f32], Slots) + Sync,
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
                if let Err(error) = stripe.lock().for_each_row(operation, items, &action) {
                    failure.get_or_init(|| error);
                }
                items.clear();
            });
        }
        failure.into_inner().map_or(Ok(()), Err)
    }
}

impl Drop for DynamicTable {
    fn drop(&mut self) {
        for stripe in self.stripes.iter() {
            stripe.lock().remove_array(self.array_id);
        }
    }
}
