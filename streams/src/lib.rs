//! Streams of tensors from producers to readers.
//!
//! A [`Publisher`] sends [`Array`]s to a URL, and a [`Subscriber`] receives them as [`Element`]s. On
//! `wire://` they go over tfwire's best transport. Any other URL is ZeroMQ's, and the other side may be
//! any program that writes or reads one of the [`Format`]s.
//!
//! ```
//! use tfwire::{Runtime, Settings};
//! use tfwire_streams::{Array, Publisher, PublisherOptions, Subscriber, SubscriberOptions, wait};
//!
//! let runtime = Runtime::new(Settings::from_env()?);
//! let reader = Subscriber::new(&runtime, SubscriberOptions::new("wire://127.0.0.1:0"))?;
//! reader.start()?;
//! let publisher = Publisher::open(&runtime, PublisherOptions::new(&reader.urls()[0]))?;
//!
//! let arrays = [Array::new(0.into(), "uint8", &[3], &[1, 2, 3])?];
//! wait(None, |it| publisher.send(&arrays, it))?;
//! wait(None, |it| publisher.close(it))?;
//!
//! let element = wait(None, |it| reader.recv(None, it))?.expect("it ends after the element");
//! assert_eq!(element.components[0].data, [1, 2, 3][..]);
//! assert_eq!(wait(None, |it| reader.recv(None, it))?, None);
//! # Ok::<(), tfwire::Error>(())
//! ```

#[cfg(target_endian = "big")]
compile_error!("the formats take this machine for little-endian");

mod array;
mod dtype;
mod element;
mod errors;
mod formats;
mod inbox;
mod net;
mod options;
mod outbox;
mod path;
mod publisher;
pub mod service;
mod shared;
mod signature;
mod source;
mod stats;
mod subscriber;
mod wait;
mod wire;
mod zmtp;

pub use array::Array;
pub use dtype::Dtype;
pub use element::{Component, Element};
pub use formats::{Format, decode};
pub use options::{OnError, PublisherOptions, SubscriberOptions};
pub use outbox::Reserved;
pub use path::{Path, Step};
pub use publisher::Publisher;
pub use signature::Signature;
pub use stats::{Stats, stats};
pub use subscriber::Subscriber;
pub use wait::{Wait, wait};
