//! What a stream is opened with. As text, each is a JSON object of its fields.

use std::num::NonZero;
use std::str::FromStr;

use serde::Deserialize;
use tfwire::{Error, Result};

use crate::Format;
use crate::errors::bad_json;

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
    /// Whether to listen, for a URL whose scheme does not decide it. The default is to listen.
    pub bind: Option<bool>,
    /// The format of every message. By default it is detected for each.
    pub format: Option<Format>,
    /// What to do about a bad message.
    pub on_error: OnError,
    /// What to do when a publisher on `wire://` disconnects without closing. With `Skip`, an epoch or the
    /// stream ends without it.
    pub on_lost: OnError,
    /// The most bytes in unread messages. A larger message is still admitted when the buffer is empty.
    pub buffer_bytes: NonZero<usize>,
    /// The most messages that have not been read.
    pub buffer_elements: NonZero<usize>,
    /// A larger message is treated as a bad one, and no memory is allocated for it.
    pub max_message_bytes: NonZero<usize>,
    /// How many publishers must close before a stream on `wire://` ends. The default is one for each URL.
    pub producers: Option<NonZero<usize>>,
    /// The kernel's buffer for each ZeroMQ connection, if not its default.
    pub socket_buffer_bytes: Option<NonZero<usize>>,
    /// Subscribers in one process that have the same URLs and the same name here share one stream. If the
    /// stream listens on a fixed address, the names need not match.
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
    /// Whether to listen, for a URL whose scheme does not decide it. The default is to connect.
    pub bind: Option<bool>,
    /// The default is [`Format::Wire`] on `wire://`, which takes no other, and else [`Format::Tenbin`].
    pub format: Option<Format>,
    /// The most bytes in unsent messages. A larger message is still admitted when the buffer is empty.
    pub buffer_bytes: NonZero<usize>,
    /// How many readers on `wire://` must have connected before `close` completes. The default is one for
    /// each URL.
    pub readers: Option<NonZero<usize>>,
    /// Whether those readers all get the same number of elements, give or take one, summed over the
    /// publishers that set this. Otherwise each reader takes what it has room for.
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
