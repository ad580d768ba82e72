//! The one file that tfwire adds to a table's. Without it, a dump that is cut at a row looks whole.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};
use tfwire::{Code, Result};

use super::folder::{damaged, failed};

/// Every release reads all earlier versions. `tests/dumps` has a sample of each.
pub(super) const VERSION: u64 = 1;
const MOST_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub(super) tfwire_dump_version: u64,
    pub(super) rows: u64,
    pub(super) dimension: usize,
    /// By the file's name, of all that follows its header.
    pub(super) crc32: BTreeMap<String, u32>,
    /// The caller's own, such as an optimizer's count of steps.
    pub(super) notes: String,
}

impl Manifest {
    /// SparseOperationKit's own dumps have none.
    pub(super) fn read(path: &Path) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Versioned {
            tfwire_dump_version: u64,
        }
        let mut text = Vec::new();
        match File::open(path).and_then(|file| file.take(MOST_BYTES).read_to_end(&mut text)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(failed("read", path))?,
        };
        let foreign = |cause| damaged(path, format!("it is not a table's manifest: {cause}"));
        let version = serde_json::from_slice::<Versioned>(&text).map_err(foreign)?.tfwire_dump_version;
        if version > VERSION {
            return Err(Code::FailedPrecondition.because(format!(
                "{} has version {version}, and this tfwire reads up to {VERSION}",
                path.display()
            )));
        }
        serde_json::from_slice(&text).map(Some).map_err(foreign)
    }
}
