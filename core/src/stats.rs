use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// What one transport has carried: payload only, without headers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// The bytes of the tensors that were sent.
    pub bytes_sent: u64,
    /// The bytes of the tensors that were received.
    pub bytes_received: u64,
    /// The part of `bytes_received` that was read straight from the sender's memory.
    pub bytes_read: u64,
    /// How many tensors were sent.
    pub tensors_sent: u64,
    /// How many tensors were received.
    pub tensors_received: u64,
}

/// The live counters behind [`Stats`].
#[derive(Debug, Default)]
pub struct Counters {
    bytes_sent: AtomicU64,
    bytes_received: AtomicU64,
    bytes_read: AtomicU64,
    tensors_sent: AtomicU64,
    tensors_received: AtomicU64,
}

impl Counters {
    /// Counts a tensor that was sent.
    pub fn sent(&self, bytes: u64) {
        self.bytes_sent.fetch_add(bytes, Relaxed);
        self.tensors_sent.fetch_add(1, Relaxed);
    }

    /// Counts a tensor that was received.
    pub fn received(&self, bytes: u64) {
        self.bytes_received.fetch_add(bytes, Relaxed);
        self.tensors_received.fetch_add(1, Relaxed);
    }

    pub(crate) fn read(&self, bytes: u64) {
        self.bytes_read.fetch_add(bytes, Relaxed);
    }

    /// The counts so far.
    pub fn snapshot(&self) -> Stats {
        Stats {
            bytes_sent: self.bytes_sent.load(Relaxed),
            bytes_received: self.bytes_received.load(Relaxed),
            bytes_read: self.bytes_read.load(Relaxed),
            tensors_sent: self.tensors_sent.load(Relaxed),
            tensors_received: self.tensors_received.load(Relaxed),
        }
    }
}
