//! The reader's side: a thread for each publisher, which claims room in the inbox and then takes elements.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use tfwire::api::sync::{Condvar, Mutex};
use tfwire::{Code, Error, Fetched, Peer, Request, Result, Runtime};

use super::message::{Command, fetch_and_wait, numbers, refuse, respond};
use super::session::{self, SessionHandler};
use crate::inbox::{Claim, Inbox, Limits, too_large};
use crate::net::connections::spawn;
use crate::net::dialer::Dialer;
use crate::net::url::{Role, Url};
use crate::shared::SlotReader;
use crate::stats::Count;

/// Transfers in flight share the connection, so with many of them all would arrive late. Two offers are
/// enough to hide a round trip.
const OFFERS_IN_FLIGHT: usize = 2;

/// Delivers to `inbox` from `url` until the stream stops, and returns the URL with the port that was picked.
pub(crate) fn receive(url: &Url, inbox: &Arc<Inbox>, dialer: &Arc<Dialer>) -> Result<Url> {
    session::open(
        Arc::new(Receiver {
            runtime: dialer.connections().runtime.clone(),
            inbox: inbox.clone(),
            connections: Mutex::default(),
        }),
        url,
        dialer,
    )
}

struct Receiver {
    runtime: Runtime,
    inbox: Arc<Inbox>,
    connections: Mutex<Vec<Arc<PublisherConnection>>>,
}

struct PublisherConnection {
    peer: Peer,
    url: Arc<str>,
    inbox: Arc<Inbox>,
    slot_reader: Option<SlotReader>,
    order: Mutex<ReorderBuffer>,
    advanced: Condvar,
}

/// Puts events back in the order of their requests, since a small element can overtake a large one.
#[derive(Default)]
struct ReorderBuffer {
    /// The events from the oldest that has not been delivered. `None` is one that has not completed.
    events: VecDeque<Option<Event>>,
    /// How many events have been delivered.
    delivered: usize,
    is_over: bool,
}

enum Event {
    Taken(Claim, Result<Fetched>),
    EpochEnded(Request),
    Ended(Request),
    Lost(Error),
}

impl SessionHandler for Receiver {
    const ROLE: Role = Role::Reader;

    fn connected(self: Arc<Self>, peer: &Peer, url: &Url) {
        let (inbox, order, advanced) = (self.inbox.clone(), Mutex::default(), Condvar::new());
        let slot_reader = SlotReader::for_peer(peer, self.runtime.settings());
        let connection = Arc::new(PublisherConnection {
            peer: peer.clone(),
            url: url.text.clone(),
            inbox,
            slot_reader,
            order,
            advanced,
        });
        self.inbox.producer_joined();
        self.connections.lock().push(connection.clone());
        let running = connection.clone();
        if let Err(cause) = spawn(move || running.run()) {
            connection.fail(cause);
        }
    }

    fn handle(self: Arc<Self>, command: Command, request: Request) {
        match (self.connections.lock().iter().find(|connection| connection.peer == *request.peer()), command)
        {
            (Some(connection), Command::EndEpoch) => {
                connection.complete(connection.reserve_place(), Event::EpochEnded(request))
            }
            (Some(connection), Command::End) => {
                connection.complete(connection.reserve_place(), Event::Ended(request))
            }
            (Some(_), Command::HasEpochs) => {
                self.inbox.expect_epochs();
                respond(request, []);
            }
            (Some(_), Command::Turns(count)) => respond(request, [self.inbox.take_turns(count)]),
            _ => refuse(request),
        }
    }

    fn disconnected(self: Arc<Self>, peer: &Peer, cause: Error) {
        for connection in self.connections.lock().extract_if(.., |connection| connection.peer == *peer) {
            connection.fail(cause.clone());
        }
    }
}

impl PublisherConnection {
    fn run(self: Arc<Self>) {
        let slot_address = self.slot_reader.as_ref().map(SlotReader::slot_address);
        let Limits { bytes: buffer_bytes, message_bytes, .. } = self.inbox.limits();
        let hello = Command::Hello { id: self.inbox.id, buffer_bytes, message_bytes, slot_address };
        // If it fails, so does the first offer.
        let _ = self.peer.fetch(hello.fetch(), drop);
        let mut offers_end_at = VecDeque::new();
        loop {
            if let Err(cause) = self.take_offer() {
                return self.fail(cause);
            }
            let mut order = self.order.lock();
            offers_end_at.push_back(order.delivered + order.events.len());
            if offers_end_at.len() == OFFERS_IN_FLIGHT
                && let Some(oldest) = offers_end_at.pop_front()
            {
                self.advanced.wait_while(&mut order, |order| order.delivered < oldest);
            }
        }
    }

