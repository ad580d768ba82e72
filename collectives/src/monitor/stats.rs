//! How long this process has spent in collectives, over all its groups.

use std::collections::BTreeMap;
use std::time::Duration;

use tfwire::api::fork::PerProcess;
use tfwire::api::sync::Mutex;

use super::{Time, Timing};

/// The time that this process has spent in collectives. Time in which several were under way counts once.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// How many have ended.
    pub count: u64,
    /// From the start of each until its end.
    pub time: Duration,
    /// The part of `time` that passed before the last rank had started, by that rank's name.
    pub waited_for: BTreeMap<String, Duration>,
    /// What the latest group to decide has chosen for tensors on GPUs, with NCCL's version or why it stages.
    pub gpu_path: Option<(GpuPath, String)>,
    /// The bytes of this rank's tensors that NCCL has moved.
    pub gpu_bytes_direct: u64,
    /// The bytes of this rank's tensors on GPUs that went through host memory.
    pub gpu_bytes_staged: u64,
}

/// How a group moves tensors on GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuPath {
    /// From GPU to GPU.
    Nccl,
    /// Through pinned host memory.
    Staged,
}

impl Stats {
    /// In Prometheus's text format.
    pub fn prometheus(&self) -> String {
        let mut lines = vec![
            "# TYPE tfwire_collectives_total counter".to_owned(),
            format!("tfwire_collectives_total {}", self.count),
            "# TYPE tfwire_collective_seconds_total counter".to_owned(),
            format!("tfwire_collective_seconds_total {}", self.time.as_secs_f64()),
            "# TYPE tfwire_collective_gpu_bytes_total counter".to_owned(),
            format!("tfwire_collective_gpu_bytes_total{{path=\"nccl\"}} {}", self.gpu_bytes_direct),
            format!("tfwire_collective_gpu_bytes_total{{path=\"staged\"}} {}", self.gpu_bytes_staged),
            "# TYPE tfwire_collective_wait_seconds_total counter".to_owned(),
        ];
        for (rank, time) in &self.waited_for {
            let (rank, seconds) = (tfwire::prometheus::escape(rank), time.as_secs_f64());
            lines.push(format!("tfwire_collective_wait_seconds_total{{peer=\"{rank}\"}} {seconds}"));
        }
        lines.join("\n") + "\n"
    }
}

#[derive(Default)]
struct Totals {
    stats: Stats,
    time_counted_until: Time,
    waits_counted_until: Time,
}

static TOTALS: PerProcess<Mutex<Totals>> = PerProcess::new();

/// The statistics so far.
pub fn stats() -> Stats {
    TOTALS.get().lock().stats.clone()
}

/// Counts a collective, and returns the part of its wait that no other has covered.
pub(super) fn add(timing: Timing, last_rank: &str) -> Duration {
    TOTALS.get().lock().add(timing, last_rank)
}

pub(crate) fn note_gpu_path(path: GpuPath, detail: String) {
    TOTALS.get().lock().stats.gpu_path = Some((path, detail));
}

pub(crate) fn count_gpu_bytes(direct: usize, staged: usize) {
    let stats = &mut TOTALS.get().lock().stats;
    stats.gpu_bytes_direct += direct as u64;
    stats.gpu_bytes_staged += staged as u64;
}

impl Totals {
    fn add(&mut self, timing: Timing, last_rank: &str) -> Duration {
        self.stats.count += 1;
        self.stats.time += advance(&mut self.time_counted_until, timing.start, timing.end);
        let wait = advance(&mut self.waits_counted_until, timing.start, timing.all_started);
        if wait.is_zero() {
            return wait;
        }
        match self.stats.waited_for.get_mut(last_rank) {
            Some(total) => *total += wait,
            None => _ = self.stats.waited_for.insert(last_rank.to_owned(), wait),
        }
        wait
    }
}

/// The part of a period that lies after `counted_until`, which then moves to its end.
fn advance(counted_until: &mut Time, start: Time, end: Time) -> Duration {
    let uncounted = end.saturating_sub(start.max(*counted_until));
    if uncounted > 0 {
        *counted_until = end;
    }
    Duration::from_micros(uncounted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn collectives_that_overlap_count_their_time_once() {
        let mut totals = Totals::default();
        for (start, all_started, end) in [(100, 400, 410), (110, 420, 450), (120, 300, 460), (500, 500, 510)]
        {
            totals.add(Timing { start, all_started, end, last_rank: 1 }, "rank 1");
        }
        let waited_for = [("rank 1".to_owned(), Duration::from_micros(320))].into();
        assert_eq!(
            totals.stats,
            Stats { count: 4, time: Duration::from_micros(370), waited_for, ..Stats::default() }
        );
    }
}
