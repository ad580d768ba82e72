//! Each rank writes its own part of every file. The first makes them, and commits them.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use crc32fast::Hasher;
use tfwire::{Code, Result};

use super::folder::{Folder, failed};
use super::header::{self, Contents, Number};
use super::manifest::{Manifest, VERSION};
use super::{Stored, describe};
use crate::{Exchange, Placement, Rows};

/// Of one rank's part of a file: its CRC-32 and its bytes.
type Checksum = (u32, u64);

impl Exchange<'_> {
    /// Writes the tables into `folder`, with `notes` for [`load`](Self::load) to give back.
    ///
    /// Their files are replaced all at once or not at all, even if a rank dies. Other files stay.
    pub fn dump(&self, folder: &Path, tables: &[Stored], notes: &str) -> Result<()> {
        let (folder, place, rest) = (Folder(folder), self.place(), self.committed());
        let (plans, keys) = self.share("dump", || {
            let description = describe(tables, place)?;
            let keys: Vec<_> = tables.iter().map(|stored| self.dynamic_keys(stored)).collect();
            let count = |(stored, keys): (&Stored, &Vec<i64>)| match stored.table.rows {
                Rows::Static { count, .. } => stored.table.placement.ids(count, place).len() as u64,
                Rows::Dynamic(_) => keys.len() as u64,
            };
            Ok(((description, tables.iter().zip(&keys).map(count).collect::<Vec<_>>()), keys))
        })?;
        self.check_agreement(plans.iter().map(|plan| &plan.0))?;
        let rows_before = |rank: usize, table: usize| plans[..rank].iter().map(|it| it.1[table]).sum::<u64>();

        let by_first = |round, work: &dyn Fn() -> Result<()>| {
            rest.together(round, || if place.rank == 0 { work() } else { Ok(()) })
        };
        let attempt = || {
            by_first("draft of a dump", &|| create(folder, tables))?;
            let (checksums, ()) = rest.share("parts of a dump", || {
                let write =
                    |at: usize| self.write(folder, &tables[at], &keys[at], rows_before(place.rank, at));
                Ok(((0..tables.len()).map(write).collect::<Result<Vec<_>>>()?, ()))
            })?;
            by_first("commit of a dump", &|| {
                let mut stale = Vec::new();
                for (at, stored) in tables.iter().enumerate() {
                    let parts: Vec<_> = checksums.iter().map(|of_rank| &of_rank[at][..]).collect();
                    stale.extend(finish(folder, stored, rows_before(place.size, at), &parts, notes)?);
                }
                folder.commit()?;
                // The manifests no longer list them, so one that stays does no harm.
                stale.into_iter().for_each(|path| _ = fs::remove_file(path));
                Ok(())
            })
        };
        attempt().inspect_err(|_| _ = (place.rank == 0).then(|| folder.abandon()))
    }

    /// Those that this rank owns, rising. Any other was only read or assigned locally, and no lookup sees it.
    fn dynamic_keys(&self, stored: &Stored) -> Vec<i64> {
        let (Rows::Dynamic(table), place) = (&stored.table.rows, self.place()) else { return Vec::new() };
        let mut keys = table.keys();
        keys.retain(|&key| stored.table.placement.owner(key, place.size) == place.rank);
        keys.sort_unstable();
        keys
    }

    fn write(&self, folder: Folder, stored: &Stored, keys: &[i64], first_row: u64) -> Result<Vec<Checksum>> {
        let (table, chunk, files) = (&stored.table, stored.rows_in_chunk(), stored.files());
        let key_size = key_number(stored).size();
        let mut part = Part::open(folder.draft(&files[0].0), first_row * key_size as u64)?;
        let mut ids: Box<dyn Iterator<Item = i64>> = match table.rows {
            Rows::Static { count, .. } => Box::new(table.placement.ids(count, self.place())),
            Rows::Dynamic(_) => table.check_ids(keys).map(|()| Box::new(keys.iter().copied()))?,
        };
        let mut next_bytes = || -> Vec<u8> {
            ids.by_ref().take(1 << 16).flat_map(|id| id.to_le_bytes().into_iter().take(key_size)).collect()
        };
        std::iter::repeat_with(&mut next_bytes)
            .take_while(|it| !it.is_empty())
            .try_for_each(|it| part.add(&it))?;

        let mut checksums = vec![part.finish()?];
        for (rows, (name, _)) in stored.planes().zip(&files[1..]) {
            let mut part =
                Part::open(folder.draft(name), first_row * size_of::<f32>() as u64 * table.dimension as u64)?;
            match rows {
                Rows::Static { shard, .. } => {
                    shard.chunks(chunk * table.dimension).try_for_each(|values| part.add_floats(values))?;
                }
                Rows::Dynamic(dynamic) => {
                    for keys in keys.chunks(chunk) {
                        let mut values = vec![0.0; keys.len() * table.dimension];
                        dynamic.peek(keys, &mut values, self.workers)?;
                        part.add_floats(&values)?;
                    }
                }
            }
            checksums.push(part.finish()?);
        }
        Ok(checksums)
    }
}

