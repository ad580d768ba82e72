use std::time::{Duration, Instant};

use bytes::Bytes;
use tfwire_api::Segment;

use crate::{Buffer, Error, Result};

pub(crate) type Done = Box<dyn FnOnce(Result<Fetched>) + Send>;

/// Which tensor to fetch, and how.
#[derive(Debug)]
pub struct Fetch {
    pub(crate) key: Bytes,
    pub(crate) borrowed: Option<Segment>,
    pub(crate) deadline: Option<Instant>,
    pub(crate) most: usize,
    /// Whether the statistics count it.
    pub(crate) is_tensor: bool,
}

impl Fetch {
    /// Fetches `key` into a buffer from the pool, and waits for as long as the peer lives.
    pub fn new(key: impl Into<Bytes>) -> Self {
        Self { key: key.into(), borrowed: None, deadline: None, most: usize::MAX, is_tensor: true }
    }

    /// A fetch by which the endpoints talk among themselves.
    pub(crate) fn of_words(key: impl Into<Bytes>) -> Self {
        Self { is_tensor: false, ..Self::new(key) }
    }

    /// Fails with [`ResourceExhausted`](crate::Code::ResourceExhausted), and takes no buffer, if the
    /// tensor has more bytes than this.
    pub fn at_most(self, len: usize) -> Self {
        Self { most: len, ..self }
    }

    /// Fails with [`DeadlineExceeded`](crate::Code::DeadlineExceeded) this long from now.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { deadline: Instant::now().checked_add(timeout), ..self }
    }

    /// Has the tensor land in `memory`. One of any other size is an error.
    ///
    /// Even after a cancel, the fetch completes only once no transport can write there.
    ///
    /// # Safety
    /// `memory` is writable host memory, and is left alone until the fetch completes.
    pub unsafe fn into_memory(self, memory: Segment) -> Self {
        Self { borrowed: Some(memory), ..self }
    }

    /// Names the tensor and its source in an error.
    pub(crate) fn blame(&self, source: &str, cause: Error) -> Error {
        cause.context(format_args!(
            "cannot fetch {:?} from {source}",
            String::from_utf8_lossy(label(&self.key))
        ))
    }
}

/// The part of a key that is for people: all before its first zero byte.
pub(crate) fn label(key: &[u8]) -> &[u8] {
    key.split(|&byte| byte == 0).next().unwrap_or(key)
}

/// A tensor that has arrived whole.
#[derive(Debug)]
pub struct Fetched {
    /// The sender's description of it.
    pub meta: Bytes,
    /// Its bytes. Empty if they went [into the caller's memory](Fetch::into_memory).
    pub data: Buffer,
}
