//! Writes a dump. Rank 0 creates the files, each rank writes its own part of every file, and rank 0 commits
//! them.

use std::fs;
use std::path::Path;

use tfwire::{Code, Result};

use super::folder::{Folder, write_new};
use super::header::NumberType;
use super::manifest::{DumpId, Manifest, VERSION, names_crc32};
use super::meta_info;
use super::part::{Checksum, Part, combine};
use super::stored::{MAX_CHUNK_ROWS, Stored, describe};
use crate::exchange::Exchange;
use crate::rows::shard_lock;
use crate::rows::values::Values;
use crate::support::memory::{with_capacity, zeros};
use crate::table::Rows;

type DumpSource<'a> = Stored<'a, Values<'a>>;

/// What a rank knows once all have agreed on a dump.
struct DumpPlan<'a> {
    folder: Folder<'a>,
    tables: &'a [DumpSource<'a>],
    notes: &'a str,
    /// For each table, this rank's keys if it is dynamic.
    keys: Vec<Vec<i64>>,
    /// The number of rows, by rank and table.
    row_counts: Vec<Vec<u64>>,
}

impl DumpPlan<'_> {
    fn rows_before(&self, rank: usize, table: usize) -> u64 {
        self.row_counts[..rank].iter().map(|of_rank| of_rank[table]).sum()
    }
}

impl Exchange<'_> {
    /// Writes the tables into `folder`, with `notes` for [`load`](Self::load) to give back.
    ///
    /// Their files are replaced all at once or not at all, even if a rank dies. Other files stay, and it is
    /// an error if one would be replaced that belongs to a table of another name.
    pub fn dump(&self, folder: &Path, tables: &[Stored], notes: &str) -> Result<()> {
        self.dump_values(folder, &tables.iter().map(Stored::as_float32).collect::<Vec<_>>(), notes)
    }

    /// As [`dump`](Self::dump), for tables of either precision. Each is written in its own.
    pub fn dump_values(&self, folder: &Path, tables: &[Stored<Values>], notes: &str) -> Result<()> {
        let place = self.place();
        let (shared, (folder, keys)) = self.all_gather("dump", || {
            let (description, folder) = (describe(tables, place)?, Folder::new(folder)?);
            let keys = tables.iter().map(|stored| self.dynamic_keys(stored)).collect::<Result<Vec<_>>>()?;
            let count = |(stored, keys): (&DumpSource, &Vec<i64>)| match stored.table.rows {
                Rows::Static { count, .. } => stored.table.placement.ids(count, place).len() as u64,
                Rows::Dynamic(_) => keys.len() as u64,
            };
            let row_counts: Vec<_> = tables.iter().zip(&keys).map(count).collect();
            Ok(((description, row_counts), (folder, keys)))
        })?;
        let (descriptions, row_counts): (Vec<_>, _) = shared.into_iter().unzip();
        self.check_agreement(descriptions.iter())?;

        let written = self.committed().write_dump(&DumpPlan { folder, tables, notes, keys, row_counts });
        if written.is_err() && place.rank == 0 {
            folder.abandon();
        }
        written
    }

    /// The keys that this rank owns, sorted. Any other key was only read or assigned locally, and no lookup
    /// sees it.
    fn dynamic_keys(&self, stored: &DumpSource) -> Result<Vec<i64>> {
        let (Rows::Dynamic(table), place) = (&stored.table.rows, self.place()) else { return Ok(Vec::new()) };
        let mut keys = table.try_keys()?;
        keys.retain(|&key| stored.table.placement.owner(key, place.size) == place.rank);
        keys.sort_unstable();
        stored.table.check_ids(&keys)?;
        Ok(keys)
    }

    fn write_dump(&self, plan: &DumpPlan) -> Result<()> {
        let is_first = self.place().rank == 0;
        let (tokens, ()) =
            self.all_gather("draft of a dump", || Ok((if is_first { begin(plan)? } else { 0 }, ())))?;
        let (checksums, ()) = self.all_gather("parts of a dump", || {
            plan.folder.check_shared(tokens[0])?;
            let parts = (0..plan.tables.len()).map(|table| self.write_parts(plan, table));
            Ok((parts.collect::<Result<Vec<_>>>()?, ()))
        })?;
        self.all_succeed("commit of a dump", || if is_first { commit(plan, &checksums) } else { Ok(()) })
    }

    /// Writes this rank's part of each file of a table.
    fn write_parts(&self, plan: &DumpPlan, at: usize) -> Result<Vec<Checksum>> {
        let (stored, keys, place) = (&plan.tables[at], &plan.keys[at], self.place());
        let (files, first_row) = (stored.files(), plan.rows_before(place.rank, at));
        let open = |name, row_len: usize| Part::open(plan.folder.staged(name), first_row * row_len as u64);

        let numbers = stored.numbers();
        let key_size = numbers[0].size();
        let mut part = open(&files[0].0, key_size)?;
        match stored.table.rows {
            Rows::Static { count, .. } => {
                write_keys(&mut part, stored.table.placement.ids(count, place), key_size)?
            }
            Rows::Dynamic(_) => write_keys(&mut part, keys.iter().copied(), key_size)?,
        }
        let mut checksums = vec![part.finish()?];
        for ((rows, (name, _)), &number) in stored.row_sets().zip(&files[1..]).zip(&numbers[1..]) {
            let mut part = open(name, stored.table.dimension.saturating_mul(number.size()))?;
            self.write_rows(&mut part, stored, rows, number, keys)?;
            checksums.push(part.finish()?);
        }
        Ok(checksums)
    }

    /// Writes from a copy, so that the checksum matches the file even if another thread changes the rows.
    fn write_rows(
        &self,
        part: &mut Part,
        stored: &DumpSource,
        rows: &Rows<Values>,
        number: NumberType,
        keys: &[i64],
    ) -> Result<()> {
        let (chunk, dimension) = (stored.rows_in_chunk(), stored.table.dimension);
        match rows {
            Rows::Static { shard, .. } => {
                let mut buffer = zeros(shard.len().min(chunk * dimension))?;
                for start in (0..shard.len()).step_by(chunk * dimension) {
                    let copy = &mut buffer[..(shard.len() - start).min(chunk * dimension)];
                    let lock = shard_lock::read(*shard);
                    shard.copy_to(start, copy);
                    drop(lock);
                    part.add_floats(copy, number)?;
                }
            }
            Rows::Dynamic(table) => {
                let mut buffer = zeros(keys.len().min(chunk) * dimension)?;
                for keys in keys.chunks(chunk) {
                    let copy = &mut buffer[..keys.len() * dimension];
                    table.peek(keys, copy, self.workers)?;
                    part.add_floats(copy, number)?;
                }
            }
        }
        Ok(())
    }
}