    fn take_offer(self: &Arc<Self>) -> Result<()> {
        let offer = fetch_and_wait(&self.peer, Command::Offer.fetch())?;
        let (limit, mut has_passed) = (self.inbox.limits().message_bytes, false);
        let mut numbers = numbers(&offer);
        self.inbox.counters.add(Count::BlockedNanos, numbers.next().unwrap_or(0));
        for size in numbers {
            let room = if size <= limit as u64 { size as usize } else { 0 };
            let pass = || {
                if !has_passed {
                    has_passed = self.peer.fetch(Command::Pass.fetch(), drop).is_ok();
                }
            };
            let claim = self.inbox.claim(room, pass)?;
            let (connection, place) = (self.clone(), self.reserve_place());
            let taken = move |result| connection.complete(place, Event::Taken(claim, result));
            if let Err(cause) = self.peer.fetch(Command::Take { room, limit }.fetch(), taken) {
                self.complete(place, Event::Lost(cause.clone()));
                return Err(cause);
            }
            if has_passed {
                break;
            }
        }
        Ok(())
    }

    fn fail(&self, cause: Error) {
        self.complete(self.reserve_place(), Event::Lost(cause));
    }

    /// Reserves the next place in the order, which must then be [completed](Self::complete).
    fn reserve_place(&self) -> usize {
        let mut order = self.order.lock();
        order.events.push_back(None);
        order.delivered + order.events.len() - 1
    }

    fn complete(&self, place: usize, event: Event) {
        let order = &mut *self.order.lock();
        order.events[place - order.delivered] = Some(event);
        while let Some(event) = order.events.front_mut().and_then(Option::take) {
            order.events.pop_front();
            order.delivered += 1;
            if !order.is_over {
                order.is_over = !self.deliver(event);
            }
        }
        self.advanced.notify_one();
    }

    fn read_slot(&self, slot: u64, len: u64) -> Result<Vec<Bytes>> {
        let unexpected =
            || Code::DataLoss.because("the publisher used shared memory, which this reader did not offer");
        let data = self.slot_reader.as_ref().ok_or_else(unexpected)?.read_slot(slot, len as usize)?;
        if let Some(counters) = self.peer.shared_memory_counters() {
            counters.received(len);
        }
        self.inbox.counters.add(Count::Shared, 1);
        Ok(vec![data])
    }

    /// Hands an event to the inbox, and returns whether more may follow.
    fn deliver(&self, event: Event) -> bool {
        match event {
            Event::Taken(claim, Ok(Fetched { data, .. })) if !data.is_empty() => {
                claim.deliver(&self.url, Ok(vec![Bytes::from_owner(data)]));
            }
            Event::Taken(claim, Ok(fetched)) => {
                let mut numbers = numbers(&fetched);
                match (numbers.next(), numbers.next()) {
                    (Some(len), Some(slot)) => claim.deliver(&self.url, self.read_slot(slot, len)),
                    (Some(len), None) => {
                        claim.deliver(&self.url, Err(too_large(len, self.inbox.limits().message_bytes)))
                    }
                    (None, _) => {}
                }
            }
            Event::EpochEnded(request) => self.inbox.producer_ended_epoch(request),
            Event::Ended(request) => {
                self.inbox.producer_left(&self.peer, Ok(()));
                respond(request, []);
                return false;
            }
            Event::Taken(_, Err(cause)) | Event::Lost(cause) => {
                let (url, name, cause) = (&self.url, self.peer.name(), self.peer.failure().unwrap_or(&cause));
                let problem =
                    format!("{url}: the publisher ({name}) was lost before it closed the stream: {cause}");
                // TensorFlow would turn an Unavailable from a dataset into an Internal.
                self.inbox.producer_left(&self.peer, Err(Code::Aborted.because(problem)));
                self.peer.close();
                return false;
            }
        }
        true
    }
}
