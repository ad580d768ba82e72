//! The memory of a reader: its messages, from before their first byte arrives until they are read.
//!
//! A connection claims room before it takes memory, and ZeroMQ's claim again for each frame. Claims are
//! served oldest first. The cap gives way only when nothing else could ever move, and to one message.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use bytes::Bytes;
use tfwire::api::sync::{Condvar, Mutex, MutexGuard};
use tfwire::{Code, Error, Result};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Limits {
    pub(crate) bytes: usize,
    pub(crate) messages: usize,
    pub(crate) message_bytes: usize,
    /// How many must close to end the stream.
    pub(crate) producers: usize,
}

pub(crate) enum Arrival {
    /// The frames of a message, or why they were not taken.
    Message {
        url: Arc<str>,
        frames: Result<Vec<Bytes>>,
    },
    /// A producer has gone without closing.
    Lost(Error),
    End,
}

#[derive(Default)]
pub(crate) struct Inbox {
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
    live_producers: usize,
    closed_producers: usize,
    /// How many ends have been read.
    epoch: u64,
    is_closed: bool,
}

/// Room for one message, which is given back unless it is [delivered](Self::deliver).
pub(crate) struct Claim {
    inbox: Arc<Inbox>,
    age: u64,
    /// Nothing until it has been admitted.
    len: Option<usize>,
}

impl Inbox {
    pub(crate) fn set_limits(&self, limits: Limits) {
        self.state.lock().limits = limits;
        self.room.notify_all();
    }

    pub(crate) fn limits(&self) -> Limits {
        self.state.lock().limits
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.state.lock().epoch
    }

    /// Waits for room. It fails once the inbox is closed, which is the only way to end the wait.
    pub(crate) fn claim(self: &Arc<Self>, len: usize, before_waiting: impl FnOnce()) -> Result<Claim> {
        let mut state = self.state.lock();
        state.claims_made += 1;
        let mut claim = Claim { inbox: self.clone(), age: state.claims_made, len: None };
        claim.len = Some(self.admit(state, &claim, len, before_waiting)?);
        Ok(claim)
    }

    /// Returns what the claim then holds.
    fn admit(
        &self,
        mut state: MutexGuard<'_, State>,
        claim: &Claim,
        more: usize,
        before_waiting: impl FnOnce(),
    ) -> Result<usize> {
        state.waiting.insert(claim.age, claim.len);
        if !state.admits(claim, more) {
            // An older claim may have been waiting for this one to finish.
            self.offer_room(&state);
            MutexGuard::unlocked(&mut state, before_waiting);
            self.room.wait_while(&mut state, |state| !state.is_closed && !state.admits(claim, more));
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
        self.state.lock().live_producers += 1;
    }

    /// To be called after its last message.
    pub(crate) fn producer_left(&self, farewell: Result<()>) {
        let mut state = self.state.lock();
        state.live_producers -= 1;
        match farewell {
            Ok(()) => state.closed_producers += 1,
            Err(cause) => state.queue.push_back((Arrival::Lost(cause), 0)),
        }
        if state.live_producers == 0 && state.closed_producers >= state.limits.producers {
            state.closed_producers = 0;
            state.queue.push_back((Arrival::End, 0));
        }
        self.arrived.notify_all();
    }

    /// The next arrival for a reader that started in `epoch`. One end is the end for all such readers.
    pub(crate) fn pop(&self, epoch: u64, until: Instant) -> Result<Poll<Arrival>> {
        let mut state = self.state.lock();
        let has_nothing =
            |state: &mut State| !state.is_closed && state.epoch == epoch && state.queue.is_empty();
        self.arrived.wait_while_until(&mut state, has_nothing, until);
        if state.epoch != epoch {
            return Ok(Poll::Ready(Arrival::End));
        }
        if state.is_closed {
            return Err(closed());
        }
        let Some((arrival, len)) = state.queue.pop_front() else { return Ok(Poll::Pending) };
        match arrival {
            Arrival::Message { .. } => self.release(&mut state, len),
            Arrival::Lost(_) => {}
            Arrival::End => {
                state.epoch += 1;
                self.arrived.notify_all();
            }
        }
        Ok(Poll::Ready(arrival))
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
    pub(crate) fn grow(&mut self, more: usize) -> Result<()> {
        self.len = Some(self.inbox.admit(self.inbox.state.lock(), self, more, || {})?);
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
