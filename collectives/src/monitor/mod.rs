//! What is done with each collective that has ended: statistics, the timeline, and the search for a
//! straggler.

mod stats;
mod straggler;
pub(crate) mod timeline;

use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use tfwire::{Code, Error, Result};

pub use self::stats::{GpuPath, Stats, stats};
pub(crate) use self::stats::{count_gpu_bytes, note_gpu_path};
use self::straggler::Stragglers;
use crate::collective::Signature;
use crate::member::Names;
use crate::{Operation, Rank};

/// Microseconds since 1970.
pub(crate) type Time = u64;

/// This process's clock. It starts at the time of day, and never jumps.
pub(crate) fn now() -> Time {
    static START: LazyLock<(Instant, Time)> = LazyLock::new(|| {
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        (Instant::now(), since_1970.as_micros() as Time)
    });
    let (instant, time) = *START;
    time + instant.elapsed().as_micros() as Time
}

/// How a collective's time was spent, by this process's clock.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    pub(crate) start: Time,
    /// Until then it waited for other ranks. From then on it moved bytes.
    pub(crate) all_started: Time,
    pub(crate) end: Time,
    /// The rank that started it last.
    pub(crate) last_rank: Rank,
}

/// A collective that has ended, for an [observer](observe).
#[non_exhaustive]
pub struct Span<'a> {
    /// What it was matched by.
    pub name: &'a str,
    /// What it did.
    pub operation: &'a Operation,
    /// The size of this rank's tensor.
    pub bytes: usize,
    /// From its start until now.
    pub took: Duration,
    /// The part of `took` that passed before the last rank had started it.
    pub waited: Duration,
    /// The name of that rank.
    pub last_rank: &'a str,
}

type Observer = Box<dyn Fn(&Span<'_>) + Send + Sync>;

static OBSERVER: OnceLock<Observer> = OnceLock::new();

/// Shows `observer` each collective that ends in this process. There is one at most.
///
/// It runs under the group's lock, so it must neither wait nor call into the group.
pub fn observe(observer: impl Fn(&Span<'_>) + Send + Sync + 'static) -> Result<()> {
    OBSERVER.set(Box::new(observer)).map_err(|_| Code::AlreadyExists.because("there is an observer"))
}

/// Watches one group, at one rank.
pub(crate) struct Monitor {
    rank: Rank,
    names: Names,
    hosts: Vec<String>,
    stragglers: Stragglers,
    #[cfg(test)]
    pub(crate) last_timing: Option<Timing>,
}

impl Monitor {
    /// A straggler is logged at most once in `warning_interval`, or with zero never.
    pub(crate) fn new(rank: Rank, names: Names, hosts: Vec<String>, warning_interval: Duration) -> Self {
        Self {
            rank,
            names,
            hosts,
            stragglers: Stragglers::new(warning_interval),
            #[cfg(test)]
            last_timing: None,
        }
    }

    pub(crate) fn record(&mut self, signature: &Signature, timing: Timing, error: Option<&Error>) {
        #[cfg(test)]
        self.last_timing.replace(timing);
        let last_rank = &self.names.0[timing.last_rank];
        let wait = stats::add(timing, last_rank);
        timeline::record(signature, timing, last_rank, error);
        if let Some(observer) = OBSERVER.get() {
            observer(&Span {
                name: &signature.name,
                operation: &signature.operation,
                bytes: signature.len(),
                took: Duration::from_micros(timing.end - timing.start),
                waited: Duration::from_micros(timing.all_started - timing.start),
                last_rank,
            });
        }

        // All ranks wait for a straggler alike, so one speaks for them.
        let reporter = usize::from(timing.last_rank == 0);
        if self.rank == reporter
            && let Some(found) = self.stragglers.add(timing.last_rank, wait, timing.end)
        {
            tracing::warn!(
                "{} on {} keeps the others waiting: {} has lost {:.0}% of the last {:.1} s to it",
                self.names.0[found.rank],
                self.hosts[found.rank],
                self.names.0[self.rank],
                100.0 * found.share,
                found.period.as_secs_f32()
            );
        }
    }
}
