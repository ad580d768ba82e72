//! What has been carried: by transport, by peer, and how long it took.

mod latency;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tfwire_api::sync::Mutex;

use self::latency::Histogram;
pub use self::latency::Latency;

/// Peers past this many are counted together, so that those that come and go take no memory.
const MOST_PEERS: usize = 1024;
const OTHER_PEERS: &str = "others";

/// What has been carried: payload only, without headers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// The bytes of the tensors that were sent.
    pub bytes_sent: u64,
    /// The bytes of the tensors that were received.
    pub bytes_received: u64,
    /// The part of `bytes_received` that was read straight from the sender's memory.
    pub bytes_read: u64,
    /// The bytes that the transport itself took from a device's memory or put there.
    pub device_bytes_direct: u64,
    /// The bytes that were copied between a device and host memory, on their way in or out.
    pub device_bytes_staged: u64,
    /// How many tensors were sent.
    pub tensors_sent: u64,
    /// How many tensors were received.
    pub tensors_received: u64,
    /// How many of this process's calls were answered.
    pub calls: u64,
    /// How often a connection fell back to the next transport, or from one-sided reads to messages.
    pub fallbacks: u64,
}

impl Counts {
    /// Each count, with its name.
    pub fn named(&self) -> [(&'static str, u64); 9] {
        [
            ("bytes_sent", self.bytes_sent),
            ("bytes_received", self.bytes_received),
            ("bytes_read", self.bytes_read),
            ("tensors_sent", self.tensors_sent),
            ("tensors_received", self.tensors_received),
            ("calls", self.calls),
            ("fallbacks", self.fallbacks),
            ("device_bytes_direct", self.device_bytes_direct),
            ("device_bytes_staged", self.device_bytes_staged),
        ]
    }
}

/// What one transport has carried. It dereferences to its totals.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Over all peers.
    pub total: Counts,
    /// By the peer's name.
    pub peers: BTreeMap<String, Counts>,
    /// From asking for a tensor until it has arrived, which includes waiting for it to exist.
    pub fetch_latency: Latency,
    /// From making a call until its answer has arrived.
    pub call_latency: Latency,
}

impl std::ops::Deref for Stats {
    type Target = Counts;

    fn deref(&self) -> &Counts {
        &self.total
    }
}

/// A tensor or an answer that has arrived, for an [observer](crate::Runtime::observe).
#[derive(Clone, Copy, Debug)]
pub struct Transfer<'a> {
    /// The tensor's key, or the call's method.
    pub name: &'a [u8],
    /// Whether it is the answer to a call.
    pub is_call: bool,
    /// Who sent it.
    pub peer: &'a str,
    /// What carried it.
    pub transport: &'a str,
    /// The size of the tensor, or of the answer's tensors.
    pub bytes: usize,
    /// Since it was asked for.
    pub took: Duration,
}

/// The live counters of a transport, or of one peer on it.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    transport: Arc<TransportCounters>,
    peer: Option<Arc<AtomicCounts>>,
}

#[derive(Debug, Default)]
struct TransportCounters {
    total: AtomicCounts,
    peers: Mutex<BTreeMap<String, Arc<AtomicCounts>>>,
    fetches: Histogram,
    calls: Histogram,
}

#[derive(Debug, Default)]
struct AtomicCounts {
    bytes_sent: AtomicU64,
    bytes_received: AtomicU64,
    bytes_read: AtomicU64,
    device_bytes_direct: AtomicU64,
    device_bytes_staged: AtomicU64,
    tensors_sent: AtomicU64,
    tensors_received: AtomicU64,
    calls: AtomicU64,
    fallbacks: AtomicU64,
}

impl Counters {
    /// Counters that also count under the peer's name.
    pub fn of_peer(&self, name: &str) -> Self {
        let mut peers = self.transport.peers.lock();
        let name = if peers.len() < MOST_PEERS || peers.contains_key(name) { name } else { OTHER_PEERS };
        Self { transport: self.transport.clone(), peer: Some(peers.entry(name.into()).or_default().clone()) }
    }

    /// Counts a tensor that was sent.
    pub fn sent(&self, bytes: u64) {
        self.add(|it| &it.bytes_sent, bytes);
        self.add(|it| &it.tensors_sent, 1);
    }

    /// Counts a tensor that was received.
    pub fn received(&self, bytes: u64) {
        self.add(|it| &it.bytes_received, bytes);
        self.add(|it| &it.tensors_received, 1);
    }

    /// Counts a call that was answered.
    pub fn called(&self, took: Duration) {
        self.add(|it| &it.calls, 1);
        self.transport.calls.record(took);
    }

    pub(crate) fn fetched(&self, took: Duration) {
        self.transport.fetches.record(took);
    }

    pub(crate) fn read(&self, bytes: u64) {
        self.add(|it| &it.bytes_read, bytes);
    }

    pub(crate) fn direct(&self, bytes: u64) {
        self.add(|it| &it.device_bytes_direct, bytes);
    }

    pub(crate) fn staged(&self, bytes: u64) {
        self.add(|it| &it.device_bytes_staged, bytes);
    }

    pub(crate) fn fell_back(&self) {
        self.add(|it| &it.fallbacks, 1);
    }

    /// The transport's counts so far.
    pub fn snapshot(&self) -> Stats {
        let TransportCounters { total, peers, fetches, calls } = &*self.transport;
        Stats {
            total: total.snapshot(),
            peers: peers.lock().iter().map(|(name, counts)| (name.clone(), counts.snapshot())).collect(),
            fetch_latency: fetches.snapshot(),
            call_latency: calls.snapshot(),
        }
    }

    fn add(&self, counter: impl Fn(&AtomicCounts) -> &AtomicU64, amount: u64) {
        counter(&self.transport.total).fetch_add(amount, Relaxed);
        if let Some(peer) = &self.peer {
            counter(peer).fetch_add(amount, Relaxed);
        }
    }
}

impl AtomicCounts {
    fn snapshot(&self) -> Counts {
        Counts {
            bytes_sent: self.bytes_sent.load(Relaxed),
            bytes_received: self.bytes_received.load(Relaxed),
            bytes_read: self.bytes_read.load(Relaxed),
            device_bytes_direct: self.device_bytes_direct.load(Relaxed),
            device_bytes_staged: self.device_bytes_staged.load(Relaxed),
            tensors_sent: self.tensors_sent.load(Relaxed),
            tensors_received: self.tensors_received.load(Relaxed),
            calls: self.calls.load(Relaxed),
            fallbacks: self.fallbacks.load(Relaxed),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peers_past_the_limit_are_counted_together() {
        let counters = Counters::default();
        (0..MOST_PEERS + 5).chain([0]).for_each(|peer| counters.of_peer(&peer.to_string()).sent(2));
        let stats = counters.snapshot();
        assert_eq!(stats.peers.len(), MOST_PEERS + 1);
        assert_eq!([stats.peers["0"].bytes_sent, stats.peers[OTHER_PEERS].bytes_sent], [4, 10]);
        assert_eq!(stats.bytes_sent, stats.peers.values().map(|it| it.bytes_sent).sum());
    }
}
