//! The manifest, the one file that tfwire adds to a table's dump. Without it, a truncated dump could look
//! complete.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};
use tfwire::{Code, Result};

use super::folder::{damaged, failed};
use crate::support::invalid;

/// Every release reads all earlier versions. `tests/dumps` has samples.
pub(super) const VERSION: u64 = 1;
const MAX_BYTES: usize = 1 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// tfwire 0.1.0 wrote none of the optional fields, and ignores them.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub(super) tfwire_dump_version: u64,
    /// The table's name, since several names give the same file names.
    pub(super) table: Option<String>,
    pub(super) rows: u64,
    pub(super) dimension: usize,
    /// As in the header of the keys.
    pub(super) key_type: Option<u32>,
    /// For each file, the checksum of all that follows its header.
    pub(super) crc32: BTreeMap<String, u32>,
    /// Free text from the caller, such as an optimizer's step count.
    pub(super) notes: String,
    pub(super) dump: Option<DumpId>,
    /// The checksum of the other fields' values, so that line ends and indentation do not matter.
    pub(super) manifest_crc32: Option<u32>,
}

/// The same in the manifests of all tables that were dumped together.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct DumpId {
    /// The checksum of the tables' names.
    pub(super) tables_crc32: u32,
    /// The checksum of their files' checksums and of the notes.
    pub(super) contents_crc32: u32,
}

/// The checksum of a list of names, whatever their order.
pub(super) fn names_crc32<'a>(names: impl Iterator<Item = &'a str>) -> u32 {
    let mut names: Vec<_> = names.collect();
    names.sort_unstable();
    crc32fast::hash(names.join("\0").as_bytes())
}

impl Manifest {
    /// `None` if there is no manifest, as in SparseOperationKit's own dumps.
    pub(super) fn read(path: &Path) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Versioned {
            tfwire_dump_version: u64,
        }
        let mut text = Vec::new();
        match File::open(path).and_then(|file| file.take(MAX_BYTES as u64).read_to_end(&mut text)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(failed("read", path))?,
        };
        let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&text);
        let foreign = |cause| damaged(path, format!("it is not a table's manifest: {cause}"));
        let version = serde_json::from_slice::<Versioned>(text).map_err(foreign)?.tfwire_dump_version;
        if version > VERSION {
            return Err(Code::FailedPrecondition.because(format!(
                "{} has version {version}, and this tfwire reads up to {VERSION}",
                path.display()
            )));
        }
        let manifest: Self = serde_json::from_slice(text).map_err(foreign)?;
        let needs_checksum = version == 0 || manifest.table.is_some() || manifest.manifest_crc32.is_some();
        if needs_checksum && manifest.manifest_crc32 != Some(manifest.checksum()?) {
            return Err(damaged(path, "its checksum is wrong: it is damaged, or was edited"));
        }
        Ok(Some(manifest))
    }

    /// The file's contents, with the checksum filled in.
    pub(super) fn text(&self) -> Result<String> {
        let whole = Self { manifest_crc32: Some(self.checksum()?), ..self.clone() };
        let text = serde_json::to_string_pretty(&whole).map_err(unwritable)? + "\n";
        if text.len() > MAX_BYTES {
            let len = self.notes.len();
            return Err(invalid(format!("{len} bytes of notes do not fit in a manifest of {MAX_BYTES}")));
        }
        Ok(text)
    }

    /// The table that it was written for, if that is known and is not `name`.
    pub(super) fn other_table(&self, name: &str) -> Option<&str> {
        self.table.as_deref().filter(|&table| table != name)
    }

    fn checksum(&self) -> Result<u32> {
        let rest = Self { manifest_crc32: None, ..self.clone() };
        Ok(crc32fast::hash(&serde_json::to_vec(&rest).map_err(unwritable)?))
    }
}

fn unwritable(cause: serde_json::Error) -> tfwire::Error {
    Code::Internal.because(cause.to_string())
}
