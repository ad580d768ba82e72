//! Memory from the system.
//!
//! Mappings go through the C library. UCX and MPI cache registrations by address, and learn that one
//! has ended only by hooking its `munmap`. After a raw system call a card would go on using the old pages.

use std::alloc::{self, Layout};
use std::ptr;

use tfwire_api::Segment;

use super::ALIGNMENT;

const HUGE_PAGE: usize = 2 << 20;
/// From this size on a block is a mapping of its own, which the system gets back when it is freed.
pub(super) const MAPPED_FROM: usize = 128 << 10;

/// Initialised, aligned memory that is freed when dropped.
pub(super) struct Block {
    memory: Segment,
    /// With the slack that aligning took. The slack is never touched, so it costs no memory.
    mapping: Option<Segment>,
}

impl Block {
    /// `len` is not zero.
    pub(super) fn new(len: usize) -> Option<Self> {
        if len < MAPPED_FROM {
            // SAFETY: the layout is not empty.
            let data = unsafe { alloc::alloc_zeroed(layout(len)) };
            return (!data.is_null()).then(|| Self { memory: Segment::host(data, len), mapping: None });
        }
        let slack = if len < HUGE_PAGE { 0 } else { HUGE_PAGE };
        let (mapped, access) = (len.checked_add(slack)?, libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the kernel picks the address.
        let start = unsafe {
            libc::mmap(ptr::null_mut(), mapped, access, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0)
        };
        if start == libc::MAP_FAILED {
            return None;
        }
        let mapping = Segment::host(start.cast(), mapped);
        let memory = mapping.slice(mapping.data.align_offset(slack.max(1)), len);
        if slack > 0 {
            // Page faults cost more than the copy. Where there are no huge pages, small ones do.
            // SAFETY: the advice changes no contents.
            unsafe { libc::madvise(memory.data.cast(), len, libc::MADV_HUGEPAGE) };
        }
        Some(Self { memory, mapping: Some(mapping) })
    }

    pub(super) fn memory(&self) -> Segment {
        self.memory
    }

    pub(super) fn is_mapped(&self) -> bool {
        self.mapping.is_some()
    }
}

fn layout(len: usize) -> Layout {
    Layout::from_size_align(len, ALIGNMENT).expect("only small blocks are on the heap")
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `new` made it in the same way.
        unsafe {
            match self.mapping {
                Some(mapping) => _ = libc::munmap(mapping.data.cast(), mapping.len),
                None => alloc::dealloc(self.memory.data, layout(self.memory.len)),
            }
        }
    }
}
