//! The order in which rows were last used, as a circular doubly linked list.

use bytemuck::{Pod, Zeroable};
use tfwire::Result;

use super::arena::Arena;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Node {
    key: i64,
    older: u32,
    newer: u32,
}

/// The newest row is the one before the oldest.
#[derive(Default)]
pub(super) struct LruList {
    nodes: Arena<Node>,
    oldest: u32,
}

impl LruList {
    /// Makes room for this many rows in all.
    pub(super) fn reserve(&mut self, rows: usize) -> Result<()> {
        self.nodes.reserve(rows)
    }

    /// Adds the next row, as the newest.
    pub(super) fn push(&mut self, key: i64) -> Result<()> {
        let row = self.nodes.len();
        self.nodes.grow_to(row + 1)?;
        self.nodes[row].key = key;
        self.link_as_newest(row as u32);
        Ok(())
    }

    pub(super) fn touch(&mut self, row: usize) {
        let Node { older, newer, .. } = self.nodes[row];
        if row == self.oldest as usize {
            self.oldest = newer;
        } else {
            self.nodes[older as usize].newer = newer;
            self.nodes[newer as usize].older = older;
            self.link_as_newest(row as u32);
        }
    }

    /// Gives the oldest row to `key`, and returns that row with its previous key.
    pub(super) fn recycle(&mut self, key: i64) -> (usize, i64) {
        let row = self.oldest as usize;
        self.touch(row);
        (row, std::mem::replace(&mut self.nodes[row].key, key))
    }

    /// The keys, least recently used first.
    pub(super) fn keys(&self) -> impl Iterator<Item = i64> {
        let mut row = self.oldest;
        self.nodes.iter().map(move |_| {
            let link = self.nodes[row as usize];
            row = link.newer;
            link.key
        })
    }

    fn link_as_newest(&mut self, row: u32) {
        let (nodes, newer) = (&mut *self.nodes, self.oldest);
        let older = nodes[newer as usize].older;
        nodes[row as usize] = Node { older, newer, ..nodes[row as usize] };
        nodes[older as usize].newer = row;
        nodes[newer as usize].older = row;
    }
}
