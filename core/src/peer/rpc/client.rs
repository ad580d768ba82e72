//! The calling side: each call, from its request to its one completion.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::attachments::MessageId;
use super::packing::{Packed, pack, reassemble};
use super::{CALL, CANCEL, MAX_METHOD, Message, Part, key};
use crate::codec::{self, Reader};
use crate::{Code, Error, Fetch, FetchId, Fetched, MAX_KEY, Peer, Result};

/// What a key has left for the question, after the longest method and the fields.
const KEY_ROOM: usize = MAX_KEY - MAX_METHOD - 64;

/// A call, for [`Peer::hang_up`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallId(pub u64);

type Outcome = Result<Message<Fetched>>;

#[derive(Default)]
pub(super) struct ClientCalls {
    pending: FxHashMap<u64, PendingCall>,
    lanes: FxHashMap<u64, Lane>,
}

struct PendingCall {
    lane: u64,
    epoch: u64,
    /// What it waits for: first the answer, then the answer's other parts.
    fetches: Vec<FetchId>,
    has_hung_up: bool,
    done: Box<dyn FnOnce(Outcome) + Send>,
    /// While it waits for those before it in its lane.
    outcome: Option<Outcome>,
}

#[derive(Default)]
struct Lane {
    calls: VecDeque<u64>,
    /// How many failures have been reported. It tells the peer which calls were made knowing of one.
    epoch: u64,
}

impl Peer {
    /// Calls the handler that the peer gave to [`take_calls`](crate::Endpoint::take_calls).
    ///
    /// Unless this returns an error, `done` is called exactly once, as for a [`fetch`](Self::fetch).
    /// An error of the handler's arrives as it was given.
    ///
    /// Calls with the same `lane`, unless it is 0, run one at a time and complete in the order in which
    /// they were made. When one fails, the calls that were made before the caller learned of that fail too,
    /// without reaching the handler.
    pub fn call(
        &self,
        method: &str,
        lane: u64,
        question: Message<Part>,
        done: impl FnOnce(Result<Message<Fetched>>) + Send + 'static,
    ) -> Result<CallId> {
        static CALLS_MADE: AtomicU64 = AtomicU64::new(0);
        if method.len() > MAX_METHOD || method.contains('\0') {
            let problem = format!("a method's name has at most {MAX_METHOD} bytes, and no zero");
            return Err(Code::InvalidArgument.because(problem));
        }
        let Packed { header, attached, inline_sizes } = pack(question, KEY_ROOM)?;
        let (id, calls) = (CALLS_MADE.fetch_add(1, Relaxed), self.calls());
        calls.attachments.put(MessageId::request(id), attached);
        let sent = SentCall { peer: self.clone(), method: method.into(), id, since: Instant::now() };

        // Held while the fetch is queued, so that the peer sees the lane's order.
        let mut client = calls.client.lock();
        let epoch = client.lanes.get(&lane).map_or(0, |lane| lane.epoch);
        let fetch = Fetch::control([key(CALL, method, &[id, lane, epoch]), header].concat());
        let fetches = match self.fetch(fetch, move |reply| sent.answered(reply, &inline_sizes)) {
            Ok(fetch) => vec![fetch],
            Err(cause) => {
                drop(client);
                calls.attachments.clear(MessageId::request(id));
                return Err(cause);
            }
        };
        let done = Box::new(done);
        client
            .pending
            .insert(id, PendingCall { lane, epoch, fetches, has_hung_up: false, done, outcome: None });
        if lane != 0 {
            client.lanes.entry(lane).or_default().calls.push_back(id);
        }
        Ok(CallId(id))
    }

    /// Has a call complete soon with [`Code::Cancelled`], unless it has completed, and tells the peer.
    pub fn hang_up(&self, call: CallId) {
        if let Some(pending) = self.calls().client.lock().pending.get_mut(&call.0) {
            pending.has_hung_up = true;
            for &fetch in &pending.fetches {
                self.cancel(fetch);
            }
        }
    }

    /// Tells the peer that a call is no longer wanted, as [`hang_up`](Self::hang_up) does, but has it
    /// complete only once the peer has ended it. The caller may then free what the peer was working on.
    pub fn interrupt(&self, call: CallId) {
        self.send_hang_up("a call", call.0);
    }

    fn send_hang_up(&self, method: &str, id: u64) {
        if self.failure().is_none() {
            let _ = self.fetch(Fetch::control(key(CANCEL, method, &[id])), drop);
        }
    }
}

struct SentCall {
    peer: Peer,
    method: Arc<str>,
    id: u64,
    since: Instant,
}

impl SentCall {
    fn answered(self, reply: Result<Fetched>, inline_sizes: &[u64]) {
        let (peer, method, id) = (self.peer.clone(), self.method.clone(), self.id);
        peer.calls().attachments.clear(MessageId::request(id));
        let meta = match reply {
            Ok(reply) => reply.meta,
            Err(cause) => return self.give_up(cause),
        };
        if let Some(meter) = peer.meter() {
            for &len in inline_sizes {
                meter.counters.sent(len);
            }
        }
        let mut header = Reader(&meta);
        let is_failure = header.u8().unwrap_or_default() != 0;
        let fetches =
            reassemble(&peer, &method, MessageId::response(id), header, move |answer| match answer {
                Ok(answer) if is_failure => {
                    self.finish(Err(codec::decode(&answer.note).unwrap_or_else(|garbled| garbled)))
                }
                Ok(answer) => self.finish(Ok(answer)),
                Err(cause) => self.give_up(cause),
            });
        if let Some(pending) = peer.calls().client.lock().pending.get_mut(&id) {
            pending.fetches = fetches;
            if pending.has_hung_up {
                for &fetch in &pending.fetches {
                    peer.cancel(fetch);
                }
            }
        }
    }

    /// The peer may still be working on it, or holding its answer.
    fn give_up(self, cause: Error) {
        self.peer.send_hang_up(&self.method, self.id);
        self.finish(Err(cause));
    }

    fn finish(self, outcome: Outcome) {
        if let (Some(meter), Ok(answer)) = (self.peer.meter(), &outcome) {
            meter.called(&self.method, answer.tensors.iter().map(|it| it.data.len()).sum(), self.since);
        }
        let client = &self.peer.calls().client;
        let lane = match client.lock().pending.get_mut(&self.id) {
            Some(call) => {
                call.outcome = Some(outcome);
                call.lane
            }
            None => return,
        };
        let next = || client.lock().next_complete(self.id, lane);
        while let Some(PendingCall { done, outcome: Some(outcome), .. }) = next() {
            done(outcome);
        }
    }
}

impl ClientCalls {
    /// The next call to report, now that `id` has its outcome.
    fn next_complete(&mut self, id: u64, lane_id: u64) -> Option<PendingCall> {
        let Some(lane) = self.lanes.get_mut(&lane_id) else { return self.pending.remove(&id) };
        let first = lane.calls.front().copied().filter(|first| self.pending[first].outcome.is_some())?;
        lane.calls.pop_front();
        let pending = self.pending.remove(&first)?;
        if pending.epoch == lane.epoch && matches!(pending.outcome, Some(Err(_))) {
            lane.epoch += 1;
        }
        if lane.calls.is_empty() && lane.epoch == 0 {
            self.lanes.remove(&lane_id);
        }
        Some(pending)
    }
}
