use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use tfwire_api::{MemoryKind, Segment};

use crate::{Buffer, Error, Placement, Result};

pub(crate) type Done = Box<dyn FnOnce(Result<Fetched>) + Send>;

pub(crate) struct Placer(pub(crate) Box<dyn FnOnce(Placement) + Send + Sync>);

impl fmt::Debug for Placer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Placer")
    }
}

/// Which tensor to fetch, and how.
#[derive(Debug)]
pub struct Fetch {
    pub(crate) key: Bytes,
    pub(crate) borrowed: Option<Segment>,
    pub(crate) placer: Option<Placer>,
    pub(crate) deadline: Option<Instant>,
    pub(crate) most: usize,
    /// Whether the statistics count it.
    pub(crate) is_tensor: bool,
}

impl Fetch {
    /// Fetches `key` into a buffer from the pool, and waits for as long as the peer lives.
    pub fn new(key: impl Into<Bytes>) -> Self {
        Self {
            key: key.into(),
            borrowed: None,
            placer: None,
            deadline: None,
            most: usize::MAX,
            is_tensor: true,
        }
    }

    /// A fetch that carries tfwire's own data, which the statistics leave out.
    pub(crate) fn control(key: impl Into<Bytes>) -> Self {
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
    /// `memory` is writable, and is left alone until the fetch completes. On a device, no work that
    /// was queued before may still use it.
    pub unsafe fn into_memory(self, memory: Segment) -> Self {
        Self { borrowed: Some(memory), placer: None, ..self }
    }

    /// Has `place` say where a large tensor lands, once its size is known. A small one, which comes
    /// with its description, lands in a pool buffer.
    ///
    /// `place` is called at most once, as the fetch's callback would be.
    pub fn placed_by(self, place: impl FnOnce(Placement) + Send + Sync + 'static) -> Self {
        Self { borrowed: None, placer: Some(Placer(Box::new(place))), ..self }
    }

    /// Whether the tensor can land as soon as it is described, with no buffer on the way.
    pub(super) fn may_be_pushed(&self) -> bool {
        self.placer.is_none() && self.borrowed.is_none_or(|memory| memory.kind == MemoryKind::Host)
    }

    /// Where the tensor's size will be, if it is placed.
    pub(crate) fn watch_placement(&mut self) -> Option<Arc<OnceLock<usize>>> {
        let (Placer(place), size) = (self.placer.take()?, Arc::new(OnceLock::new()));
        let seen = size.clone();
        self.placer = Some(Placer(Box::new(move |placement| {
            seen.get_or_init(|| placement.size());
            place(placement);
        })));
        Some(size)
    }

    /// Names the tensor and its source in an error.
    pub(crate) fn with_context(&self, source: &str, cause: Error) -> Error {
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