fn key_number(stored: &Stored) -> Number {
    match (&stored.table.rows, stored.table.placement) {
        (Rows::Dynamic(table), _) if table.has_int32_keys() => Number::Int32,
        (Rows::Static { .. }, Placement::Localized(_)) => Number::Uint64,
        _ => Number::Int64,
    }
}

fn create(folder: Folder, tables: &[Stored]) -> Result<()> {
    folder.begin()?;
    for stored in tables {
        for (name, contents) in stored.files() {
            let number = if contents == Contents::Keys { key_number(stored) } else { Number::Float32 };
            write_whole(&folder.draft(&name), &contents.header(number))?;
        }
    }
    Ok(())
}

/// Writes a table's manifest. It returns the files of its last dump that this one does not replace.
fn finish(
    folder: Folder,
    stored: &Stored,
    rows: u64,
    parts: &[&[Checksum]],
    notes: &str,
) -> Result<Vec<PathBuf>> {
    let whole = |file: usize| {
        let mut hasher = Hasher::new();
        parts.iter().for_each(|it| hasher.combine(&Hasher::new_with_initial_len(it[file].0, it[file].1)));
        hasher.finalize()
    };
    let manifest = Manifest {
        tfwire_dump_version: VERSION,
        rows,
        dimension: stored.table.dimension,
        crc32: stored.files().into_iter().enumerate().map(|(file, (name, _))| (name, whole(file))).collect(),
        notes: notes.to_owned(),
    };
    let text =
        serde_json::to_string_pretty(&manifest).map_err(|it| Code::Internal.because(it.to_string()))?;
    let name = stored.file("manifest");
    write_whole(&folder.draft(&name), (text + "\n").as_bytes())?;

    let last = Manifest::read(&folder.current(&name)).unwrap_or_default().into_iter();
    let is_own = |name: &String| name.starts_with(&stored.file("")) && !name.contains('/');
    let stale =
        last.flat_map(|it| it.crc32.into_keys()).filter(|it| is_own(it) && !manifest.crc32.contains_key(it));
    Ok(stale.map(|name| folder.0.join(name)).collect())
}

fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let written =
        File::create(path).and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all()));
    written.map_err(failed("write", path))
}

/// This rank's part of a file.
struct Part {
    path: PathBuf,
    file: File,
    hasher: Hasher,
    len: u64,
}

impl Part {
    fn open(path: PathBuf, offset: u64) -> Result<Self> {
        let opened = File::options().write(true).open(&path);
        let mut file = opened.map_err(failed("open the file that all ranks must share,", &path))?;
        file.seek(SeekFrom::Start(header::LEN as u64 + offset)).map_err(failed("write", &path))?;
        Ok(Self { path, file, hasher: Hasher::new(), len: 0 })
    }

    fn add(&mut self, bytes: &[u8]) -> Result<()> {
        self.hasher.update(bytes);
        self.len += bytes.len() as u64;
        self.file.write_all(bytes).map_err(failed("write", &self.path))
    }

    fn add_floats(&mut self, values: &[f32]) -> Result<()> {
        self.add(values.iter().map(|it| it.to_le_bytes()).collect::<Vec<_>>().as_flattened())
    }

    fn finish(self) -> Result<Checksum> {
        self.file.sync_all().map_err(failed("write", &self.path))?;
        Ok((self.hasher.finalize(), self.len))
    }
}
