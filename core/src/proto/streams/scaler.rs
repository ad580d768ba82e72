//! How many streams to send on: none until there is bulk data, and then as many as raise the rate.
//!
//! A cap on each flow, a small socket buffer and a busy thread all look alike from here. So the scaler
//! tries twice or half the number, and keeps what was better. Its clock runs only while data is in flight.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

/// So many bytes within so long count as bulk data.
const BULK: (u64, Duration) = (4 << 20, Duration::from_millis(100));
/// So does less, if it occupies the main link for this long.
const BLOCKED: Duration = Duration::from_millis(5);
/// A trial goes on without the streams that have not opened by then.
const OPENING: Duration = Duration::from_secs(3);
/// The least times for new streams to speed up, and then to be measured. Each is also four round trips.
const SETTLING: Duration = Duration::from_millis(40);
const MEASURING: Duration = Duration::from_millis(100);
/// The time after a trial that has failed. It doubles with each.
const PAUSES: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(256);
/// More streams must raise the rate by this factor, and fewer must keep this share of it.
const LEAST_GAIN: f64 = 1.2;
const LEAST_SHARE: f64 = 0.93;
/// With a longer round trip one socket's buffer is far too small, and each trial is slow.
const LONG_PATH: Duration = Duration::from_millis(5);
const STREAMS_ON_A_LONG_PATH: usize = 8;
/// More senders than these divide their streams among them. Where they share a bottleneck, each would
/// otherwise find that more streams help, since those take from the others.
const SENDERS_WITH_ALL_STREAMS: usize = 4;

/// What the connection has done since the last one.
pub(super) struct Sample {
    pub(super) now: Instant,
    /// The bytes of bulk data that have ever been queued, and that streams have ever delivered.
    pub(super) queued: u64,
    pub(super) delivered: u64,
    pub(super) is_main_link_busy: bool,
    pub(super) are_streams_busy: bool,
    /// The endpoint's connections that are sending, with this one.
    pub(super) senders: usize,
    pub(super) open: usize,
    pub(super) round_trip: Duration,
}

pub(super) struct Scaler {
    bounds: RangeInclusive<usize>,
    count: usize,
    last: Option<Sample>,
    /// While there are no streams: when the count of bulk data last began, and from what.
    interval: Option<(Instant, u64)>,
    blocked: Duration,

    /// What is left of the time for opening, and of that before measuring.
    opening: Duration,
    skipping: Duration,
    measured: (u64, Duration),
    /// The most that there have been during this measurement.
    senders: usize,
    /// During a trial, the number before it and the rate of that.
    baseline: Option<(usize, f64)>,
    tries_more: bool,
    pause: Duration,
}

impl Scaler {
    pub(super) fn new(bounds: RangeInclusive<usize>) -> Self {
        Self {
            bounds,
            count: 0,
            last: None,
            interval: None,
            blocked: Duration::ZERO,
            opening: OPENING,
            skipping: SETTLING,
            measured: (0, Duration::ZERO),
            senders: 1,
            baseline: None,
            tries_more: true,
            pause: *PAUSES.start(),
        }
    }

    /// How many streams to send on.
    pub(super) fn count(&self) -> usize {
        self.count
    }

    /// How many to keep open, which is more during a trial of fewer.
    pub(super) fn kept(&self) -> usize {
        self.baseline.map_or(0, |(count, _)| count).max(self.count)
    }

    pub(super) fn observe(&mut self, sample: Sample) {
        let last = self.last.take();
        let elapsed = last.as_ref().map_or(Duration::ZERO, |it| sample.now.saturating_duration_since(it.now));
        if self.count == 0 {
            self.look_for_bulk(last.as_ref(), &sample, elapsed);
        } else if let Some(last) = last.filter(|it| it.are_streams_busy) {
            self.measure(sample.delivered - last.delivered, elapsed, &sample);
        }
        self.last = Some(sample);
    }

    fn look_for_bulk(&mut self, last: Option<&Sample>, sample: &Sample, elapsed: Duration) {
        let was_busy = last.is_some_and(|it| it.is_main_link_busy);
        self.blocked = if was_busy { self.blocked + elapsed } else { Duration::ZERO };
        self.interval.take_if(|(start, _)| sample.now.saturating_duration_since(*start) > BULK.1);
        let (_, before) = *self.interval.get_or_insert((sample.now, last.map_or(0, |it| it.queued)));
        if sample.queued - before >= BULK.0 || self.blocked >= BLOCKED {
            self.count = *self.bounds.start();
        }
    }

    fn measure(&mut self, bytes: u64, elapsed: Duration, sample: &Sample) {
        let round_trips = 4 * sample.round_trip;
        if sample.open < self.count && !self.opening.is_zero() {
            self.opening = self.opening.saturating_sub(elapsed);
            return;
        }
        if !self.skipping.is_zero() {
            self.skipping = self.skipping.saturating_sub(elapsed);
            return;
        }
        self.measured = (self.measured.0 + bytes, self.measured.1 + elapsed);
        self.senders = self.senders.max(sample.senders);
        if self.measured.1 < MEASURING.max(round_trips) {
            return;
        }
        let rate = self.measured.0 as f64 / self.measured.1.as_secs_f64();
        self.measured = (0, Duration::ZERO);
        self.opening = OPENING;
        self.skipping = SETTLING.max(round_trips);
        self.decide(rate, sample.round_trip);
        self.senders = 1;
    }

