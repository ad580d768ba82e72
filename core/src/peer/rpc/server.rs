//! The called side: calls from their arrival, through their lane, to the handler and back.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use tfwire_api::sync::MutexGuard;

use super::attachments::MessageId;
use super::packing::{Packed, pack, reassemble};
use super::{CallHandler, Calls, Message, Part, fields};
use crate::codec::{self, Reader};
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
    handler: CallHandler,
}

type OnHangUp = Box<dyn FnOnce() + Send>;
/// A call whose request has been reassembled, or could not be.
type Reassembled = (Call, Result<()>);

#[derive(Default)]
pub(super) struct ServerCalls {
    /// The calls whose answer somebody waits for.
    unanswered: FxHashMap<u64, Option<OnHangUp>>,
    lanes: FxHashMap<u64, Lane>,
}

#[derive(Default)]
struct Lane {
    waiting: VecDeque<(u64, Option<Reassembled>)>,
    is_busy: bool,
    /// A thread is starting this lane's calls. A call that is answered at once then does not recurse.
    is_dispatching: bool,
    /// The last failure, which the other calls of its epoch share.
    last_failure: Option<(u64, Error)>,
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
        let mut server = self.peer.calls().server.lock();
        let Some(place) = server.unanswered.get_mut(&self.id) else {
            drop(server);
            return action();
        };
        let _earlier = place.replace(Box::new(action));
        drop(server);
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
            Err(error) => (Some(error.clone()), pack(Message::new(codec::encode(&error)), MAX_META - 1)),
        };
        let calls = self.peer.calls();
        if let Ok(Packed { header, attached, inline_sizes }) = packed {
            // In this order, so that a hang-up finds either the call or its parts.
            calls.attachments.put(MessageId::response(self.id), attached);
            let unanswered = calls.server.lock().unanswered.remove(&self.id);
            match (unanswered, self.peer.meter()) {
                (Some(_), Some(meter)) => inline_sizes.into_iter().for_each(|len| meter.counters.sent(len)),
                _ => calls.attachments.clear(MessageId::response(self.id)),
            }
            let is_failure = u8::from(failure.is_some());
            request.send([&[is_failure][..], &header].concat().into(), Bytes::new(), false);
        }
        let mut server = calls.server.lock();
        if let Some(lane) = server.lanes.get_mut(&self.lane) {
            lane.is_busy = false;
            lane.last_failure = failure.map(|error| (self.epoch, error));
            dispatch_lane(server, self.lane);
        }
    }

    fn start(self, arrival: Result<()>) {
        let is_awaited = self.peer.calls().server.lock().unanswered.contains_key(&self.id);
        match arrival {
            Ok(()) if is_awaited => self.handler.clone()(self),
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

pub(super) fn receive(request: Request, method: Arc<str>, mut key: Reader<'_>, handler: &CallHandler) {
    let [id, lane, epoch] = match fields(&mut key) {
        Ok(fields) => fields,
        Err(cause) => return request.fail(cause),
    };
    let peer = request.peer().clone();
    let mut server = peer.calls().server.lock();
    server.unanswered.entry(id).or_default();
    if lane != 0 {
        server.lanes.entry(lane).or_default().waiting.push_back((id, None));
    }
    drop(server);
    let (request, question, handler) = (Some(request), Message::new(Bytes::new()), handler.clone());
    let mut call =
        Call { request, peer: peer.clone(), method: method.clone(), question, id, lane, epoch, handler };
    reassemble(&peer, &method, MessageId::request(id), key, move |question| match question {
        Ok(question) => {
            call.question = question;
            arrived(call, Ok(()));
        }
        Err(cause) => arrived(call, Err(cause)),
    });
}

fn arrived(call: Call, arrival: Result<()>) {
    let (peer, lane_id) = (call.peer.clone(), call.lane);
    let mut server = peer.calls().server.lock();
    let lane = server.lanes.get_mut(&lane_id);
    match lane.and_then(|lane| lane.waiting.iter_mut().rfind(|it| it.0 == call.id && it.1.is_none())) {
        Some(place) => {
            place.1 = Some((call, arrival));
            dispatch_lane(server, lane_id);
        }
        None => {
            drop(server);
            call.start(arrival);
        }
    }
}

/// Starts the calls at the head of a lane, for as long as they end at once.
fn dispatch_lane(mut server: MutexGuard<'_, ServerCalls>, lane_id: u64) {
    match server.lanes.get_mut(&lane_id) {
        Some(lane) if !lane.is_dispatching => lane.is_dispatching = true,
        _ => return,
    }
    while let Some(lane) = server.lanes.get_mut(&lane_id) {
        let next = lane.waiting.front_mut().filter(|_| !lane.is_busy).and_then(|first| first.1.take());
        let Some((call, arrival)) = next else {
            lane.is_dispatching = false;
            if lane.waiting.is_empty() && !lane.is_busy && lane.last_failure.is_none() {
                server.lanes.remove(&lane_id);
            }
            return;
        };
        lane.waiting.pop_front();
        lane.is_busy = true;
        let arrival =
            lane.last_failure.take().filter(|it| it.0 == call.epoch).map_or(arrival, |it| Err(it.1));
        // A handler that panics has failed its call, and must not leave the lane marked as dispatching.
        MutexGuard::unlocked(&mut server, || contain(|| call.start(arrival)));
    }
}

pub(super) fn hung_up(request: Request, mut key: Reader<'_>) {
    let peer = request.peer().clone();
    request.send(Bytes::new(), Bytes::new(), false);
    if let Ok([id]) = fields(&mut key) {
        let action = peer.calls().server.lock().unanswered.remove(&id);
        peer.calls().attachments.clear(MessageId::response(id));
        if let Some(Some(action)) = action {
            action();
        }
    }
}

pub(super) fn hang_up_all(calls: &Calls) {
    let unanswered = mem::take(&mut calls.server.lock().unanswered);
    for action in unanswered.into_values().flatten() {
        action();
    }
}
