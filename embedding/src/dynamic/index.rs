//! A hash map from keys to row numbers, with linear probing. The usual maps double as they grow, pad an entry
//! to 16 bytes and cannot prefetch. This one takes 15 to 23 bytes for a key, including the key itself.

use bytemuck::{Pod, Zeroable};
use tfwire::Result;

use super::arena::Arena;
use crate::support::hash::mix;
use crate::support::prefetch::prefetch;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed(4))]
struct Entry {
    key: i64,
    /// Zero means an empty entry.
    row_plus_one: u32,
}

pub(super) struct Index {
    entries: Arena<Entry>,
    len: usize,
    /// Each index has its own, because keys inserted in another index's order would otherwise form long
    /// clusters.
    salt: u64,
}

impl Index {
    pub(super) fn new() -> Self {
        Self { entries: Arena::default(), len: 0, salt: fastrand::u64(..) }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Each key with its row.
    pub(super) fn entries(&self) -> impl Iterator<Item = (i64, usize)> {
        self.entries
            .iter()
            .filter(|entry| entry.row_plus_one != 0)
            .map(|entry| (entry.key, entry.row_plus_one as usize - 1))
    }

    pub(super) fn prefetch(&self, key: i64) {
        let rest = &self.entries[self.home_slot(key)..];
        prefetch(&rest[..rest.len().min(6)]);
    }

    pub(super) fn get(&self, key: i64) -> Option<usize> {
        (self.len > 0)
            .then(|| self.entries[self.probe(key)].row_plus_one.checked_sub(1))?
            .map(|row| row as usize)
    }

    /// Makes room for this many keys in all.
    pub(super) fn reserve(&mut self, keys: usize) -> Result<()> {
        if keys * 5 > self.entries.len() * 4 {
            let mut larger = Arena::default();
            larger.grow_to((self.entries.len() * 3 / 2).max(keys.div_ceil(4) * 5).max(256))?;
            let old = std::mem::replace(&mut self.entries, larger);
            for &entry in old.iter().filter(|it| it.row_plus_one != 0) {
                let at = self.probe(entry.key);
                self.entries[at] = entry;
            }
        }
        Ok(())
    }

    /// There must be room, and the key must be new.
    pub(super) fn insert(&mut self, key: i64, row: usize) {
        let at = self.probe(key);
        self.entries[at] = Entry { key, row_plus_one: row as u32 + 1 };
        self.len += 1;
    }

    /// The key must be present. Later entries are shifted back, so that there are no tombstones.
    pub(super) fn remove(&mut self, key: i64) {
        let (mut hole, size) = (self.probe(key), self.entries.len());
        let distance = |from: usize, to: usize| if to >= from { to - from } else { to + size - from };
        for at in (hole + 1..size).chain(0..hole) {
            let entry = self.entries[at];
            if entry.row_plus_one == 0 {
                break;
            }
            if distance(self.home_slot(entry.key), at) >= distance(hole, at) {
                self.entries[hole] = entry;
                hole = at;
            }
        }
        self.entries[hole] = Entry::zeroed();
        self.len -= 1;
    }

    fn home_slot(&self, key: i64) -> usize {
        ((u128::from(mix(key as u64 ^ self.salt)) * self.entries.len() as u128) >> 64) as usize
    }

    /// Where the key is, or would go.
    fn probe(&self, key: i64) -> usize {
        let (entries, mut at) = (&*self.entries, self.home_slot(key));
        while entries[at].row_plus_one != 0 && { entries[at].key } != key {
            at = if at + 1 == entries.len() { 0 } else { at + 1 };
        }
        at
    }
}
