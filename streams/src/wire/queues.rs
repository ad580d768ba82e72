//! The elements that wait at a publisher, and which reader may take them.
//!
//! Elements wait in one queue, from which any reader takes. The end of an epoch is for every reader, so when
//! it reaches the front each gets a copy in a queue of its own. With equal shares the elements go there too.

use std::collections::VecDeque;
use std::sync::Arc;

use tfwire::{Peer, Request};

use crate::outbox::Outgoing;
use crate::shared::SlotWriter;

pub(super) enum Item {
    Element(Outgoing),
    EpochEnd,
}

pub(super) struct ReaderConnection {
    pub(super) peer: Peer,
    /// Numbers the connections of this publisher.
    pub(super) number: u64,
    /// The reader's own id, from its `Hello`.
    pub(super) id: u64,
    pub(super) slot_writer: Option<Arc<SlotWriter>>,
    /// The most that it takes in one message.
    pub(super) message_bytes: usize,
    pub(super) queue: VecDeque<Item>,
    /// How many ends of epochs are in its queue, or have been sent to it and not answered.
    pub(super) epochs_behind: usize,
    /// It has been told of an epoch's end, and waits for its other producers.
    pub(super) is_paused: bool,
    /// Its `Offer` request, while there is nothing to offer.
    pub(super) pending_offer: Option<Request>,
    /// How many elements it has been offered and not taken. That many are not offered to other readers.
    pub(super) offered: usize,
    pub(super) end: EndState,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum EndState {
    NotSent,
    Sent,
    Acknowledged,
}

#[derive(Default)]
pub(super) struct Queues {
    pub(super) common: VecDeque<Item>,
    /// Ordered by their last offer, the oldest first.
    pub(super) readers: Vec<ReaderConnection>,
    pub(super) has_equal_shares: bool,
}

impl Queues {
    pub(super) fn find(&self, number: u64) -> Option<usize> {
        self.readers.iter().position(|reader| reader.number == number)
    }

    /// The elements that a reader may take now, in order.
    pub(super) fn available(&self, index: usize) -> impl Iterator<Item = &Outgoing> {
        let reader = &self.readers[index];
        let queue = if self.takes_from_common(index) { &self.common } else { &reader.queue };
        queue.iter().map_while(move |item| match item {
            // The element is in memory that another reader has mapped, so only that reader may take it.
            Item::Element(element)
                if element.reader.is_some_and(|it| it != reader.number && self.find(it).is_some()) =>
            {
                None
            }
            Item::Element(element) if !reader.is_paused => Some(element),
            _ => None,
        })
    }

    /// Takes the first of those that are [available](Self::available).
    pub(super) fn take(&mut self, index: usize) -> Option<Outgoing> {
        self.available(index).next()?;
        let queue =
            if self.takes_from_common(index) { &mut self.common } else { &mut self.readers[index].queue };
        match queue.pop_front()? {
            Item::Element(element) => Some(element),
            Item::EpochEnd => None,
        }
    }

    fn takes_from_common(&self, index: usize) -> bool {
        !self.has_equal_shares && self.readers[index].queue.is_empty()
    }

    /// How many of this epoch's first `limit` elements in the common queue are not yet assigned to a reader.
    pub(super) fn count_without_reader(&self, limit: usize) -> usize {
        let readers = self.common.iter().take(limit).map_while(|item| match item {
            Item::Element(element) => Some(element.reader.and_then(|number| self.find(number))),
            Item::EpochEnd => None,
        });
        readers.filter(Option::is_none).count()
    }

    /// Moves the front of the common queue to one reader's.
    pub(super) fn assign_front(&mut self, index: usize) {
        self.readers[index].queue.extend(self.common.pop_front());
    }

    /// Moves the end of an epoch from the front of the common queue to every reader's.
    pub(super) fn distribute_epoch_end(&mut self) {
        self.common.pop_front();
        for reader in &mut self.readers {
            reader.queue.push_back(Item::EpochEnd);
            reader.epochs_behind += 1;
        }
    }

    /// Removes a reader, and returns its elements of the current epoch to the common queue. Returns how many
    /// elements of earlier epochs it had, which are dropped.
    ///
    /// The last reader returns everything, so that the next reader finds all its producers in the same epoch.
    pub(super) fn remove(&mut self, index: usize) -> usize {
        let ReaderConnection { mut queue, is_paused, .. } = self.readers.remove(index);
        if self.readers.is_empty() {
            if is_paused {
                queue.push_front(Item::EpochEnd);
            }
            queue.append(&mut self.common);
            self.common = queue;
            return 0;
        }
        while let Some(element @ Item::Element(_)) = queue.pop_back() {
            self.common.push_front(element);
        }
        queue.iter().filter(|item| matches!(item, Item::Element(_))).count()
    }
}
