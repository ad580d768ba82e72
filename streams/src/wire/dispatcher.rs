//! The publisher's side: it dispatches [its queues](super::queues) to the readers that ask for elements.
//!
//! With equal shares, elements go to the readers round-robin. Every producer sorts the readers in the same
//! order, and the first reader hands out the turns of each epoch to all producers. So no two readers' shares
//! differ by more than one, however many producers there are.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tfwire::api::sync::{Condvar, Mutex};
use tfwire::{Error, Fetched, Peer, Request, Result};

use super::message::{Command, numbers, refuse, respond};
use super::queues::{EndState, Item, Queues, ReaderConnection};
use super::session::{self, SessionHandler};
use crate::PublisherOptions;
use crate::net::dialer::Dialer;
use crate::net::url::{Role, Url};
use crate::outbox::{MessageMemory, Outgoing, Sink};
use crate::shared::{MAX_COPIED, Slot, SlotAddress, SlotWriter};
use crate::stats::{Count, Counters};

/// Small elements share an offer, so that they do not each cost a round trip.
const OFFER_ELEMENTS: usize = 256;
const OFFER_BYTES: usize = 4 << 20;
/// How long a new element waits to learn which reader gets it. After that it is written to private memory.
const TURN_TIMEOUT: Duration = Duration::from_millis(5);

pub(crate) struct Dispatcher {
    expected_readers: usize,
    buffer_bytes: usize,
    counters: Arc<Counters>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    queues: Queues,
    missing_readers: usize,
    last_reader_number: u64,
    /// With equal shares, the numbers of the readers that get the next elements.
    turns: VecDeque<u64>,
    is_asking_for_turns: bool,
    /// How much of the time spent blocked has been reported to readers.
    reported_nanos: u64,
    has_epochs: bool,
    has_ended: bool,
}

impl Dispatcher {
    pub(crate) fn new(readers: usize, options: &PublisherOptions, counters: Arc<Counters>) -> Self {
        let queues = Queues { has_equal_shares: options.equal_shares && readers > 1, ..Queues::default() };
        let state =
            State { queues, missing_readers: readers, has_epochs: options.epochs, ..State::default() };
        let (buffer_bytes, state) = (options.buffer_bytes.get(), Mutex::new(state));
        Self { expected_readers: readers, buffer_bytes, counters, state, changed: Condvar::new() }
    }

    /// Assigns elements, announces ends and makes offers, as far as the queues allow.
    fn dispatch(self: &Arc<Self>, state: &mut State) {
        while state.may_dispatch() {
            if !self.dispatch_front(state) {
                break;
            }
        }
        for index in 0..state.queues.readers.len() {
            self.announce_ends(state, index);
        }
        self.make_offers(state);
    }

