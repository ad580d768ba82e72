//! Tag matching: the messages that no sequence waits for yet, and the sequences whose messages have not come.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use crate::Rank;
use crate::network::{Header, LastStart, Token};

pub(crate) struct Inbox<M> {
    unexpected: FxHashMap<(Rank, Header), (LastStart, M)>,
    posted: FxHashMap<(Rank, Header), Token>,
}

impl<M> Inbox<M> {
    pub(crate) fn new() -> Self {
        Self { unexpected: FxHashMap::default(), posted: FxHashMap::default() }
    }

    /// The message, if it has come. Otherwise [`deliver`](Self::deliver) will return `token`.
    pub(crate) fn take_or_post(
        &mut self,
        from: Rank,
        header: Header,
        token: Token,
    ) -> Option<(LastStart, M)> {
        let message = self.unexpected.remove(&(from, header));
        if message.is_none() {
            self.posted.insert((from, header), token);
        }
        message
    }

    pub(crate) fn withdraw(&mut self, from: Rank, header: Header) {
        self.posted.remove(&(from, header));
    }

    /// Keeps a message, unless a sequence waits for it.
    pub(crate) fn deliver(
        &mut self,
        from: Rank,
        header: Header,
        last_start: LastStart,
        message: M,
    ) -> Option<(Token, M)> {
        match self.posted.entry((from, header)) {
            Entry::Occupied(posted) => Some((posted.remove(), message)),
            Entry::Vacant(_) => {
                self.unexpected.insert((from, header), (last_start, message));
                None
            }
        }
    }

    /// Discards the messages that will never be wanted.
    pub(crate) fn retain(&mut self, is_wanted: impl Fn(&Header) -> bool) {
        self.unexpected.retain(|(_, header), _| is_wanted(header));
    }

    /// The sequences that wait for a rank.
    pub(crate) fn waiting_for(&self, rank: Rank) -> impl Iterator<Item = (Header, Token)> {
        self.posted
            .iter()
            .filter(move |((from, _), _)| *from == rank)
            .map(|((_, header), token)| (*header, *token))
    }

    #[cfg(test)]
    pub(crate) fn is_empty(&self) -> bool {
        self.unexpected.is_empty() && self.posted.is_empty()
    }
}
