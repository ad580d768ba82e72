//! The counters of one stream, and their sums over the process.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use serde::Serialize;
use tfwire::api::fork::PerProcess;

/// The counters of one side of a stream, or of all streams of a process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Elements sent or read.
    pub elements: u64,
    /// How many of them went through shared memory.
    pub shared: u64,
    /// Epochs that have ended.
    pub epochs: u64,
    /// Elements dropped because a new iterator skipped the rest of their epoch.
    pub dropped: u64,
    /// Producers that disconnected without closing.
    pub lost_producers: u64,
    /// How long readers have waited for elements.
    pub starved_seconds: f64,
    /// How long publishers have waited for room. At a reader on `wire://`, the sum of what its publishers
    /// reported.
    pub blocked_seconds: f64,
}

impl Stats {
    /// In Prometheus's text format.
    pub fn prometheus(&self) -> String {
        let counters = [
            ("elements", self.elements as f64),
            ("shared_elements", self.shared as f64),
            ("epochs", self.epochs as f64),
            ("dropped_elements", self.dropped as f64),
            ("lost_producers", self.lost_producers as f64),
            ("starved_seconds", self.starved_seconds),
            ("blocked_seconds", self.blocked_seconds),
        ];
        let lines = |(name, value): (&str, f64)| {
            format!("# TYPE tfwire_stream_{name}_total counter\ntfwire_stream_{name}_total {value}\n")
        };
        counters.map(lines).concat()
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Count {
    Elements,
    Shared,
    Epochs,
    Dropped,
    LostProducers,
    StarvedNanos,
    BlockedNanos,
}

#[derive(Default)]
pub(crate) struct Counters([AtomicU64; 7]);

static PROCESS: PerProcess<Counters> = PerProcess::new();

/// The sums over all streams of this process.
pub fn stats() -> Stats {
    PROCESS.get().snapshot()
}

impl Counters {
    pub(crate) fn add(&self, count: Count, amount: u64) {
        for counters in [self, PROCESS.get()] {
            counters.0[count as usize].fetch_add(amount, Relaxed);
        }
    }

    pub(crate) fn add_time(&self, count: Count, time: Duration) {
        self.add(count, time.as_nanos() as u64);
    }

    pub(crate) fn get(&self, count: Count) -> u64 {
        self.0[count as usize].load(Relaxed)
    }

    pub(crate) fn snapshot(&self) -> Stats {
        Stats {
            elements: self.get(Count::Elements),
            shared: self.get(Count::Shared),
            epochs: self.get(Count::Epochs),
            dropped: self.get(Count::Dropped),
            lost_producers: self.get(Count::LostProducers),
            starved_seconds: self.get(Count::StarvedNanos) as f64 / 1e9,
            blocked_seconds: self.get(Count::BlockedNanos) as f64 / 1e9,
        }
    }
}
