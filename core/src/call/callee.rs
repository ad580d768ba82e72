//! The side that answers: calls from their arrival, through their lane, to the handler and back.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use tfwire_api::sync::MutexGuard;

use super::envelope::{Packed, gather, pack};
use super::shelf::Label;
use super::{Calls, Handler, Message, Part, fields};
use crate::codec::{Reader, put_counted};
use crate::unwind::contain;
use crate::{Code, Error, Fetched, MAX_META, Peer, Request, Result};

/// A peer's call. Answer it at any time, from any thread; dropping it fails it.
pub struct Call {
    /// Gone once it is answered.
    request: Option<Request>,
    peer: Peer,
    method: Arc<str>,
    question: Message<Fetched>,
    id: u64,
    lane: u64,
    epoch: u64,
    handler: Handler,
}

type OnHangUp = Box<dyn FnOnce() + Send>;
/// A call whose question has been gathered, or could not be.
type Gathered = (Call, Result<()>);

#[derive(Default)]
pub(super) struct Taken {
    /// The calls whose answer somebody waits for.
    wanted: FxHashMap<u64, Option<OnHangUp>>,
    lanes: FxHashMap<u64, Lane>,
}

#[derive(Default)]
struct Lane {
    waiting: VecDeque<(u64, Option<Gathered>)>,
    is_busy: bool,
    /// A thread is handing calls over, so that one that is answered at once does not recurse.
    is_moving: bool,
    /// The last failure, which the other calls of its epoch share.
    broken: Option<(u64, Error)>,
}

impl Call {
    /// What is called.
    pub fn method(&self) -> &str {
        &self.method
    }

    /// Who calls.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// The lane that the caller chose, or 0.
    pub fn lane(&self) -> u64 {
        self.lane
    }

    /// What is asked. The second time it is empty.
    pub fn take_question(&mut self) -> Message<Fetched> {
        mem::replace(&mut self.question, Message::new(Bytes::new()))
    }

    /// Calls `action` if the caller hangs up or is lost before the answer: at once, if it has.
    /// Otherwise it runs on the endpoint's thread, and must not wait.
    pub fn on_hang_up(&self, action: impl FnOnce() + Send + 'static) {
        let mut taken = self.peer.calls().taken.lock();
        let Some(place) = taken.wanted.get_mut(&self.id) else {
            drop(taken);
            return action();
        };
        let _earlier = place.replace(Box::new(action));
        drop(taken);
    }

    /// Sends the answer.
    pub fn answer(mut self, answer: Message<Part>) {
        self.end(Ok(answer));
    }

    /// Fails the call with this code, message and details, at any length.
    pub fn fail(mut self, error: Error) {
        self.end(Err(error));
    }

    fn end(&mut self, outcome: Result<Message<Part>>) {
        let Some(request) = self.request.take() else { return };
        let (failure, packed) = match outcome.and_then(|answer| pack(answer, MAX_META - 1)) {
            Ok(packed) => (None, Ok(packed)),
            Err(error) => (Some(error.clone()), pack(describe(&error), MAX_META - 1)),
        };
        let calls = self.peer.calls();
        if let Ok(Packed { envelope, rest, enclosed }) = packed {
            // In this order, so that a hang-up finds either the call or its pieces.
            calls.shelf.put(Label::answer(self.id), rest);
            let wanted = calls.taken.lock().wanted.remove(&self.id);
            match (wanted, self.peer.meter()) {
                (Some(_), Some(meter)) => enclosed.into_iter().for_each(|len| meter.counters.sent(len)),
                _ => calls.shelf.clear(Label::answer(self.id)),
            }
            let code = failure.as_ref().map_or(0, |error| error.code as u8);
            request.send([&[code][..], &envelope].concat().into(), Bytes::new(), false);
        }
        let mut taken = calls.taken.lock();
        if let Some(lane) = taken.lanes.get_mut(&self.lane) {
            lane.is_busy = false;
            lane.broken = failure.map(|error| (self.epoch, error));
            move_lane(taken, self.lane);
        }
    }

