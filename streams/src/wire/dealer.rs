//! The publisher's side: it deals [its queues](super::queues) out to the readers that ask.
//!
//! For equal shares, the readers of a whole fleet take turns. Every producer puts them in the same order, and
//! the first of them counts the turns of each epoch for all. So no two readers' shares differ by more than one,
//! however many producers there are.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tfwire::api::sync::{Condvar, Mutex};
use tfwire::{Error, Fetched, Peer, Request, Result};

use super::meeting::{self, Party};
use super::message::{Ask, answer, numbers, refuse};
use super::queues::{End, Item, Queues, Reader};
use crate::PublisherOptions;
use crate::connections::Connections;
use crate::memory::{Memory, Outgoing};
use crate::publisher::Sink;
use crate::shared::{Invitation, LONGEST_COPIED, Lender, Slot};
use crate::stats::{Count, Counters};
use crate::url::{Role, Url};

/// Small elements share an offer, so that they do not each cost a round trip.
const OFFER_ELEMENTS: usize = 256;
const OFFER_BYTES: usize = 4 << 20;
/// How long an element waits to learn whose it is. After that it is written to private memory.
const TURN_TIMEOUT: Duration = Duration::from_millis(5);

pub(crate) struct Dealer {
    expected_readers: usize,
    buffer_bytes: usize,
    counters: Arc<Counters>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    queues: Queues,
    readers_to_come: usize,
    readers_met: u64,
    /// The readers of the next elements, by their numbers, if shares are equal.
    turns: VecDeque<u64>,
    is_asking_for_turns: bool,
    /// The part of the time blocked that a reader has been told.
    reported_nanos: u64,
    has_epochs: bool,
    has_ended: bool,
}

impl Dealer {
    pub(crate) fn new(readers: usize, options: &PublisherOptions, counters: Arc<Counters>) -> Self {
        let queues = Queues { has_equal_shares: options.equal_shares && readers > 1, ..Queues::default() };
        let state =
            State { queues, readers_to_come: readers, has_epochs: options.epochs, ..State::default() };
        let (buffer_bytes, state) = (options.buffer_bytes.get(), Mutex::new(state));
        Self { expected_readers: readers, buffer_bytes, counters, state, changed: Condvar::new() }
    }

    /// Does all that the queues allow.
    fn deal(self: &Arc<Self>, state: &mut State) {
        while state.may_deal() && self.deal_front(state) {}
        for index in 0..state.queues.readers.len() {
            self.tell_of_ends(state, index);
        }
        self.make_offers(state);
    }

    /// Says whether it has moved anything out of the common queue.
    fn deal_front(self: &Arc<Self>, state: &mut State) -> bool {
        let State { queues, turns, is_asking_for_turns, readers_to_come, .. } = state;
        match queues.common.front() {
            // A reader that missed it would be an epoch behind the others for good.
            Some(Item::EpochEnd) if !*is_asking_for_turns && *readers_to_come == 0 => {
                turns.clear();
                queues.spread_epoch_end();
                true
            }
            Some(Item::Element(element)) if queues.has_equal_shares => {
                let chosen = element.reader.and_then(|number| queues.find(number));
                if let Some(index) = chosen.or_else(|| queues.find(turns.pop_front()?)) {
                    queues.assign_front(index);
                    return true;
                }
                let waiting = queues.count_without_reader(OFFER_ELEMENTS);
                self.ask_for_turns(state, waiting);
                false
            }
            _ => false,
        }
    }

    /// Not while the first reader is in an earlier epoch, whose count it would spoil.
    fn ask_for_turns(self: &Arc<Self>, state: &mut State, count: usize) {
        let mut order: Vec<_> = state.queues.readers.iter().collect();
        order.sort_by_key(|reader| reader.id);
        let Some(first) =
            order.first().filter(|first| first.epochs_behind == 0 && !state.is_asking_for_turns)
        else {
            return;
        };
        let (dealer, order): (_, Vec<_>) = (self.clone(), order.iter().map(|reader| reader.number).collect());
        let take_turns = move |answer: Result<Fetched>| {
            let mut state = dealer.state.lock();
            state.is_asking_for_turns = false;
            // If it has failed, the reader's leaving follows.
            if let Some(first_turn) = answer.ok().and_then(|answer| numbers(&answer).next()) {
                let skipped = (first_turn % order.len() as u64) as usize;
                state.turns.extend(order.iter().cycle().skip(skipped).take(count));
                dealer.deal(&mut state);
            }
            dealer.changed.notify_all();
        };
        state.is_asking_for_turns = first.peer.fetch(Ask::Turns(count as u64).fetch(), take_turns).is_ok();
    }

