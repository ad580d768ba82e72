//! A reader's queue of messages and its memory limit. A message counts against the limit from before its
//! first byte arrives until it is read.
//!
//! A connection claims room before it allocates, and a ZeroMQ connection claims again for each frame. Claims
//! are served oldest first. The limit is exceeded only by one message, when all the room is held by claims
//! that wait.

mod arrival;
mod epochs;
mod producers;

use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::mem;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tfwire::api::sync::{Condvar, Mutex, MutexGuard};
use tfwire::{Code, Error, Peer, Request, Result};

pub(crate) use self::arrival::Arrival;
use self::epochs::Epochs;
pub(crate) use self::epochs::ReadPosition;
use self::producers::Producers;
use crate::stats::{Count, Counters};

/// How often a connection that waits for room is woken to attend to its peer.
const WAIT_SLICE: Duration = Duration::from_millis(25);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Limits {
    pub(crate) bytes: usize,
    pub(crate) messages: usize,
    pub(crate) message_bytes: usize,
    /// How many producers must close to end the stream.
    pub(crate) producers: usize,
    /// Whether a lost producer counts as closed.
    pub(crate) skips_lost: bool,
}

pub(crate) struct Inbox {
    /// Random, and so different from any other reader's.
    pub(crate) id: u64,
    pub(crate) counters: Counters,
    state: Mutex<State>,
    arrived: Condvar,
    room: Condvar,
}

#[derive(Default)]
struct State {
    limits: Limits,
    /// Each message with the bytes that it has claimed.
    queue: VecDeque<(Arrival, usize)>,
    /// The bytes in all claims. `messages` is their number.
    held: usize,
    messages: usize,
    /// Set at the limit on messages and cleared when half are read, so that not every read wakes a thread.
    is_throttled: bool,
    /// The claims that wait, by age, each with the bytes that it holds already, if it has been admitted
    /// before.
    waiting: BTreeMap<u64, Option<usize>>,
    claims_made: u64,
    producers: Producers<Request>,
    epochs: Epochs,
    is_closed: bool,
}

/// Room for one message, which is given back unless it is [delivered](Self::deliver).
pub(crate) struct Claim {
    inbox: Arc<Inbox>,
    age: u64,
    /// `None` until it has been admitted.
    len: Option<usize>,
}

impl Default for Inbox {
    fn default() -> Self {
        let (counters, state, arrived, room) = Default::default();
        Self { id: RandomState::new().hash_one(std::process::id()), counters, state, arrived, room }
    }
}

impl Inbox {
    pub(crate) fn set_limits(&self, limits: Limits) {
        self.state.lock().limits = limits;
        self.room.notify_all();
    }

    pub(crate) fn limits(&self) -> Limits {
        self.state.lock().limits
    }

    /// The position of a reader that starts now.
    pub(crate) fn position(&self) -> ReadPosition {
        self.state.lock().epochs.position()
    }

    pub(crate) fn has_ended(&self, position: &ReadPosition) -> bool {
        self.state.lock().epochs.has_stream_ended(position)
    }

    /// Waits for room. It fails once the inbox is closed, which is the only way to end the wait.
    ///
    /// `while_waiting` is called when a wait begins, and then every few milliseconds.
    pub(crate) fn claim(self: &Arc<Self>, len: usize, while_waiting: impl FnMut()) -> Result<Claim> {
        let mut state = self.state.lock();
        state.claims_made += 1;
        let mut claim = Claim { inbox: self.clone(), age: state.claims_made, len: None };
        claim.len = Some(self.admit(state, &claim, len, while_waiting)?);
        Ok(claim)
    }

    /// Waits until `more` bytes fit, and returns the claim's new total.
    fn admit(
        &self,
        mut state: MutexGuard<'_, State>,
        claim: &Claim,
        more: usize,
        mut while_waiting: impl FnMut(),
    ) -> Result<usize> {
        state.waiting.insert(claim.age, claim.len);
        if !state.admits(claim, more) {
            // An older claim may have been waiting for this one to finish.
            self.wake_waiting_claims(&state);
            let must_wait = |state: &mut State| !state.is_closed && !state.admits(claim, more);
            while must_wait(&mut state) {
                MutexGuard::unlocked(&mut state, &mut while_waiting);
                self.room.wait_while_for(&mut state, must_wait, WAIT_SLICE);
            }
        }
        state.waiting.remove(&claim.age);
        if state.is_closed {
            return Err(closed());
        }
        state.held += more;
        if claim.len.is_none() {
            state.messages += 1;
        }
        if state.messages >= state.limits.messages {
            state.is_throttled = true;
        }
        self.wake_waiting_claims(&state);
        Ok(claim.len.unwrap_or(0) + more)
    }

    fn release(&self, state: &mut State, len: usize) {
        state.held -= len;
        state.messages -= 1;
        if state.messages <= state.limits.messages / 2 {
            state.is_throttled = false;
        }
        self.wake_waiting_claims(state);
    }

    fn wake_waiting_claims(&self, state: &State) {
        if state.waiting.first_key_value().is_some_and(|(_, held)| held.is_some() || !state.is_throttled) {
            self.room.notify_all();
        }
    }

    fn push(&self, mut state: MutexGuard<'_, State>, arrival: Arrival, len: usize) {
        if !state.is_closed {
            state.queue.push_back((arrival, len));
            drop(state);
            self.arrived.notify_one();
        }
    }

