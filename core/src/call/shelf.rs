//! The pieces that did not fit in an envelope, until the peer fetches them.

use std::collections::BTreeMap;
use std::mem;

use tfwire_api::sync::Mutex;

use super::{Part, fields};
use crate::codec::Reader;
use crate::{Code, Request};

/// Which message a piece is of.
#[derive(Clone, Copy)]
pub(super) struct Label(pub(super) u64);

impl Label {
    pub(super) fn question(call: u64) -> Self {
        Self(call << 1)
    }

    pub(super) fn answer(call: u64) -> Self {
        Self(call << 1 | 1)
    }
}

/// Pieces are dropped outside the lock, because that calls their owners.
#[derive(Default)]
pub(super) struct Shelf(Mutex<State>);

#[derive(Default)]
struct State {
    pieces: BTreeMap<[u64; 2], Part>,
    is_closed: bool,
}

impl Shelf {
    pub(super) fn put(&self, label: Label, pieces: Vec<(u64, Part)>) {
        let mut state = self.0.lock();
        if !state.is_closed {
            state.pieces.extend(pieces.into_iter().map(|(index, piece)| ([label.0, index], piece)));
        }
    }

    /// Drops what is left of a message.
    pub(super) fn clear(&self, label: Label) {
        let mut state = self.0.lock();
        let places: Vec<_> = state.pieces.range([label.0, 0]..=[label.0, u64::MAX]).map(|it| *it.0).collect();
        let _left: Vec<_> = places.iter().map(|place| state.pieces.remove(place)).collect();
        drop(state);
    }

    pub(super) fn close(&self) {
        let _left = mem::replace(&mut *self.0.lock(), State { pieces: BTreeMap::new(), is_closed: true });
    }
}

pub(super) fn hand_over(request: Request, mut key: Reader<'_>) {
    let shelf = &request.peer().calls().shelf;
    let found = fields(&mut key).ok().and_then(|place| Some((place, shelf.0.lock().pieces.remove(&place)?)));
    match found {
        Some(([_, index], Part { meta, data })) => request.send(meta, data, index > 0),
        None => request.fail(Code::Cancelled.because("its call has ended")),
    }
}
