//! Converts between segments and the VE's addresses.

use std::ptr;

use tfwire_api::{MemoryKind, Segment};

pub(crate) fn address(memory: Segment) -> u64 {
    memory.data.addr() as u64
}

pub(crate) fn ve_memory(address: u64, len: usize) -> Segment {
    Segment { data: ptr::without_provenance_mut(address as usize), len, kind: MemoryKind::Ve }
}