    fn start(self, verdict: Result<()>) {
        let is_wanted = self.peer.calls().taken.lock().wanted.contains_key(&self.id);
        match verdict {
            Ok(()) if is_wanted => self.handler.clone()(self),
            Ok(()) => self.fail(Code::Cancelled.because("the caller has hung up")),
            Err(cause) => self.fail(cause),
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if self.request.is_some() {
            self.end(Err(Code::Aborted.because("the call was dropped without an answer")));
        }
    }
}

fn describe(error: &Error) -> Message<Part> {
    let mut note = Vec::new();
    put_counted(&mut note, error.message.as_bytes());
    note.extend_from_slice(&error.details);
    Message::new(note)
}

pub(super) fn asked(request: Request, method: Arc<str>, mut key: Reader<'_>, handler: &Handler) {
    let [id, lane, epoch] = match fields(&mut key) {
        Ok(fields) => fields,
        Err(cause) => return request.fail(cause),
    };
    let peer = request.peer().clone();
    let mut taken = peer.calls().taken.lock();
    taken.wanted.entry(id).or_default();
    if lane != 0 {
        taken.lanes.entry(lane).or_default().waiting.push_back((id, None));
    }
    drop(taken);
    let (request, question, handler) = (Some(request), Message::new(Bytes::new()), handler.clone());
    let mut call =
        Call { request, peer: peer.clone(), method: method.clone(), question, id, lane, epoch, handler };
    gather(&peer, &method, Label::question(id), key, move |question| {
        let verdict = question.map(|question| call.question = question);
        arrived(call, verdict);
    });
}

fn arrived(call: Call, verdict: Result<()>) {
    let (peer, lane_id) = (call.peer.clone(), call.lane);
    let mut taken = peer.calls().taken.lock();
    let lane = taken.lanes.get_mut(&lane_id);
    match lane.and_then(|lane| lane.waiting.iter_mut().rfind(|it| it.0 == call.id && it.1.is_none())) {
        Some(place) => {
            place.1 = Some((call, verdict));
            move_lane(taken, lane_id);
        }
        None => {
            drop(taken);
            call.start(verdict);
        }
    }
}

/// Starts the calls at the head of a lane, for as long as they end at once.
fn move_lane(mut taken: MutexGuard<'_, Taken>, lane_id: u64) {
    if taken.lanes.get_mut(&lane_id).is_none_or(|lane| mem::replace(&mut lane.is_moving, true)) {
        return;
    }
    while let Some(lane) = taken.lanes.get_mut(&lane_id) {
        let next = lane.waiting.front_mut().filter(|_| !lane.is_busy).and_then(|first| first.1.take());
        let Some((call, verdict)) = next else {
            lane.is_moving = false;
            if lane.waiting.is_empty() && !lane.is_busy && lane.broken.is_none() {
                taken.lanes.remove(&lane_id);
            }
            return;
        };
        lane.waiting.pop_front();
        lane.is_busy = true;
        let verdict = lane.broken.take().filter(|it| it.0 == call.epoch).map_or(verdict, |it| Err(it.1));
        // A handler that panics has failed its call, and must not leave the lane moving.
        MutexGuard::unlocked(&mut taken, || contain(|| call.start(verdict)));
    }
}

pub(super) fn hung_up(request: Request, mut key: Reader<'_>) {
    let peer = request.peer().clone();
    request.send(Bytes::new(), Bytes::new(), false);
    if let Ok([id]) = fields(&mut key) {
        let action = peer.calls().taken.lock().wanted.remove(&id);
        peer.calls().shelf.clear(Label::answer(id));
        action.flatten().into_iter().for_each(|action| action());
    }
}

pub(super) fn hang_up_all(calls: &Calls) {
    let wanted = mem::take(&mut calls.taken.lock().wanted);
    wanted.into_values().flatten().for_each(|action| action());
}
