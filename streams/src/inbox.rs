//! The memory of a reader: its messages, from before their first byte arrives until they are read.
//!
//! A connection claims room before it takes memory, and ZeroMQ's claim again for each frame. Claims are
//! served oldest first. The cap gives way only when nothing else could ever move, and to one message.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::mem;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tfwire::api::sync::{Condvar, Mutex, MutexGuard};
use tfwire::{Code, Error, Peer, Request, Result};

use crate::epochs::{Cursor, Epochs};
use crate::fleet::Fleet;
use crate::stats::{Count, Counters};
use crate::wire;

/// How often a connection that waits for room gets to look after its peer.
const WAIT_SLICE: Duration = Duration::from_millis(25);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Limits {
    pub(crate) bytes: usize,
    pub(crate) messages: usize,
    pub(crate) message_bytes: usize,
    /// How many must close to end the stream.
    pub(crate) producers: usize,
    /// Whether one that is lost counts among them.
    pub(crate) skips_lost: bool,
}

pub(crate) enum Arrival {
    /// The frames of a message, or why they were not taken.
    Message {
        url: Arc<str>,
        frames: Result<Vec<Bytes>>,
    },
    /// A producer has gone without closing.
    Lost(Error),
    EpochEnd,
    End,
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
    /// In all claims, and their number.
    held: usize,
    messages: usize,
    /// From the limit on messages until half are read, so that not every read has to wake a thread.
    is_throttled: bool,
    /// By age, the claims that wait, and what each holds already unless it is new.
    waiting: BTreeMap<u64, Option<usize>>,
    claims_made: u64,
    fleet: Fleet<Request>,
    epochs: Epochs,
    is_closed: bool,
}

/// Room for one message, which is given back unless it is [delivered](Self::deliver).
pub(crate) struct Claim {
    inbox: Arc<Inbox>,
    age: u64,
    /// Nothing until it has been admitted.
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

    /// For a reader that starts now.
    pub(crate) fn cursor(&self) -> Cursor {
        self.state.lock().epochs.cursor()
    }

    pub(crate) fn has_ended(&self, cursor: &Cursor) -> bool {
        self.state.lock().epochs.has_stream_ended(cursor)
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

    /// Returns what the claim then holds.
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
            self.offer_room(&state);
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
        state.messages += usize::from(claim.len.is_none());
        state.is_throttled |= state.messages >= state.limits.messages;
        self.offer_room(&state);
        Ok(claim.len.unwrap_or(0) + more)
    }

    fn release(&self, state: &mut State, len: usize) {
        (state.held, state.messages) = (state.held - len, state.messages - 1);
        state.is_throttled &= state.messages > state.limits.messages / 2;
        self.offer_room(state);
    }

    fn offer_room(&self, state: &State) {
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
        self.state.lock().fleet.join();
    }

    pub(crate) fn expect_epochs(&self) {
        self.state.lock().epochs.expect();
    }

    /// If it waits for some of several producers to come: how many, and of how many.
    pub(crate) fn missing_producers(&self) -> Option<(usize, usize)> {
        let state = self.state.lock();
        let (missing, expected) = (state.fleet.missing(state.limits.producers), state.limits.producers);
        (0 < missing && missing < expected && expected < usize::MAX).then_some((missing, expected))
    }

    pub(crate) fn take_turns(&self, count: u64) -> u64 {
        self.state.lock().fleet.take_turns(count)
    }

    /// To be called after its last message of the epoch. The request is answered when the next may start.
    pub(crate) fn producer_ended_epoch(&self, request: Request) {
        let mut state = self.state.lock();
        state.fleet.end_epoch(request);
        self.queue_ends(&mut state);
    }

    /// To be called after its last message.
    pub(crate) fn producer_left(&self, peer: &Peer, farewell: Result<()>) {
        let mut state = self.state.lock();
        let has_finished = farewell.is_ok() || state.limits.skips_lost;
        state.fleet.leave(|request| request.peer() == peer, has_finished);
        if let Some(cause) = farewell.err().filter(|_| !state.is_closed) {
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
        if let Some(waiting) = state.fleet.take_ended_epoch(state.limits.producers) {
            state.queue.push_back((Arrival::EpochEnd, 0));
            waiting.into_iter().for_each(|request| wire::answer(request, []));
        }
        if state.fleet.take_end(state.limits.producers) {
            state.queue.push_back((Arrival::End, 0));
            state.epochs.end_arrived();
        }
        self.arrived.notify_all();
    }

    /// The next arrival for a reader. One end is the end for all readers that are in that epoch.
    pub(crate) fn pop(&self, cursor: &Cursor, until: Instant) -> Result<Poll<Arrival>> {
        let mut state = self.state.lock();
        if state.epochs.enter(cursor) {
            self.arrived.notify_all();
        }
        loop {
            let has_nothing = |state: &mut State| {
                !state.is_closed && state.epochs.is_current(cursor) && state.queue.is_empty()
            };
            if has_nothing(&mut state) {
                let start = Instant::now();
                self.arrived.wait_while_until(&mut state, has_nothing, until);
                self.counters.add_time(Count::StarvedNanos, start.elapsed());
            }
            if !state.epochs.is_current(cursor) {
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
