//! Moves tensors between processes over the fastest path that the hardware offers.
//!
//! An [`Endpoint`] serves tensors by key, and fetches them from [`Peer`]s. A tensor may be asked for
//! before it exists. To this crate it is some bytes, with a few more that describe them.
//! Where the sender knows who wants what, it [sends](Peer::send) a tagged message instead.
//!
//! ```
//! use std::sync::mpsc;
//! use tfwire::{Endpoint, Fetch, Options, Request, Runtime, Settings};
//!
//! let runtime = Runtime::new(Settings::from_env()?);
//! let serve = |request: Request| request.reply("uint8[3]", vec![1, 2, 3]);
//! let server = Endpoint::open(&runtime, Options::new("server", "localhost"), serve)?;
//! let client = Endpoint::open(&runtime, Options::new("client", "localhost"), drop)?;
//!
//! let (sender, receiver) = mpsc::channel();
//! let peer = client.connect(server.ticket());
//! peer.fetch(Fetch::new("weights"), move |result| sender.send(result).unwrap())?;
//! assert_eq!(*receiver.recv().unwrap()?.data, [1, 2, 3]);
//! # Ok::<(), tfwire::Error>(())
//! ```

// The modules are listed in layers: none uses a module of a later group.

pub mod address;
mod codec;
pub mod descriptors;
pub mod dtype;
mod error;
mod fork;
mod lend;
mod limits;
mod mailbox;
mod secret;
mod ticket;
mod timer;
mod unwind;

mod pool;
mod settings;
mod stats;

mod proto;

mod runtime;

mod peer;
pub mod prometheus;

mod control;

mod engine;

mod endpoint;

pub use bytes::Bytes;
pub use tfwire_api::{self as api, Link, Provider, Transport};

pub use endpoint::{Directory, Endpoint, Options};
pub use engine::Driver;
pub use error::{Code, Error, Result};
pub use lend::lend;
pub use limits::{MAX_KEY, MAX_META};
pub use peer::{Body, FetchId, Incoming, Offer, Peer, Request, Subscription};
pub use peer::{Call, CallId, MAX_METHOD, MAX_TENSORS, Message, Part};
pub use pool::{ALIGNMENT, Buffer, Pool, PoolStats};
pub use proto::{Data, Fetch, Fetched, Placement, Tag};
pub use runtime::{Runtime, TransportInfo};
pub use secret::Secret;
pub use settings::Settings;
pub use stats::{Counters, Counts, Latency, Stats, Transfer};
pub use ticket::Ticket;
pub use timer::Timer;

/// What the targets in `core/fuzz` call.
#[cfg(fuzzing)]
pub mod fuzz {
    pub use crate::control::fuzz::handshake;
    pub use crate::proto::fuzz::frames;
}
