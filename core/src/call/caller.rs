//! The side that asks: each call from its question to its one completion.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::envelope::{Packed, gather, pack};
use super::shelf::Label;
use super::{ASK, HANG_UP, MAX_METHOD, Message, Part, key};
use crate::codec::Reader;
use crate::{Code, Error, Fetch, FetchId, Fetched, MAX_KEY, Peer, Result};

/// What a key has left for the question, after the longest method and the fields.
const ROOM: usize = MAX_KEY - MAX_METHOD - 64;

/// A call, for [`Peer::hang_up`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallId(pub u64);

type Outcome = Result<Message<Fetched>>;

#[derive(Default)]
pub(super) struct Made {
    open: FxHashMap<u64, Open>,
    lanes: FxHashMap<u64, Lane>,
}

struct Open {
    lane: u64,
    epoch: u64,
    /// What it waits for: first the answer, then the answer's other pieces.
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
    /// they were made. When one fails, so do those that were made before that was known, unseen.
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
        let Packed { envelope, rest, enclosed } = pack(question, ROOM)?;
        let (id, calls) = (CALLS_MADE.fetch_add(1, Relaxed), self.calls());
        calls.shelf.put(Label::question(id), rest);
        let asked = Asked { peer: self.clone(), method: method.into(), id, since: Instant::now() };

        // Held while the fetch is queued, so that the peer sees the lane's order.
        let mut made = calls.made.lock();
        let epoch = made.lanes.get(&lane).map_or(0, |lane| lane.epoch);
        let fetch = Fetch::of_words([key(ASK, method, &[id, lane, epoch]), envelope].concat());
        let fetches = match self.fetch(fetch, move |reply| asked.answered(reply, &enclosed)) {
            Ok(fetch) => vec![fetch],
            Err(cause) => {
                drop(made);
                calls.shelf.clear(Label::question(id));
                return Err(cause);
            }
        };
        let done = Box::new(done);
        made.open.insert(id, Open { lane, epoch, fetches, has_hung_up: false, done, outcome: None });
        if lane != 0 {
            made.lanes.entry(lane).or_default().calls.push_back(id);
        }
        Ok(CallId(id))
    }

    /// Has a call complete soon with [`Code::Cancelled`], unless it has completed, and tells the peer.
    pub fn hang_up(&self, call: CallId) {
        if let Some(open) = self.calls().made.lock().open.get_mut(&call.0) {
            open.has_hung_up = true;
            open.fetches.iter().for_each(|&fetch| self.cancel(fetch));
        }
    }

    /// Tells the peer that a call is no longer wanted, as [`hang_up`](Self::hang_up) does, but has it
    /// complete only once the peer has ended it. The caller may then free what the peer was working on.
    pub fn interrupt(&self, call: CallId) {
        self.send_hang_up("a call", call.0);
    }

    fn send_hang_up(&self, method: &str, id: u64) {
        if self.failure().is_none() {
            let _ = self.fetch(Fetch::of_words(key(HANG_UP, method, &[id])), drop);
        }
    }
}

struct Asked {
    peer: Peer,
    method: Arc<str>,
    id: u64,
    since: Instant,
}

impl Asked {
    fn answered(self, reply: Result<Fetched>, enclosed: &[u64]) {
        let (peer, method, id) = (self.peer.clone(), self.method.clone(), self.id);
        peer.calls().shelf.clear(Label::question(id));
        let meta = match reply {
            Ok(reply) => reply.meta,
            Err(cause) => return self.give_up(cause),
        };
        peer.meter().into_iter().for_each(|meter| enclosed.iter().for_each(|&len| meter.counters.sent(len)));
        let mut envelope = Reader(&meta);
        let code = envelope.u8().unwrap_or_default();
        let fetches = gather(&peer, &method, Label::answer(id), envelope, move |answer| match answer {
            Ok(answer) if code == 0 => self.finish(Ok(answer)),
            Ok(answer) => self.finish(Err(failure(code, answer))),
            Err(cause) => self.give_up(cause),
        });
        if let Some(open) = peer.calls().made.lock().open.get_mut(&id) {
            open.fetches = fetches;
            open.fetches.iter().filter(|_| open.has_hung_up).for_each(|&fetch| peer.cancel(fetch));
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
        let made = &self.peer.calls().made;
        let Some(lane) =
            made.lock().open.get_mut(&self.id).map(|open| (open.outcome = Some(outcome), open.lane).1)
        else {
            return;
        };
        let next = || made.lock().next_complete(self.id, lane);
        while let Some(Open { done, outcome: Some(outcome), .. }) = next() {
            done(outcome);
        }
    }
}

impl Made {
    /// The next call to report, now that `id` has its outcome.
    fn next_complete(&mut self, id: u64, lane_id: u64) -> Option<Open> {
        let Some(lane) = self.lanes.get_mut(&lane_id) else { return self.open.remove(&id) };
        let first = lane.calls.front().copied().filter(|first| self.open[first].outcome.is_some())?;
        lane.calls.pop_front();
        let open = self.open.remove(&first)?;
        lane.epoch += u64::from(open.epoch == lane.epoch && matches!(open.outcome, Some(Err(_))));
        if lane.calls.is_empty() && lane.epoch == 0 {
            self.lanes.remove(&lane_id);
        }
        Some(open)
    }
}

/// The note of a failure is its counted message, and then its details.
fn failure(code: u8, answer: Message<Fetched>) -> Error {
    let mut note = Reader(&answer.note);
    note.text().map_or_else(
        |malformed| malformed,
        |message| Error { code: Code::from_grpc(code.into()), message, details: note.0.to_vec().into() },
    )
}
