//! Loads a dump. Every rank reads all the keys, and keeps the rows that it now owns. No table is changed
//! until every rank has verified its files, has the memory for them, and has found the same dump as the
//! others.

use std::collections::HashMap;
use std::path::Path;

use tfwire::{Code, Result};

use super::folder::{Folder, damaged};
use super::manifest::names_crc32;
use super::source::{LoadTarget, TableFiles};
use super::stored::{CHUNK, Stored, describe};
use crate::exchange::Exchange;
use crate::rows::placement::Place;
use crate::rows::values::ValuesMut;
use crate::support::memory::with_capacity;
use crate::support::workers::Workers;

impl Exchange<'_> {
    /// Fills the tables from a dump by any number of ranks, and returns the first table's notes.
    ///
    /// A static table needs each of its rows once. A dynamic one keeps the keys that the dump lacks, as far
    /// as its capacity allows, and must be able to hold those of the dump. The ranks may read copies of it.
    pub fn load(&self, folder: &Path, tables: &mut [Stored<&mut [f32]>]) -> Result<String> {
        self.load_values(folder, &mut tables.iter_mut().map(Stored::as_float32_mut).collect::<Vec<_>>())
    }

    /// As [`load`](Self::load), for tables of either precision, whichever the dump has.
    pub fn load_values(&self, folder: &Path, tables: &mut [Stored<ValuesMut>]) -> Result<String> {
        let place = self.place();
        let (found, checked) = self.all_gather("load", || {
            let description = describe(tables, place)?;
            let checked = VerifiedDump::open(folder, tables, place)?;
            Ok(((description, folder.display().to_string(), checked.fingerprints.clone()), checked))
        })?;
        self.check_agreement(found.iter().map(|it| &it.0))?;
        let (_, first_folder, first) = &found[0];
        for (rank, (_, folder, fingerprints)) in found.iter().enumerate() {
            if let Some(at) = first.iter().zip(fingerprints).position(|(first, own)| first != own) {
                return Err(Code::FailedPrecondition.because(format!(
                    "the ranks would load different dumps of table {:?}: its files in {first_folder} at \
                     rank 0 are not those in {folder} at rank {rank}",
                    tables[at].table.name
                )));
            }
        }
        self.committed().all_succeed("end of a load", || checked.fill(tables, place, self.workers))
    }
}

/// As [`Exchange::load`], for one rank that has no group.
pub fn load_share(
    folder: &Path,
    tables: &mut [Stored<&mut [f32]>],
    place: Place,
    workers: &Workers,
) -> Result<String> {
    let tables = &mut tables.iter_mut().map(Stored::as_float32_mut).collect::<Vec<_>>();
    describe(tables, place)?;
    VerifiedDump::open(folder, tables, place)?.fill(tables, place, workers)
}

/// A dump that this rank has verified and can load.
struct VerifiedDump {
    sources: Vec<TableFiles>,
    fingerprints: Vec<String>,
    /// Memory that is freed just before `fill`, so that its buffers cannot run out halfway.
    headroom: Vec<u8>,
}

impl VerifiedDump {
    fn open(folder: &Path, tables: &[LoadTarget], place: Place) -> Result<Self> {
        let folder = Folder::new(folder)?;
        let sources = tables.iter().map(|it| TableFiles::open(folder, it)).collect::<Result<Vec<_>>>()?;
        check_one_dump(&sources, tables)?;
        let mut fingerprints = Vec::new();
        for (source, stored) in sources.iter().zip(tables) {
            fingerprints.push(source.verify_checksums(stored, place)?);
            source.check_keys(stored, place)?;
        }
        let longest_row = tables.iter().map(|it| it.table.dimension.saturating_mul(size_of::<f32>())).max();
        let headroom = with_capacity(longest_row.unwrap_or(0).max(CHUNK).saturating_mul(6))?;
        Ok(Self { sources, fingerprints, headroom })
    }

    fn fill(self, tables: &mut [LoadTarget], place: Place, workers: &Workers) -> Result<String> {
        // The compiler may remove an allocation that nothing uses.
        drop(std::hint::black_box(self.headroom));
        for (source, stored) in self.sources.iter().zip(tables) {
            source.fill(stored, place, workers)?;
        }
        let first = self.sources.into_iter().next().and_then(|source| source.manifest);
        Ok(first.map(|manifest| manifest.notes).unwrap_or_default())
    }
}

/// Tables that are dumped together are replaced together, so their manifests must name one dump.
fn check_one_dump(sources: &[TableFiles], tables: &[LoadTarget]) -> Result<()> {
    let mut first_with_tables = HashMap::new();
    for source in sources {
        let Some(id) = source.manifest.as_ref().and_then(|it| it.dump) else { continue };
        let (first_id, first) = *first_with_tables.entry(id.tables_crc32).or_insert((id, source));
        if id != first_id {
            let problem = format!("it is from another dump than {}", first.manifest_path.display());
            return Err(damaged(&source.manifest_path, problem));
        }
    }
    let were_dumped_together =
        first_with_tables.contains_key(&names_crc32(tables.iter().map(|it| it.table.name)));
    match sources.iter().find(|source| source.manifest.is_none()) {
        Some(source) if were_dumped_together => Err(Code::NotFound.because(format!(
            "{} is missing, and the other tables of its dump have their manifests",
            source.manifest_path.display()
        ))),
        _ => Ok(()),
    }
}
