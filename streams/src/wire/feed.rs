//! The reader's side: for each publisher a thread that claims room and takes elements.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use tfwire::api::sync::{Condvar, Mutex};
use tfwire::{Code, Error, Fetched, Peer, Request, Result, Runtime};

use super::meeting::{self, Party};
use super::message::{Ask, answer, numbers, refuse, start};
use crate::connections::{Connections, spawn};
use crate::inbox::{Claim, Inbox, Limits, too_large};
use crate::shared::Borrower;
use crate::stats::Count;
use crate::url::{Role, Url};

/// Tensors in flight take turns, so that many would all arrive late. Two offers hide a round trip.
const OFFERS_IN_FLIGHT: usize = 2;

/// Delivers to `inbox` from `url` until the stop, and returns the URL with the port that was picked.
pub(crate) fn receive(url: &Url, inbox: &Arc<Inbox>, connections: &Arc<Connections>) -> Result<Url> {
    meeting::open(
        Arc::new(Feeds {
            runtime: connections.runtime.clone(),
            inbox: inbox.clone(),
            feeds: Mutex::default(),
        }),
        url,
        connections,
    )
}

struct Feeds {
    runtime: Runtime,
    inbox: Arc<Inbox>,
    feeds: Mutex<Vec<Arc<Feed>>>,
}

struct Feed {
    peer: Peer,
    url: Arc<str>,
    inbox: Arc<Inbox>,
    borrower: Option<Borrower>,
    order: Mutex<Order>,
    advanced: Condvar,
}

/// Puts what happens back in the order in which it was asked for: a small element overtakes a large one.
#[derive(Default)]
struct Order {
    /// From the oldest that has not happened.
    events: VecDeque<Option<Event>>,
    /// How many came before those.
    passed: usize,
    is_over: bool,
}

enum Event {
    Taken(Claim, Result<Fetched>),
    EpochEnded(Request),
    Ended(Request),
    Lost(Error),
}

impl Party for Feeds {
    const ROLE: Role = Role::Reader;

    fn joined(self: Arc<Self>, peer: &Peer, url: &Url) {
        let (inbox, order, advanced) = (self.inbox.clone(), Mutex::default(), Condvar::new());
        let borrower = Borrower::for_peer(peer, self.runtime.settings());
        let feed =
            Arc::new(Feed { peer: peer.clone(), url: url.text.clone(), inbox, borrower, order, advanced });
        self.inbox.producer_joined();
        self.feeds.lock().push(feed.clone());
        let running = feed.clone();
        if let Err(cause) = spawn(move || running.run()) {
            feed.lose(cause);
        }
    }

    fn asked(self: Arc<Self>, ask: Ask, request: Request) {
        match (self.feeds.lock().iter().find(|feed| feed.peer == *request.peer()), ask) {
            (Some(feed), Ask::EndEpoch) => feed.happen(feed.expect(), Event::EpochEnded(request)),
            (Some(feed), Ask::End) => feed.happen(feed.expect(), Event::Ended(request)),
            (Some(_), Ask::HasEpochs) => {
                self.inbox.expect_epochs();
                answer(request, []);
            }
            (Some(_), Ask::Turns(count)) => answer(request, [self.inbox.take_turns(count)]),
            _ => refuse(request),
        }
    }

    fn left(self: Arc<Self>, peer: &Peer, cause: Error) {
        self.feeds.lock().extract_if(.., |feed| feed.peer == *peer).for_each(|feed| feed.lose(cause.clone()));
    }
}

impl Feed {
    fn run(self: Arc<Self>) {
        let invitation = self.borrower.as_ref().map(Borrower::invitation);
        let Limits { bytes: buffer_bytes, message_bytes, .. } = self.inbox.limits();
        let hello = Ask::Hello { id: self.inbox.id, buffer_bytes, message_bytes, invitation };
        // If it fails, so does the first offer.
        let _ = self.peer.fetch(hello.fetch(), drop);
        let mut offers_end_at = VecDeque::new();
        loop {
            if let Err(cause) = self.take_an_offer() {
                return self.lose(cause);
            }
            let mut order = self.order.lock();
            offers_end_at.push_back(order.passed + order.events.len());
            if offers_end_at.len() == OFFERS_IN_FLIGHT
                && let Some(oldest) = offers_end_at.pop_front()
            {
                self.advanced.wait_while(&mut order, |order| order.passed < oldest);
            }
        }
    }

    fn take_an_offer(self: &Arc<Self>) -> Result<()> {
        let offer = start(&self.peer, Ask::Offer.fetch())()?;
        let (limit, mut has_passed) = (self.inbox.limits().message_bytes, false);
        let mut numbers = numbers(&offer);
        self.inbox.counters.add(Count::BlockedNanos, numbers.next().unwrap_or(0));
        for size in numbers {
            let room = if size <= limit as u64 { size as usize } else { 0 };
            let pass = || has_passed = has_passed || self.peer.fetch(Ask::Pass.fetch(), drop).is_ok();
            let claim = self.inbox.claim(room, pass)?;
            let (feed, place) = (self.clone(), self.expect());
            let taken = move |result| feed.happen(place, Event::Taken(claim, result));
            if let Err(cause) = self.peer.fetch(Ask::Take { room, limit }.fetch(), taken) {
                self.happen(place, Event::Lost(cause.clone()));
                return Err(cause);
            }
            if has_passed {
                break;
            }
        }
        Ok(())
    }

    fn lose(&self, cause: Error) {
        self.happen(self.expect(), Event::Lost(cause));
    }

    /// Keeps a place in the order, at which something must [happen](Self::happen).
    fn expect(&self) -> usize {
        let mut order = self.order.lock();
        order.events.push_back(None);
        order.passed + order.events.len() - 1
    }

    fn happen(&self, place: usize, event: Event) {
        let order = &mut *self.order.lock();
        order.events[place - order.passed] = Some(event);
        while let Some(event) = order.events.front_mut().and_then(Option::take) {
            order.events.pop_front();
            order.passed += 1;
            if !order.is_over {
                order.is_over = !self.pass_on(event);
            }
        }
        self.advanced.notify_one();
    }

    fn borrow(&self, slot: u64, len: u64) -> Result<Vec<Bytes>> {
        let unasked = || Code::DataLoss.because("the publisher has named shared memory unasked");
        let data = self.borrower.as_ref().ok_or_else(unasked)?.borrow(slot, len as usize)?;
        self.peer.shared_memory_counters().inspect(|counters| counters.received(len));
        self.inbox.counters.add(Count::Shared, 1);
        Ok(vec![data])
    }

    /// Says whether more may follow.
    fn pass_on(&self, event: Event) -> bool {
        match event {
            Event::Taken(claim, Ok(Fetched { data, .. })) if !data.is_empty() => {
                claim.deliver(&self.url, Ok(vec![Bytes::from_owner(data)]));
            }
            Event::Taken(claim, Ok(fetched)) => {
                let mut numbers = numbers(&fetched);
                match (numbers.next(), numbers.next()) {
                    (Some(len), Some(slot)) => claim.deliver(&self.url, self.borrow(slot, len)),
                    (Some(len), None) => {
                        claim.deliver(&self.url, Err(too_large(len, self.inbox.limits().message_bytes)))
                    }
                    (None, _) => {}
                }
            }
            Event::EpochEnded(request) => self.inbox.producer_ended_epoch(request),
            Event::Ended(request) => {
                self.inbox.producer_left(&self.peer, Ok(()));
                answer(request, []);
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