    fn decide(&mut self, rate: f64, round_trip: Duration) {
        if self.kept() > self.most() {
            self.count = self.count.min(self.most());
            self.baseline = None;
            return;
        }
        if let Some((count, before)) = self.baseline.take() {
            let needed = if self.tries_more { LEAST_GAIN } else { LEAST_SHARE };
            if rate < needed * before {
                self.count = count;
                return self.reverse_direction();
            }
            self.pause = *PAUSES.start();
        } else if self.next_count(round_trip) == self.count {
            self.tries_more = !self.tries_more;
        }
        let next = self.next_count(round_trip);
        if next == self.count {
            return self.reverse_direction();
        }
        self.baseline = Some((self.count, rate));
        self.count = next;
    }

    fn next_count(&self, round_trip: Duration) -> usize {
        let next = match self.tries_more {
            true if round_trip >= LONG_PATH => STREAMS_ON_A_LONG_PATH.max(2 * self.count),
            true => 2 * self.count,
            false => self.count / 2,
        };
        next.clamp(*self.bounds.start(), self.most())
    }

    fn most(&self) -> usize {
        let share = SENDERS_WITH_ALL_STREAMS * self.bounds.end() / self.senders;
        share.clamp(*self.bounds.start(), *self.bounds.end())
    }

    fn reverse_direction(&mut self) {
        self.tries_more = !self.tries_more;
        self.skipping += self.pause;
        self.pause = (2 * self.pause).min(*PAUSES.end());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    struct Rig {
        scaler: Scaler,
        now: Instant,
        bytes: u64,
        senders: usize,
    }

    impl Rig {
        fn new(bounds: RangeInclusive<usize>) -> Self {
            Self { scaler: Scaler::new(bounds), now: Instant::now(), bytes: 0, senders: 1 }
        }

        /// Sends for `seconds` at the bytes a millisecond that `rate` gives for a number of streams.
        /// Returns the number that was in use for longest.
        fn run(&mut self, seconds: u32, round_trip: Duration, rate: impl Fn(u64) -> u64) -> usize {
            let mut uses = [0; 65];
            for _ in 0..1000 * seconds {
                let open = self.scaler.count();
                uses[open] += 1;
                self.now += MS;
                self.bytes += rate(open.max(1) as u64);
                self.scaler.observe(Sample {
                    now: self.now,
                    queued: self.bytes,
                    delivered: self.bytes,
                    is_main_link_busy: false,
                    are_streams_busy: open > 0,
                    senders: self.senders,
                    open,
                    round_trip,
                });
            }
            (0..uses.len()).max_by_key(|&count| uses[count]).unwrap()
        }
    }

    #[test]
    fn a_trickle_gets_no_stream_and_a_full_link_one() {
        let mut rig = Rig::new(1..=16);
        assert_eq!(rig.run(10, MS, |_| 10_000), 0);
        assert_eq!(rig.run(10, MS, |_| 125_000), 1);
    }

    #[test]
    fn it_finds_as_many_as_a_cap_on_each_flow_takes_and_gives_them_back() {
        for round_trip in [MS, 50 * MS] {
            let mut rig = Rig::new(1..=16);
            assert_eq!(rig.run(4, round_trip, |streams| streams.min(8) * 500_000), 8);
            rig.run(30, round_trip, |streams| streams.min(2) * 500_000);
            assert_eq!(rig.run(30, round_trip, |streams| streams.min(2) * 500_000), 2);
        }
    }

    #[test]
    fn many_senders_divide_the_streams_although_each_would_gain_from_more() {
        let gains = |streams| streams * 500_000;
        for round_trip in [MS, 50 * MS] {
            for (bounds, senders, share) in
                [(1..=16, 4, 16), (1..=16, 16, 4), (1..=16, 500, 1), (2..=16, 500, 2)]
            {
                let mut rig = Rig { senders, ..Rig::new(bounds) };
                assert_eq!(rig.run(10, round_trip, gains), share, "{senders} senders");
            }
        }
    }

    #[test]
    fn its_share_follows_the_number_of_senders() {
        let mut rig = Rig::new(1..=16);
        for (senders, share) in [(1, 16), (32, 2), (1, 16)] {
            rig.senders = senders;
            rig.run(30, MS, |streams| streams * 500_000);
            assert_eq!(rig.run(30, MS, |streams| streams * 500_000), share, "{senders} senders");
        }
    }

    #[test]
    fn it_keeps_to_its_bounds() {
        for (bounds, expected) in [(1..=3, 3), (4..=4, 4), (0..=0, 0)] {
            assert_eq!(Rig::new(bounds).run(10, MS, |streams| streams * 500_000), expected);
        }
        assert_eq!(Rig::new(2..=16).run(10, MS, |_| 500_000), 2);
    }
}
