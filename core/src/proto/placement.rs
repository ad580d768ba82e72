use bytes::Bytes;
use tfwire_api::Segment;

type OnPlaced = Box<dyn FnOnce(Option<Segment>) + Send + Sync>;

/// A large tensor that waits to be told where to land; see [`Fetch::placed_by`](crate::Fetch::placed_by).
///
/// Answer it at any time, from any thread. If it is dropped, the tensor lands in a pool buffer.
pub struct Placement {
    meta: Bytes,
    len: usize,
    memory: Option<Segment>,
    /// Called when this is dropped.
    on_placed: Option<OnPlaced>,
}

impl Placement {
    pub(crate) fn new(meta: Bytes, len: usize, on_placed: OnPlaced) -> Self {
        Self { meta, len, memory: None, on_placed: Some(on_placed) }
    }

    /// The sender's description of the tensor.
    pub fn meta(&self) -> &Bytes {
        &self.meta
    }

    /// How many bytes it has, which is at least one.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Has the tensor land in `memory`, unless the fetch has failed meanwhile.
    ///
    /// # Safety
    /// As for [`Fetch::into_memory`](crate::Fetch::into_memory).
    pub unsafe fn into_memory(mut self, memory: Segment) {
        self.memory = Some(memory);
    }
}

impl Drop for Placement {
    fn drop(&mut self) {
        if let Some(on_placed) = self.on_placed.take() {
            on_placed(self.memory);
        }
    }
}
