//! The files of one table: checks them, and fills this rank's shard from them.

use std::ops::Range;
use std::path::PathBuf;

use tfwire::{Code, Result};

use super::column::Column;
use super::folder::{Folder, damaged};
use super::header::Contents;
use super::manifest::Manifest;
use super::stored::Stored;
use crate::dynamic::{DynamicTable, KeyCounts};
use crate::rows::placement::{Place, Placement};
use crate::rows::shard_lock;
use crate::rows::update::Update;
use crate::rows::values::{AsValues, ValuesMut};
use crate::support::memory::{with_capacity, zeros};
use crate::support::workers::Workers;
use crate::table::{Rows, Table};

pub(super) type LoadTarget<'a, 'b> = Stored<'a, ValuesMut<'b>>;

/// The files of one table, whose sizes are consistent.
pub(super) struct TableFiles {
    pub(super) manifest_path: PathBuf,
    pub(super) manifest: Option<Manifest>,
    rows: u64,
    /// In the order of [`Stored::files`].
    columns: Vec<Column>,
}

impl TableFiles {
    pub(super) fn open(folder: Folder, stored: &LoadTarget) -> Result<Self> {
        let (table, manifest_path) = (&stored.table, folder.current(&stored.file("manifest")));
        let (manifest, shown) = (Manifest::read(&manifest_path)?, manifest_path.display());
        if let Some(manifest) = &manifest {
            if let Some(other) = manifest.other_table(table.name) {
                return Err(table.refuse(format!("{shown} belongs to the table {other:?}")));
            }
            if manifest.dimension != table.dimension {
                let (own, found) = (table.dimension, manifest.dimension);
                return Err(table.refuse(format!("its dimension is {own}, but {shown} has {found}")));
            }
        }
        let (mut rows, mut columns) = (manifest.as_ref().map(|it| it.rows), Vec::new());
        for (name, contents) in stored.files() {
            if manifest.as_ref().is_some_and(|it| !it.crc32.contains_key(&name)) {
                return Err(Code::NotFound.because(format!("the dump of {shown} has no {name}")));
            }
            let width = if contents == Contents::Keys { 1 } else { table.dimension };
            let column = Column::open(folder.current(&name), contents, width, manifest.as_ref())?;
            let expected = *rows.get_or_insert(column.len / column.row_len);
            if expected.checked_mul(column.row_len) != Some(column.len) {
                let by = if manifest.is_some() { stored.file("manifest") } else { stored.file("key") };
                let problem = format!(
                    "it has {} bytes after its header, but {by} implies {expected} rows of {} bytes",
                    column.len, column.row_len
                );
                return Err(damaged(&column.path, problem));
            }
            columns.push(column);
        }
        Ok(Self { manifest_path, manifest, rows: rows.unwrap_or_default(), columns })
    }

    /// Verifies the checksums of the files that this rank will read, and returns a fingerprint of the dump.
    pub(super) fn verify_checksums(&self, stored: &LoadTarget, place: Place) -> Result<String> {
        let has_no_rows = matches!(stored.table.placement, Placement::Localized(it) if it != place.rank);
        let mut sums = Vec::new();
        for (column, (name, contents)) in self.columns.iter().zip(stored.files()) {
            let expected = self.manifest.as_ref().map(|it| it.crc32[&name]);
            let found = match expected {
                Some(expected) if has_no_rows && contents != Contents::Keys => expected,
                _ => column.checksum()?,
            };
            if expected.is_some_and(|expected| expected != found) {
                let manifest = stored.file("manifest");
                let problem =
                    format!("its checksum is not that in {manifest}: it is damaged, or from another dump");
                return Err(damaged(&column.path, problem));
            }
            sums.push(found);
        }
        let notes = self.manifest.as_ref().map(|it| crc32fast::hash(it.notes.as_bytes()));
        let types: Vec<_> = self.columns.iter().map(|it| it.number).collect();
        Ok(format!("{} {types:?} {sums:?} {notes:?}", self.rows))
    }

    /// Checks that the table can take the keys. A dynamic table also reserves the memory for them.
    pub(super) fn check_keys(&self, stored: &LoadTarget, place: Place) -> Result<()> {
        match &stored.table.rows {
            Rows::Static { count, shard } => {
                self.check_static_keys(stored, *count, shard.as_values().len(), place)
            }
            Rows::Dynamic(table) => self.reserve_dynamic_keys(stored, table, place),
        }
    }

