//! Finds a rank that is late again and again. One long wait, as for a checkpoint, does not make one.

use std::mem;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::Time;
use crate::Rank;

/// A shorter wait is the scheduler's noise.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);
/// A rank is judged once it has been waited for so often, over at least so long.
const LEAST_WAITS: u32 = 5;
const SHORTEST_PERIOD: Duration = Duration::from_secs(2);
/// Of the period, without its longest wait.
const LEAST_SHARE: f64 = 0.2;

#[derive(Debug, PartialEq)]
pub(super) struct Straggler {
    pub(super) rank: Rank,
    pub(super) period: Duration,
    /// The part of `period` that was spent waiting for it.
    pub(super) share: f64,
}

pub(super) struct Stragglers {
    interval: Duration,
    by_rank: FxHashMap<Rank, Waits>,
}

/// The waits for one rank since it was last judged.
#[derive(Default)]
struct Waits {
    since: Time,
    count: u32,
    total: Duration,
    longest: Duration,
    silent_until: Time,
}

impl Stragglers {
    /// A rank is found at most once in `interval`, or with zero never.
    pub(super) fn new(interval: Duration) -> Self {
        Self { interval, by_rank: FxHashMap::default() }
    }

    pub(super) fn add(&mut self, rank: Rank, wait: Duration, now: Time) -> Option<Straggler> {
        if wait < SHORTEST_WAIT || self.interval.is_zero() {
            return None;
        }
        let waits = self.by_rank.entry(rank).or_default();
        if now < waits.silent_until {
            return None;
        }
        if waits.count == 0 {
            waits.since = now - wait.as_micros() as Time;
        }
        waits.count += 1;
        waits.total += wait;
        waits.longest = waits.longest.max(wait);
        let period = Duration::from_micros(now - waits.since);
        if waits.count < LEAST_WAITS || period < SHORTEST_PERIOD {
            return None;
        }

        let Waits { total, longest, .. } = mem::take(waits);
        if (total - longest).div_duration_f64(period) < LEAST_SHARE {
            return None;
        }
        waits.silent_until = now + self.interval.as_micros() as Time;
        Some(Straggler { rank, period, share: total.div_duration_f64(period) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The steps at which a straggler is found, and its share in percent. A step is 100 ms of work and a wait.
    fn found(interval: u64, waits: impl IntoIterator<Item = (Rank, u64)>) -> Vec<(usize, u32)> {
        let (mut stragglers, mut now, mut found) =
            (Stragglers::new(Duration::from_secs(interval)), 0, Vec::new());
        for (step, (rank, milliseconds)) in waits.into_iter().enumerate() {
            now += (100 + milliseconds) * 1000;
            if let Some(straggler) = stragglers.add(rank, Duration::from_millis(milliseconds), now) {
                found.push((step, (100.0 * straggler.share) as u32));
            }
        }
        found
    }

    #[test]
    fn a_rank_that_is_always_late_is_found_once_in_an_interval() {
        assert_eq!(found(30, [(1, 300); 100]), [(5, 78), (85, 78)]);
        assert_eq!(found(0, [(1, 300); 100]), []);
    }

    #[test]
    fn small_waits_one_long_wait_and_ranks_that_take_turns_make_no_straggler() {
        assert_eq!(found(30, [(1, 10); 100]), []);
        assert_eq!(found(30, [(1, 60_000)].into_iter().chain([(1, 2); 100])), []);
        assert_eq!(found(30, (0..100).map(|step| (step % 8, 100))), []);
    }
}
