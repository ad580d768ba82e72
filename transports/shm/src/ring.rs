//! A ring of bytes with one writer and one reader, in memory that another process can change.
//!
//! Each half keeps its own position to itself and checks the other's, so that a faulty peer can
//! garble the bytes but cannot move a copy out of bounds.

use tfwire_api::{ErrorKind, Result, Segment};

use crate::sync::{AtomicU32, AtomicU64, Ordering, copy_nonoverlapping, fence};

/// The most that is copied before the other half hears of it, so that the two copies overlap.
const STRIDE: usize = 128 << 10;

/// What one half publishes, on cache lines of its own. All zeros is the starting state.
#[derive(Default)]
#[repr(C, align(128))]
struct Mark {
    /// The bytes that this half has ever moved.
    position: AtomicU64,
    /// Set while the other half sleeps until `position` changes.
    awaited: AtomicU32,
}

/// The shared state of a ring.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Marks {
    written: Mark,
    read: Mark,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Writer,
    Reader,
}

/// One half of a ring.
pub(crate) struct Half {
    role: Role,
    marks: *const Marks,
    bytes: Segment,
    position: u64,
}

// SAFETY: the marks are atomics, and this half alone uses its share of the bytes.
unsafe impl Send for Half {}

impl Half {
    /// # Safety
    /// `marks` and `bytes` outlive the half, and it is the only one of its role on them.
    pub(crate) unsafe fn new(role: Role, marks: *const Marks, bytes: Segment) -> Self {
        Self { role, marks, bytes, position: 0 }
    }

    /// This half's mark, and the other's.
    fn marks(&self) -> (&Mark, &Mark) {
        // SAFETY: promised to `new`.
        let Marks { written, read } = unsafe { &*self.marks };
        if self.role == Role::Writer { (written, read) } else { (read, written) }
    }

    /// The room to write, or the bytes to read.
    fn available(&self) -> Result<usize> {
        let lead = if self.role == Role::Writer { self.bytes.len as u64 } else { 0 };
        let available =
            self.marks().1.position.load(Ordering::Acquire).wrapping_add(lead).wrapping_sub(self.position);
        if available > self.bytes.len as u64 {
            return Err(ErrorKind::Broken.because("the peer has damaged the shared ring"));
        }
        Ok(available as usize)
    }

    /// Copies between the ring and a prefix of `segments`, and returns its length.
    ///
    /// # Safety
    /// The segments are host memory: readable for a writer, writable for a reader.
    pub(crate) unsafe fn copy(&mut self, segments: &[Segment]) -> Result<usize> {
        let (most, mut copied) = (self.available()?.min(STRIDE), 0);
        for segment in segments {
            let mut done = 0;
            while done < segment.len && copied < most {
                let at = (self.position % self.bytes.len as u64) as usize;
                let len = (segment.len - done).min(most - copied).min(self.bytes.len - at);
                let (ours, ring) = (segment.slice(done, len).data, self.bytes.slice(at, len).data);
                let (from, to) = if self.role == Role::Writer { (ours, ring) } else { (ring, ours) };
                // SAFETY: `slice` checked both ranges, and the other half keeps off this one.
                unsafe { copy_nonoverlapping(from, to, len) };
                (done, copied, self.position) = (done + len, copied + len, self.position + len as u64);
            }
        }
        if copied > 0 {
            self.marks().0.position.store(self.position, Ordering::Release);
        }
        Ok(copied)
    }

    /// After a copy: whether the other half sleeps and must be woken. It says so once.
    pub(crate) fn takes_sleeper(&self) -> bool {
        // With the fence in `may_sleep`: either it sees our position, or we see its flag.
        fence(Ordering::SeqCst);
        let awaited = &self.marks().0.awaited;
        awaited.load(Ordering::Relaxed) != 0 && awaited.swap(0, Ordering::Relaxed) != 0
    }

    /// Asks to be woken when the other half moves, and says whether there is still nothing to copy.
    pub(crate) fn may_sleep(&self) -> Result<bool> {
        self.marks().1.awaited.store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        Ok(self.available()? == 0)
    }
}
