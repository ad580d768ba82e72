//! Tables on disk, in SparseOperationKit's format. The ranks share the folder.

mod folder;
mod header;
mod manifest;
mod read;
mod write;

use std::collections::HashSet;
use std::ops::Deref;

use tfwire::Result;

use self::header::Contents;
pub use self::read::load_share;
use crate::{Place, Rows, Table, invalid};

/// About as many bytes are read or written at a time.
const CHUNK: usize = 1 << 20;

/// A table with an optimizer's state for it.
pub struct Stored<'a, Shard = &'a [f32]> {
    /// Its files start with its name, in which punctuation becomes `_`.
    pub table: Table<'a, Shard>,
    /// They are of the table's kind and shape.
    pub slots: Vec<Slot<'a, Shard>>,
}

/// A row of an optimizer's state for each row of a table.
pub struct Slot<'a, Shard = &'a [f32]> {
    /// Such as "Adam".
    pub optimizer: &'a str,
    /// Such as "m".
    pub name: &'a str,
    /// This rank's.
    pub rows: Rows<Shard>,
}

impl<'a, Shard> Stored<'a, Shard> {
    fn file(&self, suffix: &str) -> String {
        format!("{}-{suffix}", plain(self.table.name))
    }

    /// The name and contents of each file: the keys, the weights, and then the slots.
    fn files(&self) -> Vec<(String, Contents<'a>)> {
        let of_slot = |slot: &Slot<'a, Shard>| {
            (self.file(&format!("{}-{}", plain(slot.optimizer), plain(slot.name))), Contents::Slot(slot.name))
        };
        let own = [(self.file("key"), Contents::Keys), (self.file("weight"), Contents::Weights)];
        own.into_iter().chain(self.slots.iter().map(of_slot)).collect()
    }

    /// What goes into each file but the first.
    fn planes(&self) -> impl Iterator<Item = &Rows<Shard>> {
        [&self.table.rows].into_iter().chain(self.slots.iter().map(|slot| &slot.rows))
    }

    fn rows_in_chunk(&self) -> usize {
        (CHUNK / size_of::<f32>() / self.table.dimension).max(1)
    }
}

fn plain(name: &str) -> String {
    name.replace(|it: char| it.is_ascii_punctuation(), "_")
}

/// Checks the tables, and says what the ranks must agree on.
fn describe<Shard: Deref<Target = [f32]>>(tables: &[Stored<Shard>], place: Place) -> Result<String> {
    let (mut names, mut descriptions) = (HashSet::new(), Vec::new());
    for stored in tables {
        stored.planes().try_for_each(|rows| stored.table.check(rows, place))?;
        if let Some((name, _)) = stored.files().into_iter().find(|(name, _)| !names.insert(name.clone())) {
            return Err(invalid(format!("two tables would share the file {name}: give them other names")));
        }
        let slots: Vec<_> = stored.slots.iter().map(|it| format!("{}-{}", it.optimizer, it.name)).collect();
        descriptions.push(format!("{} with the slots {slots:?}", stored.table));
    }
    Ok(descriptions.join(", "))
}