    /// Returns whether it moved an item out of the common queue.
    fn dispatch_front(self: &Arc<Self>, state: &mut State) -> bool {
        let State { queues, turns, is_asking_for_turns, missing_readers, .. } = state;
        match queues.common.front() {
            // Wait for all readers: one that missed this end would stay an epoch behind the others.
            Some(Item::EpochEnd) if !*is_asking_for_turns && *missing_readers == 0 => {
                turns.clear();
                queues.distribute_epoch_end();
                true
            }
            Some(Item::Element(element)) if queues.has_equal_shares => {
                let mut chosen = element.reader.and_then(|number| queues.find(number));
                if chosen.is_none()
                    && let Some(number) = turns.pop_front()
                {
                    chosen = queues.find(number);
                }
                if let Some(index) = chosen {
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

    /// Does nothing while the first reader is in an earlier epoch, since the turns would be counted in that
    /// one.
    fn ask_for_turns(self: &Arc<Self>, state: &mut State, count: usize) {
        let mut order: Vec<_> = state.queues.readers.iter().collect();
        order.sort_by_key(|reader| reader.id);
        let Some(first) =
            order.first().filter(|first| first.epochs_behind == 0 && !state.is_asking_for_turns)
        else {
            return;
        };
        let (dispatcher, order): (_, Vec<_>) =
            (self.clone(), order.iter().map(|reader| reader.number).collect());
        let take_turns = move |response: Result<Fetched>| {
            let mut state = dispatcher.state.lock();
            state.is_asking_for_turns = false;
            // On failure the connection is ending, and `disconnected` follows.
            if let Some(first_turn) = response.ok().and_then(|response| numbers(&response).next()) {
                let skipped = (first_turn % order.len() as u64) as usize;
                state.turns.extend(order.iter().cycle().skip(skipped).take(count));
                dispatcher.dispatch(&mut state);
            }
            dispatcher.changed.notify_all();
        };
        state.is_asking_for_turns =
            first.peer.fetch(Command::Turns(count as u64).fetch(), take_turns).is_ok();
    }

    fn announce_ends(self: &Arc<Self>, state: &mut State, index: usize) {
        let is_all_dispatched = state.has_ended && state.queues.common.is_empty();
        let reader = &mut state.queues.readers[index];
        if !reader.is_paused && matches!(reader.queue.front(), Some(Item::EpochEnd)) {
            reader.queue.pop_front();
            reader.is_paused = true;
            reader.offered = 0;
            self.send_command(reader, Command::EndEpoch, |reader| {
                reader.is_paused = false;
                reader.epochs_behind -= 1;
            });
        }
        if is_all_dispatched && reader.queue.is_empty() && reader.end == EndState::NotSent {
            reader.end = EndState::Sent;
            self.send_command(reader, Command::End, |reader| reader.end = EndState::Acknowledged);
        }
    }

    /// Sends a command, and calls `answered` on its response. If it fails, `disconnected` follows instead.
    fn send_command(
        self: &Arc<Self>,
        reader: &ReaderConnection,
        command: Command,
        answered: fn(&mut ReaderConnection),
    ) {
        let (dispatcher, number) = (self.clone(), reader.number);
        let _ = reader.peer.fetch(command.fetch(), move |response| {
            let mut state = dispatcher.state.lock();
            if let (Ok(_), Some(index)) = (response, state.queues.find(number)) {
                answered(&mut state.queues.readers[index]);
                dispatcher.dispatch(&mut state);
                dispatcher.changed.notify_all();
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
            reader.offered = sizes.len();
            let blocked = self.counters.get(Count::BlockedNanos);
            let unreported = blocked - state.reported_nanos;
            state.reported_nanos = blocked;
            if let Some(request) = reader.pending_offer.take() {
                respond(request, [unreported].into_iter().chain(sizes));
            }
            state.queues.readers.push(reader);
        }
    }

    fn connect_slots(
        &self,
        peer: &Peer,
        slot_address: SlotAddress,
        buffer_bytes: usize,
    ) -> Option<Arc<SlotWriter>> {
        peer.shared_memory_counters()?;
        SlotWriter::connect(slot_address, self.buffer_bytes.saturating_add(buffer_bytes)).ok().map(Arc::new)
    }

    fn send_element(&self, queues: &mut Queues, index: usize, request: Request, room: usize, limit: usize) {
        let reader = &mut queues.readers[index];
        reader.offered = reader.offered.saturating_sub(1);
        let number = reader.number;
        let len = queues.available(index).next().map(Outgoing::len);
        if len.is_some_and(|len| room < len && len <= limit) {
            // The reader made room for a later, smaller element. Clear all offers, so that it is offered this
            // one next.
            for reader in &mut queues.readers {
                reader.offered = 0;
            }
            return respond(request, []);
        }
        let Some(element) = queues.take(index) else { return respond(request, []) };
        let len = element.len() as u64;
        match &*element.memory {
            _ if element.len() > limit => respond(request, [len]),
            MessageMemory::Shared(slot) if element.reader == Some(number) => {
                if let Some(counters) = request.peer().shared_memory_counters() {
                    counters.sent(len);
                }
                self.counters.add(Count::Shared, 1);
                // The element counts against the buffer until this response is sent, as a copied one does.
                let numbers = [len, slot.hand_over()].map(u64::to_le_bytes).concat();
                request.reply(Bytes::from_owner(SlotResponse(numbers, element)), Bytes::new());
            }
            _ => request.reply(Bytes::new(), Bytes::from_owner(element)),
        }
    }
}

/// The response that names an element's slot. It keeps the element alive until it is sent.
struct SlotResponse(Vec<u8>, #[expect(dead_code, reason = "it is held")] Outgoing);

impl AsRef<[u8]> for SlotResponse {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl State {
    fn add_reader(
        &mut self,
        peer: &Peer,
        id: u64,
        slot_writer: Option<Arc<SlotWriter>>,
        message_bytes: usize,
    ) {
        if self.has_epochs {
            let _ = peer.fetch(Command::HasEpochs.fetch(), drop);
        }
        self.last_reader_number += 1;
        self.missing_readers = self.missing_readers.saturating_sub(1);
        // A new reader joins the other readers' epoch, which this producer may have ended already.
        let epochs_behind = self.queues.readers.iter().map(|it| it.epochs_behind).min().unwrap_or(0);
        self.queues.readers.push(ReaderConnection {
            peer: peer.clone(),
            number: self.last_reader_number,
            id,
            slot_writer,
            message_bytes,
            queue: (0..epochs_behind).map(|_| Item::EpochEnd).collect(),
            epochs_behind,
            is_paused: false,
            pending_offer: None,
            offered: 0,
            end: EndState::NotSent,
        });
    }

    fn may_dispatch(&self) -> bool {
        let awaits_readers = self.queues.has_equal_shares && self.missing_readers > 0;
        !self.queues.readers.is_empty() && !awaits_readers
    }

    /// The sizes to offer a reader now.
    fn next_offer(&self, index: usize) -> Vec<u64> {
        let Queues { readers, common, has_equal_shares } = &self.queues;
        if readers[index].pending_offer.is_none() {
            return Vec::new();
        }
        let (offered, share) = if *has_equal_shares {
            (0, OFFER_ELEMENTS)
        } else {
            let offered: usize = readers.iter().map(|reader| reader.offered).sum();
            (offered, common.len().saturating_sub(offered).div_ceil(readers.len()))
        };
        let (mut sizes, mut total) = (Vec::new(), 0);
        for element in self.queues.available(index).skip(offered).take(share.min(OFFER_ELEMENTS)) {
            // An element in shared memory takes no time to transfer.
            total += if let MessageMemory::Shared(_) = *element.memory { 0 } else { element.len() };
            if total > OFFER_BYTES && !sizes.is_empty() {
                break;
            }
            sizes.push(element.len() as u64);
        }
        sizes
    }
}

impl SessionHandler for Dispatcher {
    const ROLE: Role = Role::Publisher;

    /// A reader counts only from its `Hello`.
    fn connected(self: Arc<Self>, _: &Peer, _: &Url) {}

    fn handle(self: Arc<Self>, command: Command, request: Request) {
        let state = &mut *self.state.lock();
        let found = state.queues.readers.iter().position(|reader| reader.peer == *request.peer());
        match (command, found) {
            (Command::Hello { id, buffer_bytes, message_bytes, slot_address }, None) => {
                let slot_writer =
                    slot_address.and_then(|it| self.connect_slots(request.peer(), it, buffer_bytes));
                state.add_reader(request.peer(), id, slot_writer, message_bytes);
                respond(request, []);
            }
            (Command::Offer, Some(index)) => {
                let reader = &mut state.queues.readers[index];
                reader.offered = 0;
                reader.pending_offer = Some(request);
            }
            (Command::Pass, Some(index)) => {
                state.queues.readers[index].offered = 0;
                respond(request, []);
            }
            (Command::Take { room, limit }, Some(index)) => {
                self.send_element(&mut state.queues, index, request, room, limit)
            }
            _ => refuse(request),
        }
        self.dispatch(state);
    }

    fn disconnected(self: Arc<Self>, peer: &Peer, cause: Error) {
        let state = &mut *self.state.lock();
        let Some(index) = state.queues.readers.iter().position(|reader| reader.peer == *peer) else { return };
        let number = state.queues.readers[index].number;
        state.turns.retain(|&turn| turn != number);
        let stranded = state.queues.remove(index);
        if stranded > 0 {
            tracing::warn!(
                "the reader {} has disconnected, so {stranded} element(s) of ended epochs are dropped",
                peer.name()
            );
        } else if !state.has_ended {
            tracing::info!(
                "the reader {} has disconnected, and any elements that it had not read are lost: {cause}",
                peer.name()
            );
        }
        // Trainers restart together, so wait for all of them again: the first one back must not get
        // everything.
        if state.queues.has_equal_shares && state.queues.readers.is_empty() && !state.has_ended {
            state.missing_readers = self.expected_readers;
        }
        self.dispatch(state);
        self.changed.notify_all();
    }
}

impl Sink for Dispatcher {
    fn open(self: Arc<Self>, url: &Url, dialer: &Arc<Dialer>) -> Result<Url> {
        let dispatcher = self.clone();
        dialer.connections().on_stop(move || {
            let mut state = dispatcher.state.lock();
            state.queues.common.clear();
            state.queues.readers.clear();
        });
        session::open(self, url, dialer)
    }

    /// A reader must not see another's element, so shared memory is used only if the element's reader is
    /// known.
    fn shared_memory(self: Arc<Self>, len: usize) -> Option<(u64, Option<Slot>)> {
        if len <= MAX_COPIED {
            return None;
        }
        let mut state = self.state.lock();
        let number = match &state.queues.readers[..] {
            readers if readers.iter().all(|reader| reader.slot_writer.is_none()) => return None,
            [only] if self.expected_readers == 1 => only.number,
            _ if state.queues.has_equal_shares && state.may_dispatch() && state.queues.common.is_empty() => {
                if state.turns.is_empty() {
                    self.ask_for_turns(&mut state, 1);
                    self.changed.wait_while_for(&mut state, |state| state.is_asking_for_turns, TURN_TIMEOUT);
                }
                state.turns.pop_front()?
            }
            _ => return None,
        };
        let reader = &state.queues.readers[state.queues.find(number)?];
        // Shared memory is allocated at once, which is a waste if the reader will refuse the element as too
        // large.
        let slot_writer = reader.slot_writer.clone().filter(|_| len <= reader.message_bytes);
        let has_equal_shares = state.queues.has_equal_shares;
        drop(state);
        let slot = slot_writer.and_then(|slot_writer| slot_writer.take(len));
        (has_equal_shares || slot.is_some()).then_some((number, slot))
    }

    fn push(self: Arc<Self>, element: Outgoing) {
        let mut state = self.state.lock();
        state.queues.common.push_back(Item::Element(element));
        self.dispatch(&mut state);
    }

    fn end_epoch(self: Arc<Self>) -> Result<()> {
        let mut state = self.state.lock();
        if !state.has_epochs {
            state.has_epochs = true;
            for reader in &state.queues.readers {
                let _ = reader.peer.fetch(Command::HasEpochs.fetch(), drop);
            }
        }
        state.queues.common.push_back(Item::EpochEnd);
        self.dispatch(&mut state);
        Ok(())
    }

    fn finish(self: Arc<Self>, until: Instant) -> bool {
        let mut state = self.state.lock();
        state.has_ended = true;
        self.dispatch(&mut state);
        let is_open = |it: &mut State| {
            it.missing_readers > 0 || it.queues.readers.iter().any(|it| it.end != EndState::Acknowledged)
        };
        self.changed.wait_while_until(&mut state, is_open, until);
        !is_open(&mut state)
    }
}