    pub(crate) fn producer_joined(&self) {
        self.state.lock().producers.join();
    }

    pub(crate) fn expect_epochs(&self) {
        self.state.lock().epochs.enable();
    }

    /// If some but not all of the expected producers have connected: how many are missing, and how many are
    /// expected.
    pub(crate) fn missing_producers(&self) -> Option<(usize, usize)> {
        let state = self.state.lock();
        let (missing, expected) = (state.producers.missing(state.limits.producers), state.limits.producers);
        (0 < missing && missing < expected && expected < usize::MAX).then_some((missing, expected))
    }

    pub(crate) fn take_turns(&self, count: u64) -> u64 {
        self.state.lock().producers.take_turns(count)
    }

    /// To be called after the producer's last message of the epoch. The request is answered when the next
    /// epoch may start.
    pub(crate) fn producer_ended_epoch(&self, request: Request) {
        let mut state = self.state.lock();
        state.producers.end_epoch(request);
        self.queue_ends(&mut state);
    }

    /// To be called after the producer's last message. `outcome` is an error if it was lost.
    pub(crate) fn producer_left(&self, peer: &Peer, outcome: Result<()>) {
        let mut state = self.state.lock();
        let has_finished = outcome.is_ok() || state.limits.skips_lost;
        state.producers.leave(|request| request.peer() == peer, has_finished);
        if let Some(cause) = outcome.err().filter(|_| !state.is_closed) {
            self.counters.add(Count::LostProducers, 1);
            if has_finished {
                tracing::warn!("{cause}; the stream goes on without it");
            } else {
                state.queue.push_back((Arrival::Lost(cause), 0));
            }
        }
        self.queue_ends(&mut state);
    }

    fn queue_ends(&self, state: &mut State) {
        if let Some(waiting) = state.producers.take_ended_epoch(state.limits.producers) {
            state.queue.push_back((Arrival::EpochEnd, 0));
            for request in waiting {
                request.reply(Bytes::new(), Bytes::new());
            }
        }
        if state.producers.take_end(state.limits.producers) {
            state.queue.push_back((Arrival::End, 0));
            state.epochs.end_arrived();
        }
        self.arrived.notify_all();
    }

    /// The next arrival for a reader. The end of an epoch or of the stream ends it for every reader in that
    /// epoch.
    pub(crate) fn pop(&self, position: &ReadPosition, until: Instant) -> Result<Poll<Arrival>> {
        let mut state = self.state.lock();
        if state.epochs.enter(position) {
            self.arrived.notify_all();
        }
        loop {
            let has_nothing = |state: &mut State| {
                !state.is_closed && state.epochs.is_current(position) && state.queue.is_empty()
            };
            if has_nothing(&mut state) {
                let start = Instant::now();
                self.arrived.wait_while_until(&mut state, has_nothing, until);
                self.counters.add_time(Count::StarvedNanos, start.elapsed());
            }
            if !state.epochs.is_current(position) {
                return Ok(Poll::Ready(Arrival::End));
            }
            if state.is_closed {
                return Err(closed());
            }
            let Some((arrival, len)) = state.queue.pop_front() else { return Ok(Poll::Pending) };
            match arrival {
                Arrival::Message { .. } => self.release(&mut state, len),
                Arrival::Lost(_) => {}
                Arrival::EpochEnd | Arrival::End => self.arrived.notify_all(),
            }
            if state.epochs.read(&arrival, &self.counters) {
                return Ok(Poll::Ready(arrival));
            }
        }
    }

    /// Drops what has not been read, and ends every wait.
    pub(crate) fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        let unread = mem::take(&mut state.queue);
        state.epochs.close(unread.iter().map(|(arrival, _)| arrival), &self.counters);
        drop((state, unread));
        self.arrived.notify_all();
        self.room.notify_all();
    }
}

impl State {
    fn admits(&self, claim: &Claim, more: usize) -> bool {
        let is_next = self.waiting.first_key_value().is_some_and(|(&age, _)| age == claim.age);
        let fits = more <= self.limits.bytes.saturating_sub(self.held);
        let is_stuck = || self.held == self.waiting.values().flatten().sum::<usize>();
        is_next && (claim.len.is_some() || !self.is_throttled) && (fits || is_stuck())
    }
}

impl Claim {
    /// Waits for room for a further frame.
    pub(crate) fn grow(&mut self, more: usize, while_waiting: impl FnMut()) -> Result<()> {
        self.len = Some(self.inbox.admit(self.inbox.state.lock(), self, more, while_waiting)?);
        Ok(())
    }

    pub(crate) fn deliver(mut self, url: &Arc<str>, frames: Result<Vec<Bytes>>) {
        let len = self.len.take().unwrap_or(0);
        self.inbox.push(self.inbox.state.lock(), Arrival::Message { url: url.clone(), frames }, len);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(len) = self.len {
            self.inbox.release(&mut self.inbox.state.lock(), len);
        }
    }
}

fn closed() -> Error {
    Code::FailedPrecondition.because("the subscriber is closed")
}

pub(crate) fn too_large(len: impl std::fmt::Display, limit: usize) -> Error {
    Code::ResourceExhausted
        .because(format!("a message has {len} bytes, and the limit is {limit} (max_message_bytes)"))
}
