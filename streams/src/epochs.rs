//! Where the readers of a stream are: in which epoch, and what a new iterator skips.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::inbox::Arrival;
use crate::stats::{Count, Counters};

/// The epoch of a cursor that has yet to read.
const UNDECIDED: u64 = u64::MAX;

/// One reader's place.
pub(crate) struct Cursor {
    /// How many times the stream had ended when it started.
    stream: u64,
    /// It changes under the inbox's lock.
    epoch: AtomicU64,
}

impl Cursor {
    /// Has its next read be the first of an epoch.
    pub(crate) fn rewind(&self) {
        self.epoch.store(UNDECIDED, Relaxed);
    }
}

#[derive(Default)]
pub(crate) struct Epochs {
    /// How many ends of the stream have been read.
    stream: u64,
    epoch: u64,
    /// Whether any element of `epoch` has been read.
    is_begun: bool,
    /// While the rest of the epoch before is being dropped, how many elements have been.
    dropped: Option<u64>,
    /// Whether the stream that is arriving has epochs, and the same for those whose ends are yet to be read.
    arriving_has_epochs: bool,
    earlier_have_epochs: VecDeque<bool>,
}

impl Epochs {
    pub(crate) fn cursor(&self) -> Cursor {
        Cursor { stream: self.stream, epoch: AtomicU64::new(UNDECIDED) }
    }

    pub(crate) fn expect(&mut self) {
        self.arriving_has_epochs = true;
    }

    pub(crate) fn end_arrived(&mut self) {
        self.earlier_have_epochs.push_back(mem::take(&mut self.arriving_has_epochs));
    }

    /// Gives a cursor its epoch at its first read, and says whether that has ended the one before.
    ///
    /// Not when it is made, since frameworks make iterators that they never read.
    pub(crate) fn enter(&mut self, cursor: &Cursor) -> bool {
        if cursor.epoch.load(Relaxed) != UNDECIDED || self.has_stream_ended(cursor) {
            return false;
        }
        let has_epochs = self.earlier_have_epochs.front().copied().unwrap_or(self.arriving_has_epochs);
        let skips = has_epochs && self.is_begun;
        if skips {
            self.next_epoch();
            self.dropped = Some(0);
        }
        cursor.epoch.store(self.epoch, Relaxed);
        skips
    }

    pub(crate) fn has_stream_ended(&self, cursor: &Cursor) -> bool {
        cursor.stream != self.stream
    }

    pub(crate) fn is_current(&self, cursor: &Cursor) -> bool {
        !self.has_stream_ended(cursor) && [self.epoch, UNDECIDED].contains(&cursor.epoch.load(Relaxed))
    }

    /// Notes what has been taken from the inbox, and says whether the reader gets it.
    pub(crate) fn read(&mut self, arrival: &Arrival, counters: &Counters) -> bool {
        match (arrival, &mut self.dropped) {
            (Arrival::Lost(_), _) => {}
            (Arrival::Message { .. }, None) => self.is_begun = true,
            (Arrival::Message { .. }, Some(dropped)) => {
                *dropped += 1;
                counters.add(Count::Dropped, 1);
                return false;
            }
            (Arrival::EpochEnd, _) => {
                counters.add(Count::Epochs, 1);
                if self.finish_dropping() {
                    return false;
                }
                self.next_epoch();
            }
            (Arrival::End, _) => {
                self.finish_dropping();
                self.next_epoch();
                self.earlier_have_epochs.pop_front();
                self.stream += 1;
            }
        }
        true
    }

    fn next_epoch(&mut self) {
        self.epoch += 1;
        self.is_begun = false;
    }

    /// Says whether any dropping was under way.
    fn finish_dropping(&mut self) -> bool {
        let dropped = self.dropped.take();
        if let Some(count @ 1..) = dropped {
            tracing::warn!("dropped {count} element(s) of an epoch, which the last iterator had left unread");
        }
        dropped.is_some()
    }
}
