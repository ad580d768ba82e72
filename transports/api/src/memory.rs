use std::{fmt, ptr};

use arrayvec::ArrayVec;

/// The most segments that one message is gathered from or scattered to.
pub const MAX_SEGMENTS: usize = 8;

/// Where memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum MemoryKind {
    /// Ordinary memory, which the CPU can read.
    Host = 0,
    /// An NVIDIA GPU's.
    Cuda = 1,
    /// An NEC Vector Engine's.
    Ve = 2,
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Host => "host",
            Self::Cuda => "CUDA",
            Self::Ve => "VE",
        })
    }
}

/// A set of [`MemoryKind`]s: a bit for each, by its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct MemoryKinds(u32);

impl MemoryKinds {
    /// The empty set.
    pub const NONE: Self = Self(0);
    /// Host memory alone.
    pub const HOST: Self = Self::NONE.with(MemoryKind::Host);

    /// This set and `kind`.
    pub const fn with(self, kind: MemoryKind) -> Self {
        Self(self.0 | 1 << kind as u32)
    }

    /// Whether `kind` is in the set.
    pub const fn contains(self, kind: MemoryKind) -> bool {
        self.0 & 1 << kind as u32 != 0
    }
}

/// A range of addresses. It owns nothing: the call that takes it says how long it must stay valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Segment {
    /// The first byte.
    pub data: *mut u8,
    /// The length in bytes.
    pub len: usize,
    /// The address space that `data` points into.
    pub kind: MemoryKind,
}

// SAFETY: a segment is only an address and a length; every access through it is unsafe.
unsafe impl Send for Segment {}
// SAFETY: as for `Send`.
unsafe impl Sync for Segment {}

impl Segment {
    /// A range of host memory.
    pub const fn host(data: *mut u8, len: usize) -> Self {
        Self { data, len, kind: MemoryKind::Host }
    }

    /// The `len` bytes at `offset`.
    ///
    /// # Panics
    /// If they do not lie inside this segment.
    pub fn slice(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "slice outside its segment");
        Self { data: self.data.wrapping_add(offset), len, ..self }
    }

    /// Its bytes.
    ///
    /// # Safety
    /// It is empty, or is host memory that stays readable and unchanged for `'a`.
    pub unsafe fn as_bytes<'a>(self) -> &'a [u8] {
        if self.len == 0 {
            return &[];
        }
        // SAFETY: by the caller.
        unsafe { std::slice::from_raw_parts(self.data, self.len) }
    }
}

impl From<&[u8]> for Segment {
    /// A segment that may only be read.
    fn from(bytes: &[u8]) -> Self {
        Self::host(bytes.as_ptr().cast_mut(), bytes.len())
    }
}

impl From<&mut [u8]> for Segment {
    fn from(bytes: &mut [u8]) -> Self {
        Self::host(bytes.as_mut_ptr(), bytes.len())
    }
}

/// The part of a posted message that has yet to be moved: a cursor over its segments.
#[derive(Clone, Debug, Default)]
pub struct Segments(ArrayVec<Segment, MAX_SEGMENTS>);

impl Segments {
    /// A cursor at the start of `segments`.
    ///
    /// # Panics
    /// If there are more than [`MAX_SEGMENTS`], which the core never posts.
    pub fn new(segments: &[Segment]) -> Self {
        Self(segments.iter().copied().filter(|segment| segment.len > 0).collect())
    }

    /// The segments ahead, none of them empty.
    pub fn as_slice(&self) -> &[Segment] {
        &self.0
    }

    /// The bytes ahead.
    pub fn len(&self) -> usize {
        self.0.iter().map(|segment| segment.len).sum()
    }

    /// Whether the cursor is at the end.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Drops all but the next `len` bytes.
    pub fn truncate(&mut self, mut len: usize) {
        self.0.retain(|segment| {
            segment.len = segment.len.min(len);
            len -= segment.len;
            segment.len > 0
        });
    }

    /// Steps over the next contiguous run of at most `most` bytes, and returns it.
    pub fn take(&mut self, most: usize) -> Option<Segment> {
        let first = self.0.first_mut().filter(|_| most > 0)?;
        let taken = first.slice(0, most.min(first.len));
        *first = first.slice(taken.len, first.len - taken.len);
        if first.len == 0 {
            self.0.remove(0);
        }
        Some(taken)
    }

    /// Steps over at most `most` bytes, and returns how many.
    pub fn advance(&mut self, most: usize) -> usize {
        self.walk(most, |_, _| {})
    }

    /// Copies as much of `source` as fits to the bytes ahead, steps over them, and returns how many.
    ///
    /// # Safety
    /// The segments are writable host memory that does not overlap `source`.
    pub unsafe fn fill_from(&mut self, source: &[u8]) -> usize {
        self.walk(source.len(), |at, run| {
            // SAFETY: `walk` stays within `source.len()`; the caller vouches for the run.
            unsafe { ptr::copy_nonoverlapping(source.as_ptr().add(at), run.data, run.len) }
        })
    }

    /// Copies as many of the bytes ahead as fit to `target`, steps over them, and returns how many.
    ///
    /// # Safety
    /// The segments are readable host memory that does not overlap `target`.
    pub unsafe fn drain_to(&mut self, target: &mut [u8]) -> usize {
        self.walk(target.len(), |at, run| {
            // SAFETY: `walk` stays within `target.len()`; the caller vouches for the run.
            unsafe { ptr::copy_nonoverlapping(run.data, target.as_mut_ptr().add(at), run.len) }
        })
    }

    fn walk(&mut self, most: usize, mut on_run: impl FnMut(usize, Segment)) -> usize {
        let mut walked = 0;
        while let Some(run) = self.take(most - walked) {
            on_run(walked, run);
            walked += run.len;
        }
        walked
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cursor_crosses_segments_and_skips_empty_ones() {
        let (mut first, mut second) = ([0; 2], [0; 4]);
        let empty = Segment::host(ptr::null_mut(), 0);
        let mut cursor = Segments::new(&[first.as_mut_slice().into(), empty, second.as_mut_slice().into()]);
        cursor.truncate(5);
        assert_eq!(cursor.advance(1), 1);
        // SAFETY: both arrays outlive the cursor.
        assert_eq!(unsafe { cursor.fill_from(&[1, 2, 3, 4, 5, 6]) }, 4);
        assert!(cursor.is_empty());
        assert_eq!((first, second), ([0, 1], [2, 3, 4, 0]));
    }
}
