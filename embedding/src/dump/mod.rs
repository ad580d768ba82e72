//! Tables on disk, in SparseOperationKit's format. The ranks share the folder.

mod column;
mod folder;
mod header;
mod manifest;
mod meta_info;
mod part;
mod read;
mod source;
mod url;
mod write;

use std::collections::HashMap;

use tfwire::Result;

use self::header::{Contents, Number};
pub use self::read::load_share;
use crate::values::AsValues;
use crate::{Place, Placement, Rows, Table, Values, ValuesMut, invalid};

/// About as many bytes are read or written at a time.
const CHUNK: usize = 1 << 20;
/// And at most this many rows, since each also has a key and a place in a list.
const MOST_ROWS: usize = 1 << 14;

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

impl Stored<'_> {
    fn as_float32(&self) -> Stored<'_, Values<'_>> {
        let slots = self.slots.iter().map(|it| Slot {
            optimizer: it.optimizer,
            name: it.name,
            rows: it.rows.as_float32(),
        });
        Stored { table: self.table.as_float32(), slots: slots.collect() }
    }
}

impl Stored<'_, &mut [f32]> {
    fn as_float32_mut(&mut self) -> Stored<'_, ValuesMut<'_>> {
        let slots = self.slots.iter_mut().map(|it| Slot {
            optimizer: it.optimizer,
            name: it.name,
            rows: it.rows.as_float32_mut(),
        });
        Stored { table: self.table.as_float32_mut(), slots: slots.collect() }
    }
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

    /// The type that is written in each file.
    fn numbers(&self) -> Vec<Number>
    where
        Shard: AsValues,
    {
        let key = match (&self.table.rows, self.table.placement) {
            (Rows::Dynamic(table), _) if table.has_int32_keys() => Number::Int32,
            (Rows::Static { .. }, Placement::Localized(_)) => Number::Uint64,
            _ => Number::Int64,
        };
        let values = self.planes().map(|it| if it.is_float16() { Number::Float16 } else { Number::Float32 });
        [key].into_iter().chain(values).collect()
    }

    fn rows_in_chunk(&self) -> usize {
        (CHUNK / size_of::<f32>() / self.table.dimension).clamp(1, MOST_ROWS)
    }
}

fn plain(name: &str) -> String {
    name.replace(|it: char| it.is_ascii_punctuation(), "_")
}

/// Checks the tables, and says what the ranks must agree on.
fn describe<Shard: AsValues>(tables: &[Stored<Shard>], place: Place) -> Result<String> {
    let (mut owners, mut descriptions) = (HashMap::new(), Vec::new());
    for stored in tables {
        stored.planes().try_for_each(|rows| stored.table.check(rows, place))?;
        for (file, _) in stored.files() {
            if let Some(other) = owners.insert(file.clone(), stored.table.name) {
                return Err(invalid(format!(
                    "two tables would share the file {file}: give {other:?} and {:?} other names",
                    stored.table.name
                )));
            }
        }
        let slots: Vec<_> = stored.slots.iter().map(|it| format!("{}-{}", it.optimizer, it.name)).collect();
        descriptions.push(format!("{} with the slots {slots:?}, as {:?}", stored.table, stored.numbers()));
    }
    Ok(descriptions.join(", "))
}
