//! A publisher's memory limit. A message counts against it from `send` until it has been transmitted.

use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use tfwire::api::sync::{Condvar, Mutex};
use tfwire::{Code, Error, Result};

use crate::stats::{Count, Counters};

/// What a message is charged beyond its bytes, so that tiny ones are bounded too.
const OVERHEAD: usize = 256;

pub(crate) struct Budget {
    cap: usize,
    counters: Arc<Counters>,
    state: Mutex<State>,
    released: Condvar,
}

#[derive(Default)]
struct State {
    held: usize,
    messages: usize,
    /// How many of those messages the caller is still filling. Nothing waits for them to be sent, because the
    /// waiting thread may be the one that fills them.
    filling: usize,
    is_closed: bool,
}

/// Gives its bytes back when dropped.
pub(crate) struct Reservation {
    budget: Arc<Budget>,
    len: usize,
    is_filling: bool,
}

impl Budget {
    pub(crate) fn new(cap: usize, counters: Arc<Counters>) -> Arc<Self> {
        Arc::new(Self { cap, counters, state: Mutex::default(), released: Condvar::new() })
    }

    /// Waits until `len` more bytes fit. A message that exceeds the limit is admitted once it is the only
    /// one.
    pub(crate) fn reserve(self: &Arc<Self>, len: usize, until: Instant) -> Result<Poll<Reservation>> {
        let len = len.saturating_add(OVERHEAD);
        let must_wait = |state: &mut State| {
            !state.is_closed && state.messages > state.filling && len > self.cap.saturating_sub(state.held)
        };
        let mut state = self.state.lock();
        if must_wait(&mut state) {
            let start = Instant::now();
            self.released.wait_while_until(&mut state, must_wait, until);
            self.counters.add_time(Count::BlockedNanos, start.elapsed());
        }
        if state.is_closed {
            return Err(closed());
        }
        if must_wait(&mut state) {
            return Ok(Poll::Pending);
        }
        state.held += len;
        state.messages += 1;
        Ok(Poll::Ready(Reservation { budget: self.clone(), len, is_filling: false }))
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        if self.state.lock().is_closed { Err(closed()) } else { Ok(()) }
    }

    /// Refuses further messages.
    pub(crate) fn close(&self) {
        self.state.lock().is_closed = true;
        self.released.notify_all();
    }

    /// Waits until every message has been sent, and returns how many remain.
    pub(crate) fn drain(&self, until: Instant) -> usize {
        let mut state = self.state.lock();
        self.released.wait_while_until(&mut state, |state| state.messages > state.filling, until);
        state.messages - state.filling
    }
}

impl Reservation {
    /// Marks the message as being filled by the caller, which may take any time.
    pub(crate) fn start_filling(&mut self) {
        self.is_filling = true;
        self.budget.state.lock().filling += 1;
        self.budget.released.notify_all();
    }

    /// Marks the message as filled. Fails if the publisher has closed meanwhile.
    pub(crate) fn commit(&mut self) -> Result<()> {
        let mut state = self.budget.state.lock();
        if state.is_closed {
            return Err(closed());
        }
        if self.is_filling {
            self.is_filling = false;
            state.filling -= 1;
        }
        Ok(())
    }

    pub(crate) fn belongs_to(&self, budget: &Arc<Budget>) -> bool {
        Arc::ptr_eq(&self.budget, budget)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut state = self.budget.state.lock();
        state.held -= self.len;
        state.messages -= 1;
        state.filling -= usize::from(self.is_filling);
        drop(state);
        self.budget.released.notify_all();
    }
}

fn closed() -> Error {
    Code::FailedPrecondition.because("the publisher is closed")
}
