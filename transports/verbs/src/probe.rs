//! When to repeat the read that proves a rail, and when to give up.
//!
//! The first attempt is often lost, as the peer has yet to connect. The device's own retries are no
//! guide: by the settings and the driver, they take microseconds, seconds, or for ever.

use std::time::{Duration, Instant};

/// The bytes that a probe reads: the largest packet there is, since a switch may drop only those.
pub(crate) const PROBE: usize = 4096;

const SHORTEST_WAIT: Duration = Duration::from_millis(20);
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// The first attempt that starts later than this is the last.
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub(crate) struct Attempt {
    first_start: Instant,
    start: Instant,
    deadline: Instant,
}

impl Attempt {
    pub(crate) fn first(now: Instant) -> Self {
        Self { first_start: now, start: now, deadline: now + TIMEOUT }
    }

    /// Each attempt gets as long as all before it took.
    pub(crate) fn is_overdue(&self, now: Instant) -> bool {
        now - self.start >= (self.start - self.first_start).clamp(SHORTEST_WAIT, LONGEST_WAIT)
    }

    /// Has the timeout count from `now`.
    pub(crate) fn extend(&mut self, now: Instant) {
        self.deadline = now + TIMEOUT;
    }

    /// The attempt that follows the failure of this one.
    pub(crate) fn next(self, now: Instant) -> Option<Self> {
        (self.start <= self.deadline).then_some(Self { start: now, ..self })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_is_met_with_a_few_attempts_over_three_seconds() {
        let origin = Instant::now();
        let (mut attempt, mut ends) = (Some(Attempt::first(origin)), Vec::new());
        for millis in 0..10_000 {
            let now = origin + Duration::from_millis(millis);
            if let Some(overdue) = attempt.filter(|attempt| attempt.is_overdue(now)) {
                ends.push(millis);
                attempt = overdue.next(now);
            }
        }
        assert_eq!(ends, [20, 40, 80, 160, 320, 640, 1280, 2280, 3280]);
    }

    #[test]
    fn a_process_that_was_stopped_tries_once_more() {
        let origin = Instant::now();
        let resumed = origin + Duration::from_secs(3600);
        let last = Attempt::first(origin).next(resumed).unwrap();
        assert!(!last.is_overdue(resumed + LONGEST_WAIT / 2) && last.next(resumed).is_none());
    }
}