    fn tell_of_ends(self: &Arc<Self>, state: &mut State, index: usize) {
        let is_all_dealt = state.has_ended && state.queues.common.is_empty();
        let reader = &mut state.queues.readers[index];
        if !reader.is_paused && matches!(reader.queue.front(), Some(Item::EpochEnd)) {
            reader.queue.pop_front();
            (reader.is_paused, reader.promised) = (true, 0);
            self.tell(reader, Ask::EndEpoch, |reader| {
                reader.is_paused = false;
                reader.epochs_behind -= 1;
            });
        }
        if is_all_dealt && reader.queue.is_empty() && reader.end == End::NotTold {
            reader.end = End::Told;
            self.tell(reader, Ask::End, |reader| reader.end = End::Known);
        }
    }

    /// A reader that does not answer leaves instead.
    fn tell(self: &Arc<Self>, reader: &Reader, ask: Ask, answered: fn(&mut Reader)) {
        let (dealer, number) = (self.clone(), reader.number);
        let _ = reader.peer.fetch(ask.fetch(), move |answer| {
            let mut state = dealer.state.lock();
            if let (Ok(_), Some(index)) = (answer, state.queues.find(number)) {
                answered(&mut state.queues.readers[index]);
                dealer.deal(&mut state);
                dealer.changed.notify_all();
            }
        });
    }

    fn make_offers(&self, state: &mut State) {
        let mut index = 0;
        while index < state.queues.readers.len() {
            let sizes = state.next_offer(index);
            if sizes.is_empty() {
                index += 1;
                continue;
            }
            let mut reader = state.queues.readers.remove(index);
            reader.promised = sizes.len();
            let blocked = self.counters.get(Count::BlockedNanos);
            let news = blocked - std::mem::replace(&mut state.reported_nanos, blocked);
            if let Some(request) = reader.parked.take() {
                answer(request, [news].into_iter().chain(sizes));
            }
            state.queues.readers.push(reader);
        }
    }

    fn lender(&self, peer: &Peer, invitation: Invitation, buffer_bytes: usize) -> Option<Arc<Lender>> {
        peer.shared_memory_counters()?;
        Lender::connect(invitation, self.buffer_bytes.saturating_add(buffer_bytes)).ok().map(Arc::new)
    }

    fn hand_over(&self, queues: &mut Queues, index: usize, request: Request, room: usize, limit: usize) {
        let reader = &mut queues.readers[index];
        reader.promised = reader.promised.saturating_sub(1);
        let number = reader.number;
        let len = queues.available(index).next().map(Outgoing::len);
        if len.is_some_and(|len| room < len && len <= limit) {
            // It was offered a later one. Next time it is offered this, whoever else was.
            queues.readers.iter_mut().for_each(|reader| reader.promised = 0);
            return answer(request, []);
        }
        let Some(element) = queues.take(index) else { return answer(request, []) };
        let len = element.len() as u64;
        match &*element.memory {
            _ if element.len() > limit => answer(request, [len]),
            Memory::Shared(slot) if element.reader == Some(number) => {
                request.peer().shared_memory_counters().inspect(|counters| counters.sent(len));
                self.counters.add(Count::Shared, 1);
                // Its room is free once the message has left, as that of a copy is.
                let numbers = [len, slot.lend()].map(u64::to_le_bytes).concat();
                request.reply(Bytes::from_owner(Lent(numbers, element)), Bytes::new());
            }
            _ => request.reply(Bytes::new(), Bytes::from_owner(element)),
        }
    }
}

/// The message that names an element's slot.
struct Lent(Vec<u8>, #[expect(dead_code, reason = "it is held")] Outgoing);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl State {
    fn add_reader(&mut self, peer: &Peer, id: u64, lender: Option<Arc<Lender>>, message_bytes: usize) {
        if self.has_epochs {
            let _ = peer.fetch(Ask::HasEpochs.fetch(), drop);
        }
        self.readers_met += 1;
        self.readers_to_come = self.readers_to_come.saturating_sub(1);
        // It joins the other readers' epoch, which this producer may have ended already.
        let epochs_behind = self.queues.readers.iter().map(|it| it.epochs_behind).min().unwrap_or(0);
        self.queues.readers.push(Reader {
            peer: peer.clone(),
            number: self.readers_met,
            id,
            lender,
            message_bytes,
            queue: (0..epochs_behind).map(|_| Item::EpochEnd).collect(),
            epochs_behind,
            is_paused: false,
            parked: None,
            promised: 0,
            end: End::NotTold,
        });
    }

    fn may_deal(&self) -> bool {
        let awaits_readers = self.queues.has_equal_shares && self.readers_to_come > 0;
        !self.queues.readers.is_empty() && !awaits_readers
    }

    /// The sizes to offer a reader now.
    fn next_offer(&self, index: usize) -> Vec<u64> {
        let Queues { readers, common, has_equal_shares } = &self.queues;
        if readers[index].parked.is_none() {
            return Vec::new();
        }
        let (promised, share) = if *has_equal_shares {
            (0, OFFER_ELEMENTS)
        } else {
            let promised: usize = readers.iter().map(|reader| reader.promised).sum();
            (promised, common.len().saturating_sub(promised).div_ceil(readers.len()))
        };
        let (mut sizes, mut total) = (Vec::new(), 0);
        for element in self.queues.available(index).skip(promised).take(share.min(OFFER_ELEMENTS)) {
            // One that is shared takes no time to move.
            total += if let Memory::Shared(_) = *element.memory { 0 } else { element.len() };
            if total > OFFER_BYTES && !sizes.is_empty() {
                break;
            }
            sizes.push(element.len() as u64);
        }
        sizes
    }
}

