//! The part of a dynamic table that one lock guards.

use std::collections::BTreeMap;

use tfwire::{Code, Result};

use super::arena::Arena;
use super::index::Index;
use super::recency::Recency;
use crate::Initializer;
use crate::prefetch::prefetch;

/// The cache misses of this many keys overlap.
const GROUP: usize = 32;
const MOST_KEYS: usize = u32::MAX as usize;

/// A row for each key: of the table itself, or of one of an optimizer's slots for it.
struct Plane {
    values: Arena<f32>,
    initializer: Initializer,
}

/// What a visit does to the keys.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    /// Takes those that are missing. All count as used.
    Inserting,
    /// Skips those that are missing, and changes nobody's turn to be evicted.
    Present,
}

pub(super) struct Stripe {
    dimension: usize,
    index: Index,
    planes: BTreeMap<u64, Plane>,
    /// With the most keys that it may have.
    bound: Option<(usize, Recency)>,
}

impl Stripe {
    pub(super) fn new(dimension: usize, capacity: Option<usize>) -> Self {
        let bound = capacity.map(|capacity| (capacity, Recency::default()));
        Self { dimension, index: Index::new(), planes: BTreeMap::new(), bound }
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
        for plane in self.planes.values_mut() {
            plane.values.reserve(rows.saturating_mul(self.dimension))?;
        }
        self.bound.as_mut().map_or(Ok(()), |(_, recency)| recency.reserve(rows))
    }

    /// In an order that, inserted again, keeps whose turn it is to be evicted.
    pub(super) fn list_keys(&self, keys: &mut Vec<i64>) {
        match &self.bound {
            Some((_, recency)) => keys.extend(recency.keys()),
            None => keys.extend(self.index.keys()),
        }
    }

    pub(super) fn add_plane(&mut self, plane: u64, initializer: Initializer) -> Result<()> {
        let mut values = Arena::default();
        values.grow_to(self.len().saturating_mul(self.dimension))?;
        for (key, row) in self.index.keys().filter_map(|key| Some((key, self.index.get(key)?))) {
            initializer.fill(key, &mut values[row * self.dimension..][..self.dimension]);
        }
        self.planes.insert(plane, Plane { values, initializer });
        Ok(())
    }

    pub(super) fn remove_plane(&mut self, plane: u64) {
        self.planes.remove(&plane);
    }

    /// Calls `action` with each key's row in a plane, and its item.
    pub(super) fn visit<T>(
        &mut self,
        plane: u64,
        access: Access,
        items: &mut [(i64, T)],
        action: impl Fn(&mut [f32], &mut T),
    ) -> Result<()> {
        let dimension = self.dimension;
        // So that no key evicts one of its own group.
        let group = self.bound.as_ref().map_or(GROUP, |(capacity, _)| GROUP.min(*capacity));
        for items in items.chunks_mut(group) {
            items.iter().for_each(|&(key, _)| self.index.prefetch(key));
            let mut rows = [None; GROUP];
            for (row, &(key, _)) in rows.iter_mut().zip(&*items) {
                *row = if access == Access::Inserting { Some(self.claim(key)?) } else { self.index.get(key) };
            }
            let values = &mut *self.planes.get_mut(&plane).expect("a plane outlives its handle").values;
            rows.iter().flatten().for_each(|row| prefetch(&values[row * dimension..][..dimension]));
            for (row, (_, item)) in rows.into_iter().zip(items) {
                row.inspect(|row| action(&mut values[row * dimension..][..dimension], item));
            }
        }
        Ok(())
    }

    /// Drops every key but these, and takes those that it lacks.
    pub(super) fn keep_only(&mut self, keys: impl Iterator<Item = i64>) -> Result<()> {
        let dimension = self.dimension;
        let mut fresh = Self::new(dimension, self.bound.as_ref().map(|it| it.0));
        self.planes.iter().try_for_each(|(&plane, it)| fresh.add_plane(plane, it.initializer))?;
        for key in keys {
            let to = fresh.claim(key)? * dimension;
            let Some(from) = self.index.get(key) else { continue };
            for (new, old) in fresh.planes.values_mut().zip(self.planes.values()) {
                new.values[to..][..dimension].copy_from_slice(&old.values[from * dimension..][..dimension]);
            }
        }
        *self = fresh;
        Ok(())
    }

    /// The key's row, which is made if need be.
    #[inline]
    fn claim(&mut self, key: i64) -> Result<usize> {
        let Some(row) = self.index.get(key) else { return self.insert(key) };
        if let Some((_, recency)) = &mut self.bound {
            recency.touch(row);
        }
        Ok(row)
    }

    fn insert(&mut self, key: i64) -> Result<usize> {
        let row = match &mut self.bound {
            Some((capacity, recency)) if self.index.len() == *capacity => {
                let (row, evicted) = recency.recycle(key);
                self.index.remove(evicted);
                row
            }
            _ => self.add_row(key)?,
        };
        self.index.insert(key, row);
        for Plane { values, initializer } in self.planes.values_mut() {
            initializer.fill(key, &mut values[row * self.dimension..][..self.dimension]);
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
        let len = (row + 1).saturating_mul(self.dimension);
        self.planes.values_mut().try_for_each(|plane| plane.values.grow_to(len))?;
        self.bound.as_mut().map_or(Ok(()), |(_, recency)| recency.push(key))?;
        Ok(row)
    }
}
