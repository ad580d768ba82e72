use std::sync::Arc;

use bytes::Bytes;
use tfwire::{Error, Result};

/// An entry in a reader's queue.
pub(crate) enum Arrival {
    /// The frames of a message, or why it was refused.
    Message {
        url: Arc<str>,
        frames: Result<Vec<Bytes>>,
    },
    /// A producer has disconnected without closing.
    Lost(Error),
    EpochEnd,
    End,
}
