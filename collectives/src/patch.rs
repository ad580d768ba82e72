//! One buffer that many transfers fill and read at once. Each part has one owner, and the whole comes
//! back when the last has let go, so that abandoning an algorithm half way is safe.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{mem, slice};

use futures::FutureExt;
use futures::channel::oneshot;
use tfwire::api::Segment;
use tfwire::{Buffer, Bytes, Fetch, Peer, Pool, Result};

struct Whole {
    buffer: Buffer,
    home: Option<oneshot::Sender<Buffer>>,
}

impl Drop for Whole {
    fn drop(&mut self) {
        self.home.take().map(|home| home.send(mem::take(&mut self.buffer)));
    }
}

/// A part of a buffer that no other patch overlaps.
pub(crate) struct Patch {
    memory: Segment,
    whole: Arc<Whole>,
}

impl Patch {
    /// Memory with any contents, which goes back to the pool.
    pub(crate) fn scratch(pool: &Pool, len: usize) -> Result<Self> {
        pool.take(len).map(|buffer| Self::over(buffer, None))
    }

    /// Memory with any contents, and the buffer that it is once all its parts are dropped.
    pub(crate) fn output(pool: &Pool, len: usize) -> Result<(Self, impl Future<Output = Buffer> + use<>)> {
        let (home, returned) = oneshot::channel();
        Ok((Self::over(pool.take(len)?, Some(home)), returned.map(|it| it.expect("it is sent on drop"))))
    }

    fn over(buffer: Buffer, home: Option<oneshot::Sender<Buffer>>) -> Self {
        Self { memory: buffer.segment(), whole: Arc::new(Whole { buffer, home }) }
    }

    /// Takes `len` bytes off the front, or all that there are.
    pub(crate) fn take_front(&mut self, len: usize) -> Self {
        let len = len.min(self.memory.len);
        let front = Self { memory: self.memory.slice(0, len), whole: self.whole.clone() };
        self.memory = self.memory.slice(len, self.memory.len - len);
        front
    }

    /// Makes it fit to be sent, to any number of peers.
    pub(crate) fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }

    /// Fetches `key` into it, and hands it back to `done`.
    pub(crate) fn fetch(
        self,
        peer: &Peer,
        key: Bytes,
        done: impl FnOnce(Result<Self>) + Send + 'static,
    ) -> Result<tfwire::FetchId> {
        // SAFETY: the callback owns the patch, so nothing touches its memory until the fetch completes.
        let fetch = unsafe { Fetch::new(key).into_memory(self.memory) };
        peer.fetch(fetch, move |result| done(result.map(|_| self)))
    }
}

impl Deref for Patch {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `whole` keeps the memory, which is initialised, and never touches it.
        unsafe { slice::from_raw_parts(self.memory.data, self.memory.len) }
    }
}

impl DerefMut for Patch {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and no other patch overlaps this one.
        unsafe { slice::from_raw_parts_mut(self.memory.data, self.memory.len) }
    }
}

impl AsRef<[u8]> for Patch {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