fn write_keys(part: &mut Part, keys: impl Iterator<Item = i64>, key_size: usize) -> Result<()> {
    let mut bytes = with_capacity(MAX_CHUNK_ROWS * key_size)?;
    for key in keys {
        if bytes.len() == MAX_CHUNK_ROWS * key_size {
            part.add(&bytes)?;
            bytes.clear();
        }
        bytes.extend_from_slice(&key.to_le_bytes()[..key_size]);
    }
    part.add(&bytes)
}

/// Stages files that have only their headers, and returns the staging folder's token.
fn begin(plan: &DumpPlan) -> Result<u64> {
    let token = plan.folder.begin()?;
    for stored in plan.tables {
        let last = last_manifest(plan.folder, stored)?;
        if let Some(other) = last.as_ref().and_then(|it| it.other_table(stored.table.name)) {
            return Err(stored.table.refuse(format!(
                "it would replace {}, which belongs to the table {other:?}: use another name or folder",
                plan.folder.current(&stored.file("weight")).display()
            )));
        }
        for ((name, contents), number) in stored.files().into_iter().zip(stored.numbers()) {
            write_new(&plan.folder.staged(&name), &contents.header(number))?;
        }
    }
    Ok(token)
}

/// The manifest that a dump of this table replaces. One that is damaged counts as none.
fn last_manifest(folder: Folder, stored: &DumpSource) -> Result<Option<Manifest>> {
    match Manifest::read(&folder.current(&stored.file("manifest"))) {
        Err(error) if matches!(error.code, Code::DataLoss | Code::FailedPrecondition) => Ok(None),
        read => read,
    }
}

/// `checksums` is indexed by rank, table and file.
fn commit(plan: &DumpPlan, checksums: &[Vec<Vec<Checksum>>]) -> Result<()> {
    let mut stale = Vec::new();
    for (stored, manifest) in plan.tables.iter().zip(manifests(plan, checksums)) {
        write_new(&plan.folder.staged(&stored.file("manifest")), manifest.text()?.as_bytes())?;
        for name in last_manifest(plan.folder, stored)?.into_iter().flat_map(|it| it.crc32.into_keys()) {
            let is_slot = name.strip_prefix(&stored.file("")).is_some_and(|it| it.contains('-'));
            if is_slot && !name.contains('/') && !manifest.crc32.contains_key(&name) {
                stale.push(name);
            }
        }
    }
    let rows = |at| plan.rows_before(checksums.len(), at);
    let entries =
        plan.tables.iter().enumerate().map(|(at, stored)| meta_info::TableEntry::of(stored, rows(at)));
    meta_info::write(plan.folder, entries.collect())?;
    plan.folder.commit()?;
    for name in stale {
        // The manifests no longer list it, so it does no harm if it cannot be removed.
        let _ = fs::remove_file(plan.folder.current(&name));
    }
    Ok(())
}

fn manifests(plan: &DumpPlan, checksums: &[Vec<Vec<Checksum>>]) -> Vec<Manifest> {
    let mut contents = crc32fast::Hasher::new();
    contents.update(plan.notes.as_bytes());
    let mut manifests = Vec::new();
    for (at, stored) in plan.tables.iter().enumerate() {
        let mut manifest = Manifest {
            tfwire_dump_version: VERSION,
            table: Some(stored.table.name.to_owned()),
            rows: plan.rows_before(checksums.len(), at),
            dimension: stored.table.dimension,
            key_type: Some(stored.numbers()[0] as u32),
            crc32: Default::default(),
            notes: plan.notes.to_owned(),
            dump: None,
            manifest_crc32: None,
        };
        for (file, (name, _)) in stored.files().into_iter().enumerate() {
            let crc32 = combine(checksums.iter().map(|of_rank| of_rank[at][file]));
            contents.update(&crc32.to_le_bytes());
            manifest.crc32.insert(name, crc32);
        }
        manifests.push(manifest);
    }
    let tables_crc32 = names_crc32(plan.tables.iter().map(|it| it.table.name));
    let id = DumpId { tables_crc32, contents_crc32: contents.finalize() };
    for manifest in &mut manifests {
        manifest.dump = Some(id);
    }
    manifests
}
