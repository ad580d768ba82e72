//! Every rank reads all the keys, and keeps the rows that are now its own. No table is changed until all
//! files have been found whole.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tfwire::{Code, Result};

use super::folder::{Folder, damaged, failed};
use super::header::{self, Contents, Number};
use super::manifest::Manifest;
use super::{CHUNK, Stored, describe};
use crate::{Exchange, Place, Rows, Table, Update, Workers};

type Target<'a, 'b> = Stored<'a, &'b mut [f32]>;

impl Exchange<'_> {
    /// Fills the tables from a dump by any number of ranks, and returns the first table's notes.
    ///
    /// A static table needs each of its rows once. A dynamic one keeps the keys that the dump lacks.
    pub fn load(&self, folder: &Path, tables: &mut [Stored<&mut [f32]>]) -> Result<String> {
        let place = self.place();
        let (descriptions, sources) = self.share("load", || {
            let description = describe(tables, place)?;
            // Each file is summed by one rank.
            Ok((description, open(folder, tables, place, |file| file % place.size == place.rank)?))
        })?;
        self.check_agreement(descriptions.iter())?;
        self.committed().together("end of a load", || fill(sources, tables, place, self.workers))
    }
}

/// As [`Exchange::load`], for one rank that has no group.
pub fn load_share(
    folder: &Path,
    tables: &mut [Stored<&mut [f32]>],
    place: Place,
    workers: &Workers,
) -> Result<String> {
    describe(tables, place)?;
    fill(open(folder, tables, place, |_| true)?, tables, place, workers)
}

fn open(folder: &Path, tables: &[Target], place: Place, sums: impl Fn(usize) -> bool) -> Result<Vec<Source>> {
    let sources = tables.iter().map(|it| Source::open(Folder(folder), it)).collect::<Result<Vec<_>>>()?;
    let columns = sources.iter().flat_map(|source| &source.columns).enumerate();
    columns.filter(|it| sums(it.0)).try_for_each(|(_, column)| column.check_sum())?;
    sources.iter().zip(tables).try_for_each(|(source, stored)| source.check_keys(stored, place))?;
    Ok(sources)
}

fn fill(sources: Vec<Source>, tables: &mut [Target], place: Place, workers: &Workers) -> Result<String> {
    sources.iter().zip(tables).try_for_each(|(source, stored)| source.fill(stored, place, workers))?;
    Ok(sources.into_iter().next().map(|source| source.notes).unwrap_or_default())
}

/// The files of one table, whose sizes fit each other.
struct Source {
    rows: u64,
    /// In the order of [`Stored::files`].
    columns: Vec<Column>,
    notes: String,
}

impl Source {
    fn open(folder: Folder, stored: &Target) -> Result<Self> {
        let (table, path) = (&stored.table, folder.current(&stored.file("manifest")));
        let manifest = Manifest::read(&path)?;
        if let Some(found) = manifest.as_ref().map(|it| it.dimension).filter(|&it| it != table.dimension) {
            return Err(table.refuse(format!(
                "its rows have {}, and those of {} {found}",
                table.dimension,
                path.display()
            )));
        }
        let (mut rows, mut columns) = (manifest.as_ref().map(|it| it.rows), Vec::new());
        for (name, contents) in stored.files() {
            let unlisted = || Code::NotFound.because(format!("the dump of {} has no {name}", path.display()));
            let crc32 = manifest.as_ref().map(|it| it.crc32.get(&name).copied().ok_or_else(unlisted));
            let width = if contents == Contents::Keys { 1 } else { table.dimension };
            let column = Column::open(folder.current(&name), contents, width, crc32.transpose()?)?;
            let due = *rows.get_or_insert(column.len / column.row_len);
            if due.checked_mul(column.row_len) != Some(column.len) {
                let by = if manifest.is_some() { stored.file("manifest") } else { stored.file("key") };
                let problem = format!(
                    "it has {} bytes after its header, but {by} makes that {due} rows of {}",
                    column.len, column.row_len
                );
                return Err(damaged(&column.path, problem));
            }
            columns.push(column);
        }
        Ok(Self {
            rows: rows.unwrap_or_default(),
            columns,
            notes: manifest.map(|it| it.notes).unwrap_or_default(),
        })
    }

    fn chunks(&self, stored: &Target) -> impl Iterator<Item = Range<u64>> + use<> {
        let (rows, step) = (self.rows, stored.rows_in_chunk());
        (0..rows).step_by(step).map(move |first| first..rows.min(first + step as u64))
    }

    fn keys(&self, rows: Range<u64>) -> Result<Vec<i64>> {
        Ok(self.columns[0].number.keys(&self.columns[0].read_rows(rows)?))
    }

