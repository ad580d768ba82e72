//! A stripe: the keys and rows of a dynamic table that one lock guards.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use tfwire::{Code, Result};

use super::arena::Arena;
use super::index::Index;
use super::lru::LruList;
use super::row_array::RowArray;
use crate::rows::edit::{RowArrays, RowRef, SLOTS, Slots, edit_rows};
use crate::rows::values::ValuesMut;
use crate::support::prefetch::AHEAD;

/// This many keys are looked up before their rows are used, so that both steps can prefetch.
const GROUP: usize = 512;
const MAX_KEYS: usize = u32::MAX as usize;

/// What an operation does with missing keys, and to the order of eviction.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum KeyAccess {
    /// Inserts missing keys. All keys count as used.
    Inserting,
    /// Skips those that are missing. The others count as used.
    Using,
    /// Skips missing keys, and does not change the order of eviction.
    Present,
}

/// Is called with a key and its row just before they are evicted.
pub(super) type OnEviction<'a> = &'a (dyn Fn(i64, &[f32]) + Sync);

/// Which arrays an operation on a list of keys uses, and how.
#[derive(Clone, Copy)]
pub(super) struct Operation<'a> {
    pub(super) array_id: u64,
    pub(super) slots: [Option<u64>; SLOTS],
    pub(super) access: KeyAccess,
    /// Whether the rows count as changed.
    pub(super) writes: bool,
    pub(super) on_eviction: Option<OnEviction<'a>>,
}

pub(super) struct Stripe {
    dimension: usize,
    index: Index,
    arrays: BTreeMap<u64, RowArray>,
    /// If it has a capacity: that, and the order of eviction.
    bound: Option<(usize, LruList)>,
    /// When each row was last written, if changes are tracked.
    times: Option<Arena<u64>>,
    /// The time of the current operation.
    now: u64,
    scratch: Vec<f32>,
}

