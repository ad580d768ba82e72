//! An allocator that runs out of memory when a test says so, for that test's thread alone.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

const LARGE: usize = 16 << 10;

thread_local! {
    static LARGE_ONES_LEFT: Cell<Option<usize>> = const { Cell::new(None) };
}

struct Limited;

#[global_allocator]
static ALLOCATOR: Limited = Limited;

// SAFETY: it is the system's allocator, except that it may return null.
unsafe impl GlobalAlloc for Limited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        match LARGE_ONES_LEFT.get() {
            Some(0) if layout.size() >= LARGE => return std::ptr::null_mut(),
            Some(left) if layout.size() >= LARGE => LARGE_ONES_LEFT.set(Some(left - 1)),
            _ => {}
        }
        // SAFETY: by the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: by the caller, and `alloc` had it from there.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Calls `work`, in which every large allocation after the first `allowed` fails.
pub(crate) fn failing_after<T>(allowed: usize, work: impl FnOnce() -> T) -> T {
    LARGE_ONES_LEFT.set(Some(allowed));
    let result = work();
    LARGE_ONES_LEFT.set(None);
    result
}
