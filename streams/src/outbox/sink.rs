use std::sync::Arc;
use std::time::Instant;

use tfwire::{Code, Result};

use super::message::Outgoing;
use crate::net::dialer::Dialer;
use crate::net::url::Url;
use crate::shared::Slot;

/// A protocol's sending side. It queues a publisher's messages, and drops each once it has been sent.
pub(crate) trait Sink: Send + Sync {
    /// Listens or connects, and returns the URL with the port that was picked.
    fn open(self: Arc<Self>, url: &Url, dialer: &Arc<Dialer>) -> Result<Url>;

    /// The reader that will get the next message, if that is known, and a slot that it has mapped, if any.
    fn shared_memory(self: Arc<Self>, _len: usize) -> Option<(u64, Option<Slot>)> {
        None
    }

    fn push(self: Arc<Self>, message: Outgoing);

    fn end_epoch(self: Arc<Self>) -> Result<()> {
        Err(Code::InvalidArgument.because("epochs are for wire://: a ZeroMQ stream never ends"))
    }

    /// Tells the readers that the stream has ended, and returns whether all of them have acknowledged it.
    fn finish(self: Arc<Self>, until: Instant) -> bool;
}