impl Stripe {
    pub(super) fn new(dimension: usize, capacity: Option<usize>, tracks_changes: bool) -> Self {
        Self {
            dimension,
            index: Index::new(),
            arrays: BTreeMap::new(),
            bound: capacity.map(|capacity| (capacity, LruList::default())),
            times: tracks_changes.then(Arena::default),
            now: nanoseconds(SystemTime::now()),
            scratch: Vec::new(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.index.len()
    }

    /// The most keys that it may have.
    pub(super) fn capacity(&self) -> usize {
        self.bound.as_ref().map_or(MAX_KEYS, |(capacity, _)| MAX_KEYS.min(*capacity))
    }

    pub(super) fn contains(&self, key: i64) -> bool {
        self.index.get(key).is_some()
    }

    /// Reserves the memory for this many more keys, up to its capacity.
    pub(super) fn reserve(&mut self, more: usize) -> Result<()> {
        let rows = self.capacity().min(self.len().saturating_add(more));
        self.index.reserve(rows)?;
        for array in self.arrays.values_mut() {
            array.reserve(rows)?;
        }
        if let Some(times) = &mut self.times {
            times.reserve(rows)?;
        }
        if let Some((_, lru)) = &mut self.bound {
            lru.reserve(rows)?;
        }
        Ok(())
    }

    /// Lists the keys in an order that, if they are inserted again, restores the order of eviction.
    pub(super) fn list_keys(&self, keys: &mut Vec<i64>) {
        match &self.bound {
            Some((_, lru)) => keys.extend(lru.keys()),
            None => keys.extend(self.index.entries().map(|(key, _)| key)),
        }
    }

    /// Lists the keys whose rows were written at `time` or later, if changes are tracked.
    pub(super) fn list_keys_changed_since(&self, time: SystemTime, keys: &mut Vec<i64>) {
        if let Some(times) = &self.times {
            let since = nanoseconds(time);
            keys.extend(self.index.entries().filter(|&(_, row)| times[row] >= since).map(|(key, _)| key));
        }
    }

    pub(super) fn add_array(&mut self, id: u64, mut array: RowArray) -> Result<()> {
        array.grow_to(self.len())?;
        for (key, row) in self.index.entries() {
            array.initialize(row, key, &mut self.scratch);
        }
        self.arrays.insert(id, array);
        Ok(())
    }

    pub(super) fn array(&mut self, id: u64) -> &mut RowArray {
        self.arrays.get_mut(&id).expect("an array outlives its table")
    }

    pub(super) fn remove_array(&mut self, id: u64) {
        self.arrays.remove(&id);
    }

    /// Calls `action` with each key's item, row and slots.
    pub(super) fn for_each_row<T>(
        &mut self,
        operation: Operation,
        items: &mut [(i64, T)],
        action: &impl Fn(&mut T, &mut [f32], Slots),
    ) -> Result<()> {
        self.now = nanoseconds(SystemTime::now());
        let mut targets = [RowRef::default(); GROUP];
        // A group is no larger than the capacity, so that no key evicts another of its group.
        for items in items.chunks_mut(GROUP.min(self.capacity())) {
            for &(key, _) in items.iter().take(AHEAD) {
                self.index.prefetch(key);
            }
            let mut found = 0;
            for (position, &(key, _)) in items.iter().enumerate() {
                if let Some(&(later, _)) = items.get(position + AHEAD) {
                    self.index.prefetch(later);
                }
                if let Some(row) = self.find(key, &operation)? {
                    targets[found] = RowRef { row, position };
                    found += 1;
                }
            }
            if let Some(times) = self.times.as_mut().filter(|_| operation.writes) {
                for target in &targets[..found] {
                    times[target.row] = self.now;
                }
            }
            edit_rows(
                self.arrays_of(&operation),
                &targets[..found],
                #[inline(always)]
                |position, row, slots| {
                    action(&mut items[position].1, row, slots);
                },
            );
        }
        Ok(())
    }

    /// Drops every key but these, and inserts those of them that are missing.
    pub(super) fn keep_only(&mut self, keys: impl Iterator<Item = i64>) -> Result<()> {
        let mut fresh = Self::new(self.dimension, self.bound.as_ref().map(|it| it.0), self.times.is_some());
        for (&id, array) in &self.arrays {
            fresh.add_array(id, array.emptied())?;
        }
        for key in keys {
            let to = match fresh.use_key(key) {
                Some(row) => row,
                None => fresh.insert(key, None)?,
            };
            let Some(from) = self.index.get(key) else { continue };
            for (new, old) in fresh.arrays.values_mut().zip(self.arrays.values_mut()) {
                old.edit(from, &mut self.scratch, |row| new.values().copy_from(to * row.len(), row));
            }
        }
        *self = fresh;
        Ok(())
    }

    fn arrays_of(&mut self, operation: &Operation) -> RowArrays<'_> {
        let mut arrays = RowArrays {
            dimension: self.dimension,
            table: ValuesMut::Float32(&mut []),
            slots: Slots::default(),
        };
        for (&id, array) in &mut self.arrays {
            if id == operation.array_id {
                arrays.table = array.values();
            } else if let Some(at) = operation.slots.iter().position(|&slot| slot == Some(id)) {
                arrays.slots[at] = array.floats();
            }
        }
        arrays
    }

    #[inline(always)]
    fn find(&mut self, key: i64, operation: &Operation) -> Result<Option<usize>> {
        let row =
            if operation.access == KeyAccess::Present { self.index.get(key) } else { self.use_key(key) };
        if row.is_none() && operation.access == KeyAccess::Inserting {
            return self.insert(key, operation.on_eviction.map(|it| (operation.array_id, it))).map(Some);
        }
        Ok(row)
    }

    /// The key's row, if it has one. That row becomes the last to be evicted.
    #[inline(always)]
    fn use_key(&mut self, key: i64) -> Option<usize> {
        let row = self.index.get(key)?;
        if let Some((_, lru)) = &mut self.bound {
            lru.touch(row);
        }
        Some(row)
    }

    fn insert(&mut self, key: i64, on_eviction: Option<(u64, OnEviction)>) -> Result<usize> {
        let row = match &mut self.bound {
            Some((capacity, lru)) if self.index.len() == *capacity => {
                let (row, evicted) = lru.recycle(key);
                self.index.remove(evicted);
                if let Some((array, report)) = on_eviction {
                    self.array(array).edit(row, &mut Vec::new(), |values| report(evicted, values));
                }
                row
            }
            _ => self.add_row(key)?,
        };
        self.index.insert(key, row);
        for array in self.arrays.values_mut() {
            array.initialize(row, key, &mut self.scratch);
        }
        if let Some(times) = &mut self.times {
            times[row] = self.now;
        }
        Ok(row)
    }

    /// If it fails, the stripe is as it was.
    fn add_row(&mut self, key: i64) -> Result<usize> {
        let row = self.len();
        if row == MAX_KEYS {
            return Err(Code::ResourceExhausted.because("a dynamic table has too many keys at one rank"));
        }
        self.index.reserve(row + 1)?;
        for array in self.arrays.values_mut() {
            array.grow_to(row + 1)?;
        }
        if let Some(times) = &mut self.times {
            times.grow_to(row + 1)?;
        }
        if let Some((_, lru)) = &mut self.bound {
            lru.push(key)?;
        }
        Ok(row)
    }
}

fn nanoseconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |it| it.as_nanos().try_into().unwrap_or(u64::MAX))
}
