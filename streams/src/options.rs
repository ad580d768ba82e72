//! What a stream is opened with. As text, each is a JSON object of its fields.

use std::num::NonZero;
use std::str::FromStr;

use serde::Deserialize;
use tfwire::{Error, Result};

use crate::{Format, bad_json};

const BUFFER_BYTES: NonZero<usize> = NonZero::new(64 << 20).unwrap();
const BUFFER_ELEMENTS: NonZero<usize> = NonZero::new(1000).unwrap();
const MAX_MESSAGE_BYTES: NonZero<usize> = NonZero::new(1 << 30).unwrap();

/// How a [`Subscriber`](crate::Subscriber) reads.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SubscriberOptions {
    /// Where from. Braces are expanded as in a shell.
    pub urls: Vec<String>,
    /// Whether to listen, where the URL does not say. The default is to.
    pub bind: Option<bool>,
    /// The format of every message. By default each is recognised.
    pub format: Option<Format>,
    /// What becomes of a bad message.
    pub on_error: OnError,
    /// What becomes of a publisher on `wire://` that goes without closing. If it is skipped, an epoch or the
    /// stream ends without it.
    pub on_lost: OnError,
    /// The most bytes in messages that have not been read. One that is larger waits alone.
    pub buffer_bytes: NonZero<usize>,
    /// The most messages that have not been read.
    pub buffer_elements: NonZero<usize>,
    /// A larger message is a bad one, and takes no memory.
    pub max_message_bytes: NonZero<usize>,
    /// How many publishers must have closed before a stream on `wire://` ends. The default is one a URL.
    pub producers: Option<NonZero<usize>>,
    /// The kernel's buffer for each ZeroMQ connection, if not its default.
    pub socket_buffer_bytes: Option<NonZero<usize>>,
    /// Subscribers of a process that have the same URLs and the same name here share one stream. If it
    /// listens, any name will do.
    pub shared_as: Option<String>,
}

/// What a [`Subscriber`](crate::Subscriber) does about a bad message. The stream goes on either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnError {
    /// Returns the error.
    Raise,
    /// Counts it, and returns the next element.
    Skip,
}

/// How a [`Publisher`](crate::Publisher) sends.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct PublisherOptions {
    /// Where to. Braces are expanded as in a shell.
    pub urls: Vec<String>,
    /// Whether to listen, where the URL does not say. The default is to connect.
    pub bind: Option<bool>,
    /// The default is [`Format::Wire`] on `wire://`, which takes no other, and else [`Format::Tenbin`].
    pub format: Option<Format>,
    /// The most bytes in messages that have not left. One that is larger waits alone.
    pub buffer_bytes: NonZero<usize>,
    /// How many readers on `wire://` must have come before closing is done. The default is one a URL.
    pub readers: Option<NonZero<usize>>,
    /// Whether all those readers get the same number of elements, give or take one, from all publishers that
    /// have this. Otherwise each takes what it has room for.
    pub equal_shares: bool,
    /// Tells the readers from the start that there will be [epochs](crate::Publisher::end_epoch).
    pub epochs: bool,
}

impl SubscriberOptions {
    /// The defaults, for one URL.
    pub fn new(url: &str) -> Self {
        Self { urls: vec![url.to_owned()], ..Self::default() }
    }
}

impl PublisherOptions {
    /// The defaults, for one URL.
    pub fn new(url: &str) -> Self {
        Self { urls: vec![url.to_owned()], ..Self::default() }
    }
}

impl Default for SubscriberOptions {
    fn default() -> Self {
        Self {
            urls: Vec::new(),
            bind: None,
            format: None,
            on_error: OnError::Raise,
            on_lost: OnError::Raise,
            buffer_bytes: BUFFER_BYTES,
            buffer_elements: BUFFER_ELEMENTS,
            max_message_bytes: MAX_MESSAGE_BYTES,
            producers: None,
            socket_buffer_bytes: None,
            shared_as: None,
        }
    }
}

impl Default for PublisherOptions {
    fn default() -> Self {
        Self {
            urls: Vec::new(),
            bind: None,
            format: None,
            buffer_bytes: BUFFER_BYTES,
            readers: None,
            equal_shares: false,
            epochs: false,
        }
    }
}

impl FromStr for SubscriberOptions {
    type Err = Error;

    fn from_str(json: &str) -> Result<Self> {
        serde_json::from_str(json).map_err(|cause| bad_json("option", &cause))
    }
}

impl FromStr for PublisherOptions {
    type Err = Error;

    fn from_str(json: &str) -> Result<Self> {
        serde_json::from_str(json).map_err(|cause| bad_json("option", &cause))
    }
}
