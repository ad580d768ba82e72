//! Percentiles from a fixed table of atomic counts: eight buckets to each power of two.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

const FINE_BITS: u32 = 3;
const BUCKETS: usize = (u64::BITS as usize) << FINE_BITS;

/// How long some operations took. A percentile is rounded up, by at most an eighth.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Latency {
    /// How many there were.
    pub count: u64,
    /// Their times together.
    pub sum: Duration,
    /// The median.
    pub p50: Duration,
    /// Nine in ten took no longer.
    pub p90: Duration,
    /// 99 in 100 took no longer.
    pub p99: Duration,
}

#[derive(Debug)]
pub(crate) struct Histogram {
    buckets: [AtomicU64; BUCKETS],
    micros: AtomicU64,
}

impl Default for Histogram {
    fn default() -> Self {
        Self { buckets: [const { AtomicU64::new(0) }; BUCKETS], micros: AtomicU64::new(0) }
    }
}

impl Histogram {
    pub(crate) fn record(&self, took: Duration) {
        let nanos = took.as_nanos().clamp(1 << FINE_BITS, u64::MAX.into()) as u64;
        let shift = nanos.ilog2() - FINE_BITS;
        self.buckets[((shift as usize) << FINE_BITS) + (nanos >> shift) as usize].fetch_add(1, Relaxed);
        self.micros.fetch_add((nanos / 500).div_ceil(2), Relaxed);
    }

    pub(crate) fn snapshot(&self) -> Latency {
        let counts = self.buckets.each_ref().map(|bucket| bucket.load(Relaxed));
        let count: u64 = counts.iter().sum();
        let percentile = |percent: u64| {
            let (rank, mut seen) = ((count * percent).div_ceil(100).max(1), 0);
            for (bucket, count) in counts.iter().enumerate() {
                seen += count;
                if seen >= rank {
                    return end_of(bucket);
                }
            }
            Duration::ZERO
        };
        let sum = Duration::from_micros(self.micros.load(Relaxed));
        Latency { count, sum, p50: percentile(50), p90: percentile(90), p99: percentile(99) }
    }
}

fn end_of(bucket: usize) -> Duration {
    let (shift, fine) = ((bucket >> FINE_BITS) - 1, bucket as u64 % (1 << FINE_BITS));
    Duration::from_nanos(((1 << FINE_BITS) + fine + 1).saturating_mul(1 << shift))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn percentiles_are_within_an_eighth(mut nanos in prop::collection::vec(8..1u64 << 50, 1..300)) {
            let histogram = Histogram::default();
            nanos.iter().for_each(|&it| histogram.record(Duration::from_nanos(it)));
            nanos.sort_unstable();
            let latency = histogram.snapshot();
            for (percent, found) in [(50, latency.p50), (90, latency.p90), (99, latency.p99)] {
                let exact = nanos[(nanos.len() * percent).div_ceil(100) - 1];
                prop_assert!((exact..=exact + exact / 8).contains(&(found.as_nanos() as u64)));
            }
        }
    }

    #[test]
    fn the_extremes_have_buckets() {
        let histogram = Histogram::default();
        assert_eq!(histogram.snapshot(), Latency::default());
        [Duration::ZERO, Duration::MAX].into_iter().for_each(|took| histogram.record(took));
        assert_eq!(histogram.snapshot().p99, Duration::from_nanos(u64::MAX));
    }
}
