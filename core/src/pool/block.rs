//! Memory from the system.

use std::alloc::{self, Layout};
use std::ptr;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use tfwire_api::Segment;

use super::ALIGNMENT;

const HUGE_PAGE: usize = 2 << 20;
/// From this size on a block is a mapping of its own, which the system gets back when it is freed.
const MAPPED_FROM: usize = 128 << 10;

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
        let (mapped, access) = (len.checked_add(slack)?, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks the address.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), mapped, access, MapFlags::PRIVATE) }.ok()?;
        let mapping = Segment::host(start.cast(), mapped);
        let memory = mapping.slice(mapping.data.align_offset(slack.max(1)), len);
        if slack > 0 {
            // Page faults cost more than the copy. Where there are no huge pages, small ones do.
            // SAFETY: the advice changes no contents.
            let _ = unsafe { mm::madvise(memory.data.cast(), len, Advice::LinuxHugepage) };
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
                Some(mapping) => _ = mm::munmap(mapping.data.cast(), mapping.len),
                None => alloc::dealloc(self.memory.data, layout(self.memory.len)),
            }
        }
    }
}
