use std::cell::Cell;
use std::time::{Duration, Instant};
use std::{io, thread};

use tfwire::{Code, Result};

pub(super) const RETRY: Duration = Duration::from_millis(50);
/// A name server remembers that a name is unknown, so asking it often gains nothing.
const SLOWEST_RETRY: Duration = Duration::from_millis(500);
const FIRST_REMINDER: Duration = Duration::from_secs(3);
const REMINDERS: Duration = Duration::from_secs(20);

/// A wait that says what it is for from time to time, and at last fails with that.
#[derive(Clone)]
pub(super) struct Deadline {
    start: Instant,
    limit: Duration,
    reminders: Cell<u32>,
}

impl Deadline {
    pub(super) fn new(limit: Duration) -> Self {
        Self { start: Instant::now(), limit, reminders: Cell::new(0) }
    }

    /// One that gives no reminders.
    pub(super) fn silent(limit: Duration) -> Self {
        Self { reminders: Cell::new(u32::MAX), ..Self::new(limit) }
    }

    pub(super) fn extended_by(&self, time: Duration) -> Self {
        Self { limit: self.limit + time, ..self.clone() }
    }

    pub(super) fn check(&self, awaited: impl FnOnce() -> String) -> Result<()> {
        let waited = self.start.elapsed();
        if waited >= self.limit {
            let problem = format!("gave up after {:?} (TFWIRE_INIT_TIMEOUT) on {}", self.limit, awaited());
            return Err(Code::DeadlineExceeded.because(problem));
        }
        if waited >= FIRST_REMINDER + REMINDERS * self.reminders.get() {
            self.reminders.update(|count| count + 1);
            tracing::warn!("waiting for {}", awaited());
        }
        Ok(())
    }

    pub(super) fn retry<T>(&self, awaited: &str, mut attempt: impl FnMut() -> io::Result<T>) -> Result<T> {
        let mut pause = RETRY;
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(cause) => self.check(|| format!("{awaited}: {cause}"))?,
            }
            thread::sleep(pause);
            pause = SLOWEST_RETRY.min(2 * pause);
        }
    }
}
