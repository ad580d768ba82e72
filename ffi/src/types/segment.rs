//! Memory in any address space.

use std::ffi::c_void;

use tfwire::api::{MemoryKind, Segment};
use tfwire::{Code, Result};

use super::tfwire_bytes;

/// Where memory lives: one of `TFWIRE_MEMORY_*`.
pub type tfwire_memory_kind = u32;
/// Ordinary memory.
pub const TFWIRE_MEMORY_HOST: tfwire_memory_kind = 0;
/// An NVIDIA GPU's, in its primary context.
pub const TFWIRE_MEMORY_CUDA: tfwire_memory_kind = 1;
/// An NEC Vector Engine's.
pub const TFWIRE_MEMORY_VE: tfwire_memory_kind = 2;

/// Memory of any kind. tfwire waits for no stream: the work that uses it must have ended.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct tfwire_segment {
    /// May be null if `len` is zero.
    pub data: *mut c_void,
    /// The length in bytes.
    pub len: usize,
    /// The address space that `data` points into.
    pub kind: tfwire_memory_kind,
}

impl tfwire_segment {
    pub(crate) fn get(self) -> Result<Segment> {
        tfwire_bytes { data: self.data, len: self.len }.check("data")?;
        let kind = match self.kind {
            TFWIRE_MEMORY_HOST => MemoryKind::Host,
            TFWIRE_MEMORY_CUDA => MemoryKind::Cuda,
            TFWIRE_MEMORY_VE => MemoryKind::Ve,
            other => {
                return Err(
                    Code::InvalidArgument.because(format!("no kind of memory has the number {other}"))
                );
            }
        };
        Ok(Segment { data: self.data.cast(), len: self.len, kind })
    }
}
