//! The publisher's side: one queue, dealt out to the readers that ask.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use tfwire::api::sync::{Condvar, Mutex};
use tfwire::{Error, Peer, Request, Result};

use super::meeting::{self, Party};
use super::message::{Ask, answer, refuse};
use crate::connections::Connections;
use crate::publisher::Sink;
use crate::url::{Role, Url};

/// Small elements share an offer, so that they do not each cost a round trip.
const OFFER_ELEMENTS: usize = 256;
const OFFER_BYTES: usize = 4 << 20;

pub(crate) struct Dealer {
    state: Mutex<State>,
    readers_changed: Condvar,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Bytes>,
    /// The one that was offered something longest ago is first.
    readers: Vec<Reader>,
    readers_to_come: usize,
    has_ended: bool,
}

struct Reader {
    peer: Peer,
    /// Its request for an offer.
    parked: Option<Request>,
    /// How many elements it has been offered and not taken. So many are offered to nobody else.
    promised: usize,
    knows_the_end: bool,
}

impl Dealer {
    pub(crate) fn new(readers: usize) -> Self {
        let state = State { readers_to_come: readers, ..State::default() };
        Self { state: Mutex::new(state), readers_changed: Condvar::new() }
    }

    fn tell_the_end(self: &Arc<Self>, peer: &Peer) {
        let (dealer, told) = (self.clone(), peer.clone());
        let _ = peer.fetch(Ask::End.fetch(), move |_| {
            let mut state = dealer.state.lock();
            state.readers.iter_mut().filter(|it| it.peer == told).for_each(|it| it.knows_the_end = true);
            dealer.readers_changed.notify_all();
        });
    }
}

impl State {
    fn make_offers(&mut self) {
        loop {
            let promised = self.readers.iter().map(|reader| reader.promised).sum();
            let share = self.queue.len().saturating_sub(promised).div_ceil(self.readers.len().max(1));
            let waiting = self.readers.iter().position(|reader| reader.parked.is_some());
            let Some(index) = waiting.filter(|_| share > 0) else { return };

            let sizes = self.queue.iter().skip(promised).take(share.min(OFFER_ELEMENTS)).map(Bytes::len);
            let mut total = 0;
            let has_room = |size: &usize| {
                total += size;
                total == *size || total <= OFFER_BYTES
            };
            let (sizes, mut reader) =
                (Vec::from_iter(sizes.take_while(has_room)), self.readers.remove(index));
            reader.promised = sizes.len();
            if let Some(request) = reader.parked.take() {
                answer(request, sizes);
            }
            self.readers.push(reader);
        }
    }
}

impl Party for Dealer {
    const ROLE: Role = Role::Publisher;

    fn joined(self: Arc<Self>, peer: &Peer, _: &Url) {
        let mut state = self.state.lock();
        state.readers.push(Reader { peer: peer.clone(), parked: None, promised: 0, knows_the_end: false });
        state.readers_to_come = state.readers_to_come.saturating_sub(1);
        if state.has_ended {
            self.tell_the_end(peer);
        }
    }

    fn asked(&self, ask: Ask, request: Request) {
        let state = &mut *self.state.lock();
        let Some(reader) = state.readers.iter_mut().find(|reader| reader.peer == *request.peer()) else {
            return;
        };
        match ask {
            Ask::Offer => (reader.promised, reader.parked) = (0, Some(request)),
            Ask::Pass => {
                reader.promised = 0;
                answer(request, []);
            }
            Ask::Take { room, limit } => {
                reader.promised = reader.promised.saturating_sub(1);
                match state.queue.pop_front() {
                    Some(next) if next.len() > limit => answer(request, [next.len()]),
                    Some(next) if next.len() <= room => request.reply(Bytes::new(), next),
                    Some(next) => {
                        // It was offered a later one. Next time it is offered this, whoever else was.
                        state.queue.push_front(next);
                        state.readers.iter_mut().for_each(|reader| reader.promised = 0);
                        answer(request, []);
                    }
                    None => answer(request, []),
                }
            }
            Ask::Join(_) | Ask::End => refuse(request),
        }
        state.make_offers();
    }

    fn left(&self, peer: &Peer, cause: Error) {
        let mut state = self.state.lock();
        if state.readers.extract_if(.., |reader| reader.peer == *peer).count() > 0 && !state.has_ended {
            tracing::info!(
                "the reader {} has left, with any elements that it had not read: {cause}",
                peer.name()
            );
        }
        state.make_offers();
        self.readers_changed.notify_all();
    }
}

impl Sink for Dealer {
    fn open(self: Arc<Self>, url: &Url, connections: &Arc<Connections>) -> Result<Url> {
        let dealer = self.clone();
        connections.on_stop(move || {
            let mut state = dealer.state.lock();
            state.queue.clear();
            state.readers.clear();
        });
        meeting::open(self, url, connections)
    }

    fn push(&self, frames: Vec<Bytes>) {
        let mut state = self.state.lock();
        state.queue.extend(frames);
        state.make_offers();
    }

    fn finish(self: Arc<Self>, until: Instant) -> bool {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.has_ended, true) {
            state.readers.iter().for_each(|reader| self.tell_the_end(&reader.peer));
        }
        let is_open =
            |it: &mut State| it.readers_to_come > 0 || it.readers.iter().any(|it| !it.knows_the_end);
        self.readers_changed.wait_while_until(&mut state, is_open, until);
        !is_open(&mut state)
    }
}
