//! Waiting in slices, between which the caller can run signal handlers or give up.

use std::task::Poll;
use std::time::{Duration, Instant};

use tfwire::{Code, Result};

const SLICE: Duration = Duration::from_millis(50);

/// The state of one wait, which may span several calls.
///
/// A call that takes it blocks for at most 50 ms. If the call returns [`Poll::Pending`] it has had no effect:
/// call it again with the same `Wait` to go on waiting, or give up.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wait {
    /// After this long the call fails with [`Code::DeadlineExceeded`].
    pub timeout: Option<Duration>,
    /// The time so far.
    pub waited: Duration,
}

/// Repeats a call that takes a [`Wait`] until it is ready.
pub fn wait<T>(timeout: Option<Duration>, mut call: impl FnMut(&mut Wait) -> Result<Poll<T>>) -> Result<T> {
    let mut wait = Wait { timeout, waited: Duration::ZERO };
    loop {
        if let Poll::Ready(value) = call(&mut wait)? {
            return Ok(value);
        }
    }
}

impl Wait {
    /// Runs `attempt`, which must give up at the time that it is passed. `describe_wait` words a timeout or a
    /// warning.
    pub(crate) fn slice<T>(
        &mut self,
        warn_after: Duration,
        attempt: impl FnOnce(Instant) -> Result<Poll<T>>,
        describe_wait: impl FnOnce(&str) -> String,
    ) -> Result<Poll<T>> {
        let (start, before) = (Instant::now(), self.waited);
        let left = self.timeout.map_or(SLICE, |timeout| timeout.saturating_sub(before).min(SLICE));
        if let ready @ Poll::Ready(_) = attempt(start + left)? {
            return Ok(ready);
        }
        self.waited = before.saturating_add(start.elapsed());
        if let Some(timeout) = self.timeout.filter(|&timeout| self.waited >= timeout) {
            return Err(Code::DeadlineExceeded
                .because(describe_wait(&format!("within the timeout of {}s", timeout.as_secs_f32()))));
        }
        if before < warn_after && warn_after <= self.waited {
            tracing::warn!("{}; still waiting", describe_wait(&format!("for {warn_after:?}")));
        }
        Ok(Poll::Pending)
    }
}
