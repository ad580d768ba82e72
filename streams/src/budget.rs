//! The memory of a publisher: its messages, from `send` until they have left.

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
    /// Those of the messages that the caller is still filling. Nothing waits for them: it may be their thread.
    open: usize,
    is_closed: bool,
}

/// Gives its bytes back when dropped.
pub(crate) struct Reservation {
    budget: Arc<Budget>,
    len: usize,
    is_open: bool,
}

impl Budget {
    pub(crate) fn new(cap: usize, counters: Arc<Counters>) -> Arc<Self> {
        Arc::new(Self { cap, counters, state: Mutex::default(), released: Condvar::new() })
    }

    /// Waits for room, or for all else to have left.
    pub(crate) fn reserve(self: &Arc<Self>, len: usize, until: Instant) -> Result<Poll<Reservation>> {
        let len = len.saturating_add(OVERHEAD);
        let must_wait = |state: &mut State| {
            !state.is_closed && state.messages > state.open && len > self.cap.saturating_sub(state.held)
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
        (state.held, state.messages) = (state.held + len, state.messages + 1);
        Ok(Poll::Ready(Reservation { budget: self.clone(), len, is_open: false }))
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        if self.state.lock().is_closed { Err(closed()) } else { Ok(()) }
    }

    /// Refuses further messages.
    pub(crate) fn close(&self) {
        self.state.lock().is_closed = true;
        self.released.notify_all();
    }

    /// Waits for every message to have left, and returns how many have not.
    pub(crate) fn drain(&self, until: Instant) -> usize {
        let mut state = self.state.lock();
        self.released.wait_while_until(&mut state, |state| state.messages > state.open, until);
        state.messages - state.open
    }
}

impl Reservation {
    /// Says that the caller will fill it, for as long as it likes.
    pub(crate) fn open(&mut self) {
        self.is_open = true;
        self.budget.state.lock().open += 1;
        self.budget.released.notify_all();
    }

    /// Says that it has been filled. It fails if the publisher has closed meanwhile.
    pub(crate) fn commit(&mut self) -> Result<()> {
        let mut state = self.budget.state.lock();
        if state.is_closed {
            return Err(closed());
        }
        state.open -= usize::from(std::mem::take(&mut self.is_open));
        Ok(())
    }

    pub(crate) fn is_of(&self, budget: &Arc<Budget>) -> bool {
        Arc::ptr_eq(&self.budget, budget)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut state = self.budget.state.lock();
        (state.held, state.messages) = (state.held - self.len, state.messages - 1);
        state.open -= usize::from(self.is_open);
        drop(state);
        self.budget.released.notify_all();
    }
}

fn closed() -> Error {
    Code::FailedPrecondition.because("the publisher is closed")
}
