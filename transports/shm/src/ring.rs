//! A ring of bytes with one producer and one consumer, in memory that another process can change.
//!
//! Each end keeps a private copy of its own index and validates the other's, so that a faulty peer can garble
//! the bytes but cannot move a copy out of bounds.

use tfwire_api::{ErrorKind, Result, Segment};

use crate::sync::{AtomicU32, AtomicU64, Ordering, copy_nonoverlapping, fence};

/// The most that is copied before the index is published, so that the two ends' copies overlap.
const STRIDE: usize = 128 << 10;

/// The index that one end publishes, on cache lines of its own. All zeros is the initial state.
#[derive(Default)]
#[repr(C, align(128))]
struct Index {
    /// The total of bytes that this end has copied.
    position: AtomicU64,
    /// Set while the other end sleeps until `position` changes.
    awaited: AtomicU32,
}

/// The shared state of a ring: the producer's head and the consumer's tail.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Indices {
    head: Index,
    tail: Index,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RingRole {
    Producer,
    Consumer,
}

/// The producer's or the consumer's end of a ring.
pub(crate) struct RingEnd {
    role: RingRole,
    indices: *const Indices,
    bytes: Segment,
    position: u64,
}

// SAFETY: the indices are atomics, and only this end uses its share of the bytes.
unsafe impl Send for RingEnd {}

impl RingEnd {
    /// # Safety
    /// `indices` and `bytes` outlive this end, and it is the only one of its role on them.
    pub(crate) unsafe fn new(role: RingRole, indices: *const Indices, bytes: Segment) -> Self {
        Self { role, indices, bytes, position: 0 }
    }

    /// This end's index, and the other's.
    fn indices(&self) -> (&Index, &Index) {
        // SAFETY: promised to `new`.
        let Indices { head, tail } = unsafe { &*self.indices };
        if self.role == RingRole::Producer { (head, tail) } else { (tail, head) }
    }

    /// The room to write, or the bytes to read.
    fn available(&self) -> Result<usize> {
        let lead = if self.role == RingRole::Producer { self.bytes.len as u64 } else { 0 };
        let available =
            self.indices().1.position.load(Ordering::Acquire).wrapping_add(lead).wrapping_sub(self.position);
        if available > self.bytes.len as u64 {
            return Err(ErrorKind::Broken.because("the peer has damaged the shared ring"));
        }
        Ok(available as usize)
    }

    /// Copies between the ring and a prefix of `segments`, and returns its length.
    ///
    /// # Safety
    /// The segments are host memory: readable for a producer, writable for a consumer.
    pub(crate) unsafe fn copy(&mut self, segments: &[Segment]) -> Result<usize> {
        let (max_len, mut copied) = (self.available()?.min(STRIDE), 0);
        for segment in segments {
            let mut done = 0;
            while done < segment.len && copied < max_len {
                let at = (self.position % self.bytes.len as u64) as usize;
                let len = (segment.len - done).min(max_len - copied).min(self.bytes.len - at);
                let (ours, ring) = (segment.slice(done, len).data, self.bytes.slice(at, len).data);
                let (from, to) = if self.role == RingRole::Producer { (ours, ring) } else { (ring, ours) };
                // SAFETY: `slice` checked both ranges, and the other end does not touch this part of the
                // ring.
                unsafe { copy_nonoverlapping(from, to, len) };
                done += len;
                copied += len;
                self.position += len as u64;
            }
        }
        if copied > 0 {
            self.indices().0.position.store(self.position, Ordering::Release);
        }
        Ok(copied)
    }

    /// To be called after a copy. Returns whether the other end sleeps and must be woken, and clears its
    /// request.
    pub(crate) fn take_wake_request(&self) -> bool {
        // With the fence in `may_sleep`: either it sees our position, or we see its flag.
        fence(Ordering::SeqCst);
        let awaited = &self.indices().0.awaited;
        awaited.load(Ordering::Relaxed) != 0 && awaited.swap(0, Ordering::Relaxed) != 0
    }

    /// Asks to be woken when the other end's index moves, and returns whether there is still nothing to copy.
    pub(crate) fn may_sleep(&self) -> Result<bool> {
        self.indices().1.awaited.store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        Ok(self.available()? == 0)
    }
}
