//! Tracks which epoch each reader of a stream is in, and drops the rest of an epoch that a new iterator
//! skips.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::arrival::Arrival;
use crate::stats::{Count, Counters};

/// The epoch of a reader that has not read yet.
const UNDECIDED: u64 = u64::MAX;

/// The stream and the epoch that one reader is in.
pub(crate) struct ReadPosition {
    /// How many times the stream had ended when the reader started.
    stream: u64,
    /// Changes under the inbox's lock.
    epoch: AtomicU64,
}

impl ReadPosition {
    /// Makes the next read the first of an epoch.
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
    /// While the rest of the previous epoch is being dropped, the number of elements dropped so far.
    dropped: Option<u64>,
    /// Whether the stream that is arriving has epochs. The queue says the same of the streams that have
    /// ended, but whose ends have not been read.
    arriving_has_epochs: bool,
    earlier_have_epochs: VecDeque<bool>,
}

impl Epochs {
    pub(crate) fn position(&self) -> ReadPosition {
        ReadPosition { stream: self.stream, epoch: AtomicU64::new(UNDECIDED) }
    }

    pub(crate) fn enable(&mut self) {
        self.arriving_has_epochs = true;
    }

    pub(crate) fn end_arrived(&mut self) {
        self.earlier_have_epochs.push_back(mem::take(&mut self.arriving_has_epochs));
    }

    /// Assigns a reader its epoch at its first read. Returns whether that cut the previous epoch short.
    ///
    /// This is not done when the reader is created, since frameworks create iterators that they never read.
    pub(crate) fn enter(&mut self, position: &ReadPosition) -> bool {
        if position.epoch.load(Relaxed) != UNDECIDED || self.has_stream_ended(position) {
            return false;
        }
        let skips = self.is_within_epoch();
        if skips {
            self.next_epoch();
            self.dropped = Some(0);
        }
        position.epoch.store(self.epoch, Relaxed);
        skips
    }

    pub(crate) fn has_stream_ended(&self, position: &ReadPosition) -> bool {
        position.stream != self.stream
    }

    pub(crate) fn is_current(&self, position: &ReadPosition) -> bool {
        !self.has_stream_ended(position) && [self.epoch, UNDECIDED].contains(&position.epoch.load(Relaxed))
    }

    /// Records an arrival that was taken from the inbox. Returns whether to deliver it to the reader.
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

    /// Counts and logs what a closing inbox drops of an epoch that was begun. No later iterator will.
    pub(crate) fn close<'a>(&mut self, unread: impl Iterator<Item = &'a Arrival>, counters: &Counters) {
        if self.is_within_epoch() {
            self.next_epoch();
            self.dropped = Some(0);
        }
        if let Some(dropped) = &mut self.dropped {
            let rest = unread.take_while(|it| !matches!(it, Arrival::EpochEnd | Arrival::End));
            let count = rest.filter(|it| matches!(it, Arrival::Message { .. })).count() as u64;
            *dropped += count;
            counters.add(Count::Dropped, count);
        }
        self.finish_dropping();
    }

    fn is_within_epoch(&self) -> bool {
        let has_epochs = self.earlier_have_epochs.front().copied().unwrap_or(self.arriving_has_epochs);
        has_epochs && self.is_begun
    }

    fn next_epoch(&mut self) {
        self.epoch += 1;
        self.is_begun = false;
    }

    /// Returns whether elements were being dropped.
    fn finish_dropping(&mut self) -> bool {
        let dropped = self.dropped.take();
        if let Some(count @ 1..) = dropped {
            tracing::warn!(
                "dropped {count} element(s) of an epoch, which the last iterator had left unread. Keras does \
                 that to an epoch that is longer than the first: if so, call fit once for each epoch"
            );
        }
        dropped.is_some()
    }
}
