//! A table with its optimizer's slots, and the files that it has in a dump.

use std::collections::HashMap;

use tfwire::Result;

use super::header::{Contents, NumberType};

use crate::rows::placement::{Place, Placement};
use crate::rows::values::{AsValues, Values, ValuesMut};
use crate::support::invalid;
use crate::table::{Rows, Table};

/// About as many bytes are read or written at a time.
pub(super) const CHUNK: usize = 1 << 20;
/// The most rows in a chunk, since each also needs memory for its key and its position.
pub(super) const MAX_CHUNK_ROWS: usize = 1 << 14;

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
    /// This rank's rows.
    pub rows: Rows<Shard>,
}

impl Stored<'_> {
    pub(super) fn as_float32(&self) -> Stored<'_, Values<'_>> {
        let slots = self.slots.iter().map(|it| Slot {
            optimizer: it.optimizer,
            name: it.name,
            rows: it.rows.as_float32(),
        });
        Stored { table: self.table.as_float32(), slots: slots.collect() }
    }
}

impl Stored<'_, &mut [f32]> {
    pub(super) fn as_float32_mut(&mut self) -> Stored<'_, ValuesMut<'_>> {
        let slots = self.slots.iter_mut().map(|it| Slot {
            optimizer: it.optimizer,
            name: it.name,
            rows: it.rows.as_float32_mut(),
        });
        Stored { table: self.table.as_float32_mut(), slots: slots.collect() }
    }
}

impl<'a, Shard> Stored<'a, Shard> {
    pub(super) fn file(&self, suffix: &str) -> String {
        format!("{}-{suffix}", sanitize(self.table.name))
    }

    /// The name and contents of each file: the keys, the weights, and then the slots.
    pub(super) fn files(&self) -> Vec<(String, Contents<'a>)> {
        let of_slot = |slot: &Slot<'a, Shard>| {
            (
                self.file(&format!("{}-{}", sanitize(slot.optimizer), sanitize(slot.name))),
                Contents::Slot(slot.name),
            )
        };
        let own = [(self.file("key"), Contents::Keys), (self.file("weight"), Contents::Weights)];
        own.into_iter().chain(self.slots.iter().map(of_slot)).collect()
    }

    /// The rows that go into each file after the keys'.
    pub(super) fn row_sets(&self) -> impl Iterator<Item = &Rows<Shard>> {
        [&self.table.rows].into_iter().chain(self.slots.iter().map(|slot| &slot.rows))
    }

    /// The type that is written in each file.
    pub(super) fn numbers(&self) -> Vec<NumberType>
    where
        Shard: AsValues,
    {
        let key = match (&self.table.rows, self.table.placement) {
            (Rows::Dynamic(table), _) if table.has_int32_keys() => NumberType::Int32,
            (Rows::Static { .. }, Placement::Localized(_)) => NumberType::Uint64,
            _ => NumberType::Int64,
        };
        let values =
            self.row_sets().map(|it| if it.is_float16() { NumberType::Float16 } else { NumberType::Float32 });
        [key].into_iter().chain(values).collect()
    }

    pub(super) fn rows_in_chunk(&self) -> usize {
        (CHUNK / size_of::<f32>() / self.table.dimension).clamp(1, MAX_CHUNK_ROWS)
    }
}

pub(super) fn sanitize(name: &str) -> String {
    name.replace(|it: char| it.is_ascii_punctuation(), "_")
}

/// Checks the tables, and returns a description on which the ranks must agree.
pub(super) fn describe<Shard: AsValues>(tables: &[Stored<Shard>], place: Place) -> Result<String> {
    let (mut owners, mut descriptions) = (HashMap::new(), Vec::new());
    for stored in tables {
        for rows in stored.row_sets() {
            stored.table.check(rows, place)?;
        }
        for (file, _) in stored.files() {
            if let Some(other) = owners.insert(file.clone(), stored.table.name) {
                return Err(invalid(format!(
                    "two tables would share the file {file}: rename {other:?} or {:?}",
                    stored.table.name
                )));
            }
        }
        let slots: Vec<_> = stored.slots.iter().map(|it| format!("{}-{}", it.optimizer, it.name)).collect();
        descriptions.push(format!("{} with the slots {slots:?}, as {:?}", stored.table, stored.numbers()));
    }
    Ok(descriptions.join(", "))
}