    fn check_keys(&self, stored: &Target, place: Place) -> Result<()> {
        let (table, path) = (&stored.table, &self.columns[0].path);
        let (valid, stride) = (table.valid_ids(), table.placement.stride(place.size));
        let mut seen = match &table.rows {
            Rows::Static { count, .. } if *count as u64 != self.rows => {
                return Err(table.refuse(format!(
                    "it has {count} rows, and {} has {}",
                    path.display(),
                    self.rows
                )));
            }
            Rows::Static { shard, .. } => Some(vec![0u64; (shard.len() / table.dimension).div_ceil(64)]),
            Rows::Dynamic(_) => None,
        };
        for rows in self.chunks(stored) {
            for key in self.keys(rows)? {
                if !valid.contains(&key) {
                    return Err(damaged(path, format!("its key {key} is no id of table {:?}", table.name)));
                }
                if let Some(seen) = &mut seen
                    && table.placement.owner(key, place.size) == place.rank
                {
                    let row = (key / stride) as usize;
                    let (word, bit) = (&mut seen[row / 64], 1 << (row % 64));
                    if std::mem::replace(word, *word | bit) & bit != 0 {
                        return Err(damaged(path, format!("it has the key {key} twice")));
                    }
                }
            }
        }
        Ok(())
    }

    fn fill(&self, stored: &mut Target, place: Place, workers: &Workers) -> Result<()> {
        let Table { name, dimension, placement, .. } = stored.table;
        let is_own = |key: i64| placement.owner(key, place.size) == place.rank;
        let stride =
            if let Rows::Static { .. } = stored.table.rows { placement.stride(place.size) } else { 1 };
        for chunk in self.chunks(stored) {
            let keys = self.keys(chunk.clone())?;
            let indices: Vec<_> = keys.iter().filter(|&&key| is_own(key)).map(|key| key / stride).collect();
            let planes =
                [&mut stored.table.rows].into_iter().chain(stored.slots.iter_mut().map(|it| &mut it.rows));
            for (rows, column) in planes.zip(&self.columns[1..]).filter(|_| !indices.is_empty()) {
                let all = column.number.values(&column.read_rows(chunk.clone())?);
                let own: Vec<_> =
                    all.chunks(dimension).zip(&keys).filter(|it| is_own(*it.1)).map(|it| it.0).collect();
                let rows = match rows {
                    Rows::Static { count, shard } => Rows::Static { count: *count, shard: &mut **shard },
                    Rows::Dynamic(table) => Rows::Dynamic(table.clone()),
                };
                Table { name, dimension, placement, rows }.update(
                    Update::Insert,
                    &indices,
                    &own.concat(),
                    workers,
                )?;
            }
        }
        Ok(())
    }
}

/// One file, with a header that fits.
struct Column {
    path: PathBuf,
    file: File,
    number: Number,
    row_len: u64,
    /// Without the header.
    len: u64,
    crc32: Option<u32>,
}

impl Column {
    fn open(path: PathBuf, contents: Contents, width: usize, crc32: Option<u32>) -> Result<Self> {
        let file = File::open(&path).map_err(failed("open", &path))?;
        let size = file.metadata().map_err(failed("read", &path))?.len();
        let short = || damaged(&path, format!("it has {size} bytes, which is less than a header"));
        let (len, mut start) = (size.checked_sub(header::LEN as u64).ok_or_else(short)?, [0; header::LEN]);
        file.read_exact_at(&mut start, 0).map_err(failed("read", &path))?;
        let foreign = || damaged(&path, "it does not have the header of a table's file of that name");
        let number = contents.number_in(&start).ok_or_else(foreign)?;
        Ok(Self { path, file, number, row_len: width.saturating_mul(number.size()) as u64, len, crc32 })
    }

    fn read(&self, bytes: Range<u64>) -> Result<Vec<u8>> {
        let mut found = vec![0; (bytes.end - bytes.start) as usize];
        let offset = header::LEN as u64 + bytes.start;
        self.file.read_exact_at(&mut found, offset).map_err(failed("read", &self.path))?;
        Ok(found)
    }

    fn read_rows(&self, rows: Range<u64>) -> Result<Vec<u8>> {
        self.read(rows.start * self.row_len..rows.end * self.row_len)
    }

    fn check_sum(&self) -> Result<()> {
        let (Some(due), mut hasher) = (self.crc32, crc32fast::Hasher::new()) else { return Ok(()) };
        for start in (0..self.len).step_by(CHUNK) {
            hasher.update(&self.read(start..self.len.min(start + CHUNK as u64))?);
        }
        let problem = "its checksum is not the manifest's: it is damaged, or from another dump";
        (hasher.finalize() == due).then_some(()).ok_or_else(|| damaged(&self.path, problem))
    }
}
