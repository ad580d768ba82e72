//! How many connections of an endpoint have chunks in flight. They share its cores and network cards.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Clones are the same count.
#[derive(Clone, Default)]
pub(crate) struct Senders(Arc<AtomicUsize>);

impl Senders {
    pub(crate) fn count(&self) -> usize {
        self.0.load(Relaxed)
    }
}

/// One connection's part in the count.
pub(super) struct Sender {
    all: Senders,
    is_sending: bool,
}

impl Sender {
    pub(super) fn new(all: Senders) -> Self {
        Self { all, is_sending: false }
    }

    pub(super) fn set_sending(&mut self, is_sending: bool) {
        match (self.is_sending, is_sending) {
            (false, true) => _ = self.all.0.fetch_add(1, Relaxed),
            (true, false) => _ = self.all.0.fetch_sub(1, Relaxed),
            _ => {}
        }
        self.is_sending = is_sending;
    }

    /// The connections that are sending, with this one even if it is not yet.
    pub(super) fn count(&self) -> usize {
        self.all.count() + usize::from(!self.is_sending)
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.set_sending(false);
    }
}
