//! The wire protocol: a state machine over a [`Link`](crate::Link), with no socket, thread or clock.
//!
//! Every message is a batch of [`frame`]s, or a chunk of bulk data that the batch before announced.
//!
//! ```text
//! small                large, pushed         large, pulled         large, one-sided
//! Request ->           Request ->            Request  ->           Request ->
//!         <- Inline            <- Describe            <- Describe          <- Describe (with a remote key)
//!                              <- Chunk ...  Pull ... ->           (reads)
//!                                                     <- Chunk ... Confirm ->
//!                                                                          <- Confirmed
//! ```
//!
//! A tensor is pushed only if its request allows that, which it does if the receiver needs no time to find
//! memory. So a link can always be drained, and nothing that is parked holds up anything else.
//!
//! Tagged [`messages`] go unasked, as a `Message` or a `Push`, under a credit. An `Offer` stands for both
//! `Request` and `Describe`. Where the transport allows it, chunks move off the main link to [`streams`].
//!
//! A device's memory changes nothing on the wire. What the link does not take, the [`stager`] copies
//! through pool buffers, a chunk at a time and while other chunks travel.

mod backlog;
mod checksum;
mod connection;
mod fetch;
mod fetches;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod incoming;
mod messages;
mod outbox;
mod payload;
mod placement;
mod replies;
#[cfg(any(test, fuzzing))]
#[cfg_attr(not(test), expect(dead_code, reason = "the fuzz target needs only some of it"))]
mod simulation;
mod sink;
mod stager;
mod streams;
#[cfg(test)]
mod tests;
mod window;

use bytes::Bytes;
use tfwire_api::Capabilities;

pub(crate) use self::connection::Connection;
pub(crate) use self::fetch::{Done, Placer, label};
pub use self::fetch::{Fetch, Fetched};
pub(crate) use self::frame::RequestId;
pub(crate) use self::messages::Offered;
pub use self::messages::{Data, Tag};
pub(crate) use self::payload::Payload;
pub use self::placement::Placement;
pub(crate) use self::stager::check_device_memory;
pub(crate) use self::streams::{Senders, StreamId};
use crate::Result;

/// The most bytes in the keys of the requests that one peer has waiting.
const MAX_PENDING_KEYS: usize = 256 << 20;
/// An error's message and its details are each kept to this.
const MAX_ERROR: usize = 48 << 10;
/// The longest batch.
const BATCH: usize = Capabilities::MIN_LEN;

/// A tensor to send.
pub(crate) struct Reply {
    pub(crate) meta: Bytes,
    pub(crate) data: Payload,
    /// Whether the statistics count it.
    pub(crate) is_tensor: bool,
}

/// What a connection has for the application.
pub(crate) enum Event {
    Requested {
        id: RequestId,
        key: Bytes,
    },
    Described {
        id: RequestId,
        meta: Bytes,
        len: usize,
        placer: Placer,
    },
    Fetched {
        done: Done,
        result: Result<Fetched>,
    },
    Message {
        tag: Tag,
        data: Data,
    },
    Offer {
        tag: Tag,
        offered: Offered,
    },
    /// To be answered by [`Connection::add_stream`].
    OpenStream(StreamId),
}

/// The kinds of link operation, as the two low bits of their ids.
mod op {
    pub(super) const RECV: u64 = 0;
    pub(super) const SEND: u64 = 1;
    pub(super) const READ: u64 = 2;

    pub(super) const fn id(kind: u64, serial: u64) -> u64 {
        serial << 2 | kind
    }

    pub(super) const fn kind(id: u64) -> u64 {
        id & 3
    }
}
