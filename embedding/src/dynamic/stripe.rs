//! The part of a dynamic table that one lock guards.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use tfwire::{Code, Result};

use super::arena::Arena;
use super::index::Index;
use super::plane::Plane;
use super::recency::Recency;
use crate::ValuesMut;
use crate::planes::{Planes, SLOTS, Slots, Target, edit_rows};
use crate::prefetch::AHEAD;

/// So many keys are found, and then their rows are used.
const GROUP: usize = 512;
const MOST_KEYS: usize = u32::MAX as usize;

/// What a visit does to the keys.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    /// Takes those that are missing. All count as used.
    Inserting,
    /// Skips those that are missing. The others count as used.
    Using,
    /// Skips those that are missing, and changes nobody's turn to be evicted.
    Present,
}

/// Is told a key and its row, just before they are evicted.
pub(super) type OnEviction<'a> = &'a (dyn Fn(i64, &[f32]) + Sync);

#[derive(Clone, Copy)]
pub(super) struct Visit<'a> {
    pub(super) plane: u64,
    pub(super) slots: [Option<u64>; SLOTS],
    pub(super) access: Access,
    /// Whether the rows count as changed.
    pub(super) writes: bool,
    pub(super) on_eviction: Option<OnEviction<'a>>,
}

pub(super) struct Stripe {
    dimension: usize,
    index: Index,
    planes: BTreeMap<u64, Plane>,
    /// With the most keys that it may have.
    bound: Option<(usize, Recency)>,
    /// When each row was last written, if that is kept.
    times: Option<Arena<u64>>,
    /// The time of the current visit.
    now: u64,
    scratch: Vec<f32>,
}

impl Stripe {
    pub(super) fn new(dimension: usize, capacity: Option<usize>, tracks_changes: bool) -> Self {
        Self {
            dimension,
            index: Index::new(),
            planes: BTreeMap::new(),
            bound: capacity.map(|capacity| (capacity, Recency::default())),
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
        self.bound.as_ref().map_or(MOST_KEYS, |(capacity, _)| MOST_KEYS.min(*capacity))
    }

    pub(super) fn contains(&self, key: i64) -> bool {
        self.index.get(key).is_some()
    }

    /// Takes the memory for this many more keys, as far as they evict none.
    pub(super) fn reserve(&mut self, more: usize) -> Result<()> {
        let rows = self.capacity().min(self.len().saturating_add(more));
        self.index.reserve(rows)?;
        self.planes.values_mut().try_for_each(|plane| plane.reserve(rows))?;
        self.times.as_mut().map_or(Ok(()), |times| times.reserve(rows))?;
        self.bound.as_mut().map_or(Ok(()), |(_, recency)| recency.reserve(rows))
    }

    /// In an order that, inserted again, keeps whose turn it is to be evicted.
    pub(super) fn list_keys(&self, keys: &mut Vec<i64>) {
        match &self.bound {
            Some((_, recency)) => keys.extend(recency.keys()),
            None => keys.extend(self.index.entries().map(|(key, _)| key)),
        }
    }

    /// Those whose rows were written at `time` or later, if that is kept.
    pub(super) fn list_keys_changed_since(&self, time: SystemTime, keys: &mut Vec<i64>) {
        if let Some(times) = &self.times {
            let since = nanoseconds(time);
            keys.extend(self.index.entries().filter(|&(_, row)| times[row] >= since).map(|(key, _)| key));
        }
    }

    pub(super) fn add_plane(&mut self, number: u64, mut plane: Plane) -> Result<()> {
        plane.grow_to(self.len())?;
        for (key, row) in self.index.entries() {
            plane.initialize(row, key, &mut self.scratch);
        }
        self.planes.insert(number, plane);
        Ok(())
    }

    pub(super) fn plane(&mut self, number: u64) -> &mut Plane {
        self.planes.get_mut(&number).expect("a plane outlives its handle")
    }

    pub(super) fn remove_plane(&mut self, number: u64) {
        self.planes.remove(&number);
    }

    /// Calls `action` with each key's item, row and slots.
    pub(super) fn visit<T>(
        &mut self,
        visit: Visit,
        items: &mut [(i64, T)],
        action: &impl Fn(&mut T, &mut [f32], Slots),
    ) -> Result<()> {
        self.now = nanoseconds(SystemTime::now());
        let mut targets = [Target::default(); GROUP];
        // No larger than the capacity, so that no key evicts one of its own group.
        for items in items.chunks_mut(GROUP.min(self.capacity())) {
            items.iter().take(AHEAD).for_each(|&(key, _)| self.index.prefetch(key));
            let mut found = 0;
            for (position, &(key, _)) in items.iter().enumerate() {
                if let Some(&(later, _)) = items.get(position + AHEAD) {
                    self.index.prefetch(later);
                }
                if let Some(row) = self.find(key, &visit)? {
                    targets[found] = Target { row, position };
                    found += 1;
                }
            }
            if let Some(times) = self.times.as_mut().filter(|_| visit.writes) {
                targets[..found].iter().for_each(|target| times[target.row] = self.now);
            }
            edit_rows(
                self.planes_of(&visit),
                &targets[..found],
                #[inline(always)]
                |position, row, slots| {
                    action(&mut items[position].1, row, slots);
                },
            );
        }
        Ok(())
    }

    /// Drops every key but these, and takes those that it lacks.
    pub(super) fn keep_only(&mut self, keys: impl Iterator<Item = i64>) -> Result<()> {
        let mut fresh = Self::new(self.dimension, self.bound.as_ref().map(|it| it.0), self.times.is_some());
        self.planes.iter().try_for_each(|(&number, plane)| fresh.add_plane(number, plane.emptied()))?;
        for key in keys {
            let to = match fresh.use_key(key) {
                Some(row) => row,
                None => fresh.insert(key, None)?,
            };
            let Some(from) = self.index.get(key) else { continue };
            for (new, old) in fresh.planes.values_mut().zip(self.planes.values_mut()) {
                old.edit(from, &mut self.scratch, |row| new.values().copy_from(to * row.len(), row));
            }
        }
        *self = fresh;
        Ok(())
    }

    fn planes_of(&mut self, visit: &Visit) -> Planes<'_> {
        let mut planes =
            Planes { dimension: self.dimension, table: ValuesMut::Float32(&mut []), slots: Slots::default() };
        for (&number, plane) in &mut self.planes {
            if number == visit.plane {
                planes.table = plane.values();
            } else if let Some(at) = visit.slots.iter().position(|&slot| slot == Some(number)) {
                planes.slots[at] = plane.floats();
            }
        }
        planes
    }

