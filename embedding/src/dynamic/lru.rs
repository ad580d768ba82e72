//! The order in which rows were last used, as a circular doubly linked list.

use bytemuck::{Pod, Zeroable};
use tfwire::Result;

use super::arena::Arena;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Link {
    key: i64,
    older: u32,
    newer: u32,
}

/// The newest row is the one before the oldest.
#[derive(Default)]
pub(super) struct LruList {
    links: Arena<Link>,
    oldest: u32,
}

impl LruList {
    /// Makes room for this many rows in all.
    pub(super) fn reserve(&mut self, rows: usize) -> Result<()> {
        self.links.reserve(rows)
    }

    /// Adds the next row, as the newest.
    pub(super) fn push(&mut self, key: i64) -> Result<()> {
        let row = self.links.len();
        self.links.grow_to(row + 1)?;
        self.links[row].key = key;
        self.link_as_newest(row as u32);
        Ok(())
    }

    pub(super) fn touch(&mut self, row: usize) {
        let Link { older, newer, .. } = self.links[row];
        if row == self.oldest as usize {
            self.oldest = newer;
        } else {
            self.links[older as usize].newer = newer;
            self.links[newer as usize].older = older;
            self.link_as_newest(row as u32);
        }
    }

    /// Gives the oldest row to `key`, and returns that row with its previous key.
    pub(super) fn recycle(&mut self, key: i64) -> (usize, i64) {
        let row = self.oldest as usize;
        self.touch(row);
        (row, std::mem::replace(&mut self.links[row].key, key))
    }

    /// The keys, least recently used first.
    pub(super) fn keys(&self) -> impl Iterator<Item = i64> {
        let mut row = self.oldest;
        self.links.iter().map(move |_| {
            let link = self.links[row as usize];
            row = link.newer;
            link.key
        })
    }

    fn link_as_newest(&mut self, row: u32) {
        let (links, newer) = (&mut *self.links, self.oldest);
        let older = links[newer as usize].older;
        links[row as usize] = Link { older, newer, ..links[row as usize] };
        links[older as usize].newer = row;
        links[newer as usize].older = row;
    }
}