    fn check_static_keys(
        &self,
        stored: &LoadTarget,
        count: usize,
        shard_len: usize,
        place: Place,
    ) -> Result<()> {
        let (table, path) = (&stored.table, &self.columns[0].path);
        if count as u64 != self.rows {
            return Err(table.refuse(format!(
                "it has {count} rows, and {} has {}",
                path.display(),
                self.rows
            )));
        }
        let mut seen: Vec<u64> = zeros((shard_len / table.dimension).div_ceil(64))?;
        for chunk in self.chunks(stored) {
            for key in self.own_keys(stored, chunk, place)?.0 {
                let row = table.placement.row(key, place.size);
                let (word, bit) = (&mut seen[row / 64], 1 << (row % 64));
                if *word & bit != 0 {
                    return Err(damaged(path, format!("it has the key {key} twice")));
                }
                *word |= bit;
            }
        }
        Ok(())
    }

    fn reserve_dynamic_keys(&self, stored: &LoadTarget, table: &DynamicTable, place: Place) -> Result<()> {
        let mut counts = KeyCounts::default();
        for chunk in self.chunks(stored) {
            table.count_keys(&self.own_keys(stored, chunk, place)?.0, &mut counts);
        }
        table.reserve(&counts).map_err(|error| {
            let (path, name) = (self.columns[0].path.display(), stored.table.name);
            error.code.because(format!("cannot load {path} into table {name:?}: {}", error.message))
        })
    }

    pub(super) fn fill(&self, stored: &mut LoadTarget, place: Place, workers: &Workers) -> Result<()> {
        let Table { dimension, placement, .. } = stored.table;
        for chunk in self.chunks(stored) {
            let (keys, positions) = self.own_keys(stored, chunk.clone(), place)?;
            if keys.is_empty() {
                continue;
            }
            let slots = stored.slots.iter_mut().map(|it| &mut it.rows);
            for (rows, column) in [&mut stored.table.rows].into_iter().chain(slots).zip(&self.columns[1..]) {
                let (bytes, row_len) = (column.read_rows(chunk.clone())?, column.row_len as usize);
                let mut values = with_capacity(keys.len() * dimension)?;
                for position in &positions {
                    column.number.decode_values(&bytes[position * row_len..][..row_len], &mut values);
                }
                match rows {
                    Rows::Static { shard, .. } => {
                        let _lock = shard_lock::write(shard.as_values());
                        for (key, row) in keys.iter().zip(values.chunks(dimension)) {
                            shard.copy_from(placement.row(*key, place.size) * dimension, row);
                        }
                    }
                    Rows::Dynamic(table) => table.update(Update::Insert, &keys, &values, workers)?,
                }
            }
        }
        Ok(())
    }

    fn chunks(&self, stored: &LoadTarget) -> impl Iterator<Item = Range<u64>> + use<> {
        let (rows, step) = (self.rows, stored.rows_in_chunk());
        (0..rows).step_by(step).map(move |first| first..rows.min(first + step as u64))
    }

    /// The keys of a chunk that this rank owns, and where each is in the chunk.
    fn own_keys(
        &self,
        stored: &LoadTarget,
        chunk: Range<u64>,
        place: Place,
    ) -> Result<(Vec<i64>, Vec<usize>)> {
        let (table, column, len) = (&stored.table, &self.columns[0], (chunk.end - chunk.start) as usize);
        let (mut keys, mut positions) = (with_capacity(len)?, with_capacity(len)?);
        column.number.decode_keys(&column.read_rows(chunk)?, &mut keys);
        let valid = table.valid_ids();
        if let Some(key) = keys.iter().find(|key| !valid.contains(key)) {
            return Err(damaged(
                &column.path,
                format!("its key {key} is not a valid id of table {:?}", table.name),
            ));
        }
        let is_own = |key: i64| table.placement.owner(key, place.size) == place.rank;
        positions.extend((0..len).filter(|&position| is_own(keys[position])));
        keys.retain(|&key| is_own(key));
        Ok((keys, positions))
    }
}
