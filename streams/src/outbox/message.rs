//! A message that a publisher has written, and the memory that holds it.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use bytes::Bytes;
use tfwire::Buffer;
use tfwire::api::Segment;

use super::budget::Reservation;
use crate::shared::Slot;

pub(crate) enum MessageMemory {
    Private(Buffer),
    /// Memory that one reader has mapped.
    Shared(Slot),
}

impl MessageMemory {
    fn segment(&self) -> Segment {
        match self {
            Self::Private(buffer) => buffer.segment(),
            Self::Shared(slot) => slot.segment(),
        }
    }
}

impl AsMut<[u8]> for MessageMemory {
    fn as_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Private(buffer) => buffer,
            Self::Shared(slot) => slot.as_mut(),
        }
    }
}

/// A message that has been written, for a sink to pass on. It counts against the publisher's buffer.
pub(crate) struct Outgoing {
    pub(crate) memory: Arc<MessageMemory>,
    pub(crate) frames: Vec<Range<usize>>,
    /// The reader on `wire://` that it is meant for, if that was decided before it was written.
    pub(crate) reader: Option<u64>,
    pub(crate) reservation: Reservation,
}

impl Outgoing {
    pub(crate) fn len(&self) -> usize {
        self.memory.segment().len
    }

    pub(crate) fn into_frames(mut self) -> Vec<Bytes> {
        let frames = std::mem::take(&mut self.frames);
        let whole = Bytes::from_owner(self);
        frames.into_iter().map(|range| whole.slice(range)).collect()
    }
}

impl AsRef<[u8]> for Outgoing {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: it is only read once it has been committed, and from then on nothing writes it.
        unsafe { slice::from_raw_parts(self.memory.segment().data, self.len()) }
    }
}

/// An element whose arrays are being filled in place; see [`Publisher::reserve`](crate::Publisher::reserve).
///
/// Dropping it before it is committed sends nothing. Its memory stays valid until it is dropped.
pub struct Reserved {
    pub(crate) memory: Arc<MessageMemory>,
    /// Where each array's items are, in the order in which they were given.
    pub(crate) items: Vec<Range<usize>>,
    /// `None` once it is committed or abandoned.
    pub(crate) outgoing: Option<Outgoing>,
}

impl Reserved {
    /// The items of one array, row by row. They start out with arbitrary contents. `None` after the commit.
    pub fn items(&mut self, index: usize) -> Option<&mut [u8]> {
        let range = self.items.get(index).filter(|_| self.outgoing.is_some())?;
        let items = self.memory.segment().slice(range.start, range.len());
        // SAFETY: until the commit only this has the memory, and the slice borrows it.
        Some(unsafe { slice::from_raw_parts_mut(items.data, items.len) })
    }

    /// Gives its room in the publisher's buffer back, without sending it.
    pub fn abandon(&mut self) {
        self.outgoing = None;
    }
}
