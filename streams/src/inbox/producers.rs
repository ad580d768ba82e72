//! Counts the producers of one reader on `wire://`, to decide when an epoch ends and when the stream does.

use std::mem;

/// `T` is the request on which a producer waits once it has ended its epoch.
pub(crate) struct Producers<T> {
    live: usize,
    /// The producers that have closed, or were lost and are skipped, since the stream last ended.
    finished: usize,
    /// The live ones that have ended the current epoch.
    waiting: Vec<T>,
    /// Whether any producer has ended the current epoch, even one that has left since.
    is_ending_epoch: bool,
    /// With equal shares, how many elements of the current epoch the producers have assigned to readers.
    turns: u64,
}

impl<T> Default for Producers<T> {
    fn default() -> Self {
        Self { live: 0, finished: 0, waiting: Vec::new(), is_ending_epoch: false, turns: 0 }
    }
}

impl<T> Producers<T> {
    /// A producer belongs to the current epoch from the time that it connects.
    pub(crate) fn join(&mut self) {
        self.live += 1;
    }

    pub(crate) fn end_epoch(&mut self, waiter: T) {
        self.waiting.push(waiter);
        self.is_ending_epoch = true;
    }

    /// A producer that has not finished counts as missing until another takes its place.
    pub(crate) fn leave(&mut self, is_its_waiter: impl Fn(&T) -> bool, has_finished: bool) {
        self.live -= 1;
        self.finished += usize::from(has_finished);
        self.waiting.retain(|waiter| !is_its_waiter(waiter));
    }

    /// How many of the `expected` are neither connected nor finished.
    pub(crate) fn missing(&self, expected: usize) -> usize {
        expected.saturating_sub(self.live + self.finished)
    }

    /// Reserves `count` consecutive round-robin turns, and returns the number of the first.
    pub(crate) fn take_turns(&mut self, count: u64) -> u64 {
        let first = self.turns;
        self.turns = first.wrapping_add(count);
        first
    }

    /// If the epoch has just ended, the producers that may now start the next.
    pub(crate) fn take_ended_epoch(&mut self, expected: usize) -> Option<Vec<T>> {
        if !self.is_ending_epoch || self.waiting.len() < self.live || self.missing(expected) > 0 {
            return None;
        }
        self.is_ending_epoch = false;
        self.turns = 0;
        Some(mem::take(&mut self.waiting))
    }

    /// Whether the stream has just ended. Further producers make a new one.
    pub(crate) fn take_end(&mut self, expected: usize) -> bool {
        let has_ended = self.live == 0 && self.finished >= expected.max(1);
        if has_ended {
            *self = Self::default();
        }
        has_ended
    }
}
