//! Reads one file of a dump: a table's keys, its weights or one slot.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use tfwire::Result;

use super::folder::{damaged, failed};
use super::header::{self, Contents, NumberType};
use super::manifest::Manifest;
use super::stored::CHUNK;
use crate::support::memory::zeros;

/// One file whose header has been checked.
pub(super) struct Column {
    pub(super) path: PathBuf,
    file: File,
    pub(super) number: NumberType,
    pub(super) row_len: u64,
    /// The file's bytes after the header.
    pub(super) len: u64,
}

impl Column {
    pub(super) fn open(
        path: PathBuf,
        contents: Contents,
        width: usize,
        manifest: Option<&Manifest>,
    ) -> Result<Self> {
        let file = File::open(&path).map_err(failed("open", &path))?;
        let size = file.metadata().map_err(failed("read", &path))?.len();
        let Some(len) = size.checked_sub(header::LEN as u64) else {
            return Err(damaged(&path, format!("it has {size} bytes, which is less than a header")));
        };
        let mut start = [0; header::LEN];
        file.read_exact_at(&mut start, 0).map_err(failed("read", &path))?;
        let Some(number) = contents.number_in(&start) else {
            return Err(damaged(&path, "its header is not the one that a file of that name should have"));
        };
        // No checksum covers the header, so compare it with the one that tfwire would have written.
        let is_as_written = |manifest: &Manifest| match (contents, manifest.key_type) {
            (Contents::Keys, Some(key_type)) => number as u32 == key_type,
            (Contents::Keys, None) => number != NumberType::Uint32,
            _ => matches!(number, NumberType::Float32 | NumberType::Float16),
        };
        if manifest.is_some_and(|it| !is_as_written(it) || start != contents.header(number)) {
            return Err(damaged(&path, "its header is damaged, or it is from another dump"));
        }
        Ok(Self { path, file, number, row_len: width.saturating_mul(number.size()) as u64, len })
    }

    fn read(&self, bytes: Range<u64>) -> Result<Vec<u8>> {
        let mut found = zeros((bytes.end - bytes.start) as usize)?;
        let offset = header::LEN as u64 + bytes.start;
        self.file.read_exact_at(&mut found, offset).map_err(failed("read", &self.path))?;
        Ok(found)
    }

    pub(super) fn read_rows(&self, rows: Range<u64>) -> Result<Vec<u8>> {
        self.read(rows.start * self.row_len..rows.end * self.row_len)
    }

    pub(super) fn checksum(&self) -> Result<u32> {
        let mut hasher = crc32fast::Hasher::new();
        for start in (0..self.len).step_by(CHUNK) {
            hasher.update(&self.read(start..self.len.min(start + CHUNK as u64))?);
        }
        Ok(hasher.finalize())
    }
}
