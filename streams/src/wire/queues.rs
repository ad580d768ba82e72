//! What waits at a publisher, and which reader may take it.
//!
//! Elements wait in one queue, from which any reader takes. The end of an epoch is for every reader, so when
//! it reaches the front each gets a copy in a queue of its own. With equal shares the elements go there too.

use std::collections::VecDeque;
use std::sync::Arc;

use tfwire::{Peer, Request};

use crate::memory::Outgoing;
use crate::shared::Lender;

pub(super) enum Item {
    Element(Outgoing),
    EpochEnd,
}

pub(super) struct Reader {
    pub(super) peer: Peer,
    /// Different for each connection.
    pub(super) number: u64,
    /// As it has said in its hello.
    pub(super) id: u64,
    pub(super) lender: Option<Arc<Lender>>,
    /// The most that it takes in one message.
    pub(super) message_bytes: usize,
    pub(super) queue: VecDeque<Item>,
    /// The ends of epochs that are in its queue, or that it has yet to answer.
    pub(super) epochs_behind: usize,
    /// It has been told of an epoch's end, and waits for its other producers.
    pub(super) is_paused: bool,
    /// Its request for an offer.
    pub(super) parked: Option<Request>,
    /// How many elements it has been offered and not taken. So many are offered to nobody else.
    pub(super) promised: usize,
    pub(super) end: End,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    NotTold,
    Told,
    Known,
}

#[derive(Default)]
pub(super) struct Queues {
    pub(super) common: VecDeque<Item>,
    /// The one that was offered something longest ago is first.
    pub(super) readers: Vec<Reader>,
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
            // It lies in another reader's memory, where nothing of this one's may be.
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

    /// Among the first `limit` elements of this epoch in the common queue, how many are not yet any reader's.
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
    pub(super) fn spread_epoch_end(&mut self) {
        self.common.pop_front();
        for reader in &mut self.readers {
            reader.queue.push_back(Item::EpochEnd);
            reader.epochs_behind += 1;
        }
    }

    /// Gives a reader's elements of the current epoch to the others, and returns how many earlier ones it had.
    ///
    /// The last reader gives back everything, so that the next finds all its producers in one epoch.
    pub(super) fn remove(&mut self, index: usize) -> usize {
        let Reader { mut queue, is_paused, .. } = self.readers.remove(index);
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
