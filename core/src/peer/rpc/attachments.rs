//! The parts that did not fit in a message's header, until the peer fetches them.

use std::collections::BTreeMap;
use std::mem;

use tfwire_api::sync::Mutex;

use super::{Part, fields};
use crate::codec::Reader;
use crate::{Code, Request};

/// The request or the response of one call.
#[derive(Clone, Copy)]
pub(super) struct MessageId(pub(super) u64);

impl MessageId {
    pub(super) fn request(call: u64) -> Self {
        Self(call << 1)
    }

    pub(super) fn response(call: u64) -> Self {
        Self(call << 1 | 1)
    }
}

/// Parts are dropped outside the lock, because that calls their owners.
#[derive(Default)]
pub(super) struct Attachments(Mutex<State>);

#[derive(Default)]
struct State {
    parts: BTreeMap<[u64; 2], Part>,
    is_closed: bool,
}

impl Attachments {
    pub(super) fn put(&self, message_id: MessageId, parts: Vec<(u64, Part)>) {
        let mut state = self.0.lock();
        if !state.is_closed {
            state.parts.extend(parts.into_iter().map(|(index, part)| ([message_id.0, index], part)));
        }
    }

    /// Drops what is left of a message.
    pub(super) fn clear(&self, message_id: MessageId) {
        let mut state = self.0.lock();
        let places: Vec<_> =
            state.parts.range([message_id.0, 0]..=[message_id.0, u64::MAX]).map(|it| *it.0).collect();
        let _left: Vec<_> = places.iter().map(|place| state.parts.remove(place)).collect();
        drop(state);
    }

    pub(super) fn close(&self) {
        let _left = mem::replace(&mut *self.0.lock(), State { parts: BTreeMap::new(), is_closed: true });
    }
}

pub(super) fn serve(request: Request, mut key: Reader<'_>) {
    let attachments = &request.peer().calls().attachments;
    let ended = || Code::Cancelled.because("its call has ended");
    let Ok([message_id, index]) = fields(&mut key) else { return request.fail(ended()) };
    let part = attachments.0.lock().parts.remove(&[message_id, index]);
    match part {
        Some(Part { meta, data }) => request.send(meta, data, index > 0),
        None => request.fail(ended()),
    }
}
