//! Writes one rank's part of a file.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::PathBuf;

use crc32fast::Hasher;
use half::f16;
use tfwire::Result;

use super::folder::failed;
use super::header::{self, NumberType};

/// The CRC-32 and the length of one rank's part of a file.
pub(super) type Checksum = (u32, u64);

pub(super) struct Part {
    path: PathBuf,
    file: File,
    hasher: Hasher,
    len: u64,
}

impl Part {
    /// It starts `offset` bytes after the header.
    pub(super) fn open(path: PathBuf, offset: u64) -> Result<Self> {
        let mut file = File::options().write(true).open(&path).map_err(failed("open", &path))?;
        file.seek(SeekFrom::Start(header::LEN as u64 + offset)).map_err(failed("write", &path))?;
        Ok(Self { path, file, hasher: Hasher::new(), len: 0 })
    }

    pub(super) fn add(&mut self, bytes: &[u8]) -> Result<()> {
        self.hasher.update(bytes);
        self.len += bytes.len() as u64;
        self.file.write_all(bytes).map_err(failed("write", &self.path))
    }

    /// Encodes in place, so `values` is overwritten.
    pub(super) fn add_floats(&mut self, values: &mut [f32], number: NumberType) -> Result<()> {
        if number == NumberType::Float16 {
            let len = values.len();
            for at in 0..len {
                let bits = f16::from_f32(values[at]).to_bits().to_le();
                bytemuck::cast_slice_mut::<_, u16>(values)[at] = bits;
            }
            return self.add(&bytemuck::cast_slice(values)[..len * number.size()]);
        }
        let words: &mut [u32] = bytemuck::cast_slice_mut(values);
        for word in &mut *words {
            *word = word.to_le();
        }
        self.add(bytemuck::cast_slice(words))
    }

    pub(super) fn finish(self) -> Result<Checksum> {
        self.file.sync_all().map_err(failed("write", &self.path))?;
        Ok((self.hasher.finalize(), self.len))
    }
}

/// The CRC-32 of a file that consists of these parts.
pub(super) fn combine(parts: impl Iterator<Item = Checksum>) -> u32 {
    let mut hasher = Hasher::new();
    for (crc32, len) in parts {
        hasher.combine(&Hasher::new_with_initial_len(crc32, len));
    }
    hasher.finalize()
}