impl Party for Dealer {
    const ROLE: Role = Role::Publisher;

    /// A reader counts from its hello.
    fn joined(self: Arc<Self>, _: &Peer, _: &Url) {}

    fn asked(self: Arc<Self>, ask: Ask, request: Request) {
        let state = &mut *self.state.lock();
        let found = state.queues.readers.iter().position(|reader| reader.peer == *request.peer());
        match (ask, found) {
            (Ask::Hello { id, buffer_bytes, message_bytes, invitation }, None) => {
                let lender = invitation.and_then(|it| self.lender(request.peer(), it, buffer_bytes));
                state.add_reader(request.peer(), id, lender, message_bytes);
                answer(request, []);
            }
            (Ask::Offer, Some(index)) => {
                let reader = &mut state.queues.readers[index];
                (reader.promised, reader.parked) = (0, Some(request));
            }
            (Ask::Pass, Some(index)) => {
                state.queues.readers[index].promised = 0;
                answer(request, []);
            }
            (Ask::Take { room, limit }, Some(index)) => {
                self.hand_over(&mut state.queues, index, request, room, limit)
            }
            _ => refuse(request),
        }
        self.deal(state);
    }

    fn left(self: Arc<Self>, peer: &Peer, cause: Error) {
        let state = &mut *self.state.lock();
        let Some(index) = state.queues.readers.iter().position(|reader| reader.peer == *peer) else { return };
        let number = state.queues.readers[index].number;
        state.turns.retain(|&turn| turn != number);
        let stranded = state.queues.remove(index);
        if stranded > 0 {
            tracing::warn!(
                "the reader {} has left, with {stranded} element(s) of epochs that have ended",
                peer.name()
            );
        } else if !state.has_ended {
            tracing::info!(
                "the reader {} has left, with any elements that it had not read: {cause}",
                peer.name()
            );
        }
        // Trainers that start again do so together, and the first one back must not get everything.
        if state.queues.has_equal_shares && state.queues.readers.is_empty() && !state.has_ended {
            state.readers_to_come = self.expected_readers;
        }
        self.deal(state);
        self.changed.notify_all();
    }
}

impl Sink for Dealer {
    fn open(self: Arc<Self>, url: &Url, connections: &Arc<Connections>) -> Result<Url> {
        let dealer = self.clone();
        connections.on_stop(move || {
            let mut state = dealer.state.lock();
            state.queues.common.clear();
            state.queues.readers.clear();
        });
        meeting::open(self, url, connections)
    }

    /// A reader must not see another's element, so this needs to know whose the element will be.
    fn shared_memory(self: Arc<Self>, len: usize) -> Option<(u64, Option<Slot>)> {
        if len <= LONGEST_COPIED {
            return None;
        }
        let mut state = self.state.lock();
        let number = match &state.queues.readers[..] {
            readers if readers.iter().all(|reader| reader.lender.is_none()) => return None,
            [only] if self.expected_readers == 1 => only.number,
            _ if state.queues.has_equal_shares && state.may_deal() && state.queues.common.is_empty() => {
                if state.turns.is_empty() {
                    self.ask_for_turns(&mut state, 1);
                    self.changed.wait_while_for(&mut state, |state| state.is_asking_for_turns, TURN_TIMEOUT);
                }
                state.turns.pop_front()?
            }
            _ => return None,
        };
        let reader = &state.queues.readers[state.queues.find(number)?];
        // Shared memory is committed at once, which is a waste if the reader will refuse it.
        let lender = reader.lender.clone().filter(|_| len <= reader.message_bytes);
        let has_equal_shares = state.queues.has_equal_shares;
        drop(state);
        let slot = lender.and_then(|lender| lender.take(len));
        (has_equal_shares || slot.is_some()).then_some((number, slot))
    }

    fn push(self: Arc<Self>, element: Outgoing) {
        let mut state = self.state.lock();
        state.queues.common.push_back(Item::Element(element));
        self.deal(&mut state);
    }

    fn end_epoch(self: Arc<Self>) -> Result<()> {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.has_epochs, true) {
            for reader in &state.queues.readers {
                let _ = reader.peer.fetch(Ask::HasEpochs.fetch(), drop);
            }
        }
        state.queues.common.push_back(Item::EpochEnd);
        self.deal(&mut state);
        Ok(())
    }

    fn finish(self: Arc<Self>, until: Instant) -> bool {
        let mut state = self.state.lock();
        state.has_ended = true;
        self.deal(&mut state);
        let is_open = |it: &mut State| {
            it.readers_to_come > 0 || it.queues.readers.iter().any(|it| it.end != End::Known)
        };
        self.changed.wait_while_until(&mut state, is_open, until);
        !is_open(&mut state)
    }
}