    #[inline(always)]
    fn find(&mut self, key: i64, visit: &Visit) -> Result<Option<usize>> {
        let row = if visit.access == Access::Present { self.index.get(key) } else { self.use_key(key) };
        if row.is_none() && visit.access == Access::Inserting {
            return self.insert(key, visit.on_eviction.map(|it| (visit.plane, it))).map(Some);
        }
        Ok(row)
    }

    /// The key's row, if it has one, which then is the last to be evicted.
    #[inline(always)]
    fn use_key(&mut self, key: i64) -> Option<usize> {
        let row = self.index.get(key)?;
        if let Some((_, recency)) = &mut self.bound {
            recency.touch(row);
        }
        Some(row)
    }

    fn insert(&mut self, key: i64, on_eviction: Option<(u64, OnEviction)>) -> Result<usize> {
        let row = match &mut self.bound {
            Some((capacity, recency)) if self.index.len() == *capacity => {
                let (row, evicted) = recency.recycle(key);
                self.index.remove(evicted);
                if let Some((plane, report)) = on_eviction {
                    self.plane(plane).edit(row, &mut Vec::new(), |values| report(evicted, values));
                }
                row
            }
            _ => self.add_row(key)?,
        };
        self.index.insert(key, row);
        for plane in self.planes.values_mut() {
            plane.initialize(row, key, &mut self.scratch);
        }
        if let Some(times) = &mut self.times {
            times[row] = self.now;
        }
        Ok(row)
    }

    /// If it fails, the stripe is as it was.
    fn add_row(&mut self, key: i64) -> Result<usize> {
        let row = self.len();
        if row == MOST_KEYS {
            return Err(Code::ResourceExhausted.because("a dynamic table has too many keys at one rank"));
        }
        self.index.reserve(row + 1)?;
        self.planes.values_mut().try_for_each(|plane| plane.grow_to(row + 1))?;
        self.times.as_mut().map_or(Ok(()), |times| times.grow_to(row + 1))?;
        self.bound.as_mut().map_or(Ok(()), |(_, recency)| recency.push(key))?;
        Ok(row)
    }
}

fn nanoseconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |it| it.as_nanos().try_into().unwrap_or(u64::MAX))
}
