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

pub mod address;
mod call;
mod catalog;
mod codec;
mod control;
pub mod descriptors;
mod devices;
mod directory;
mod elf;
mod endpoint;
mod engine;
mod error;
mod fork;
mod helpers;
mod host;
mod latency;
mod mailbox;
mod message;
mod meter;
mod peer;
mod placement;
mod plugins;
mod pool;
pub mod prometheus;
mod proto;
mod request;
mod runtime;
mod secret;
mod settings;
mod stats;
mod ticket;
mod timer;
mod unwind;

pub use bytes::Bytes;
pub use tfwire_api::{self as api, Link, Provider, Transport};

pub use call::{Call, CallId, MAX_METHOD, MAX_TENSORS, Message, Part};
pub use catalog::TransportInfo;
pub use directory::Directory;
pub use endpoint::{Endpoint, Options};
pub use engine::Driver;
pub use error::{Code, Error, Result};
pub use latency::Latency;
pub use message::{Body, Incoming, Offer};
pub use meter::Transfer;
pub use peer::{FetchId, Peer};
pub use placement::Placement;
pub use pool::{ALIGNMENT, Buffer, Pool, PoolStats};
pub use proto::{Data, Fetch, Fetched, MAX_KEY, MAX_META, Tag};
pub use request::Request;
pub use runtime::Runtime;
pub use secret::Secret;
pub use settings::Settings;
pub use stats::{Counters, Counts, Stats};
pub use ticket::Ticket;
pub use timer::Timer;

/// What the targets in `core/fuzz` call.
#[cfg(fuzzing)]
pub mod fuzz {
    pub use crate::control::fuzz::handshake;
    pub use crate::proto::fuzz::frames;
}
