//! How many bytes to keep in flight on a path, from its measured rate and round trip.
//!
//! The window is twice their product. While it limits the rate it therefore doubles with each round trip,
//! and it stops once the path does.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

pub(super) struct Window {
    bounds: RangeInclusive<usize>,
    /// Added to the round trips, for the time that a thread may have to wait for a core.
    slack: Duration,
    estimate: Option<Estimate>,
    /// Oldest first.
    flights: VecDeque<InFlight>,
    in_flight: usize,
    delivered: u64,
    round: Round,
}

#[derive(Clone, Copy)]
pub(super) struct Estimate {
    /// In bytes a second.
    pub(super) rate: f64,
    /// Without queueing.
    pub(super) round_trip: Duration,
}

struct InFlight {
    left: usize,
    started: Instant,
    delivered_before: u64,
    /// Whether nothing was ahead of it.
    was_first: bool,
}

/// It ends when bytes that were started during it have been delivered.
#[derive(Default)]
struct Round {
    delivered_before: u64,
    best_rate: f64,
    was_full: bool,
}

impl Estimate {
    pub(super) fn bytes_in(self, time: Duration) -> usize {
        (self.rate * time.as_secs_f64()) as usize
    }
}

impl Window {
    pub(super) fn new(bounds: RangeInclusive<usize>, slack: Duration, estimate: Option<Estimate>) -> Self {
        let (flights, round) = Default::default();
        Self { bounds, slack, estimate, flights, in_flight: 0, delivered: 0, round }
    }

    pub(super) fn estimate(&self) -> Option<Estimate> {
        self.estimate
    }

    pub(super) fn size(&self) -> usize {
        let wanted = self.estimate.map_or(0, |it| it.bytes_in(2 * it.round_trip + self.slack));
        wanted.min(*self.bounds.end()).max(*self.bounds.start())
    }

    pub(super) fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// When the oldest bytes in flight were started.
    pub(super) fn oldest(&self) -> Option<Instant> {
        self.flights.front().map(|flight| flight.started)
    }

    pub(super) fn has_room(&self, len: usize) -> bool {
        self.in_flight == 0 || self.in_flight + len <= self.size()
    }

    /// Notes that more bytes were waiting than the path would take. Only then can the rate be lowered.
    pub(super) fn note_full(&mut self) {
        self.round.was_full = true;
    }

    pub(super) fn start(&mut self, len: usize, now: Instant) {
        let was_first = self.in_flight == 0;
        self.flights.push_back(InFlight {
            left: len,
            started: now,
            delivered_before: self.delivered,
            was_first,
        });
        self.in_flight += len;
    }

    /// The oldest `len` bytes have been delivered.
    pub(super) fn finish(&mut self, mut len: usize, now: Instant) {
        self.delivered += len as u64;
        while let Some(flight) = self.take(&mut len) {
            self.measure(&flight, now);
        }
    }

    /// So many bytes will never be delivered.
    pub(super) fn forget(&mut self, mut len: usize) {
        while self.take(&mut len).is_some() {}
    }

    /// Takes up to `len` bytes off the oldest flight, and returns that if it has none left.
    fn take(&mut self, len: &mut usize) -> Option<InFlight> {
        let oldest = self.flights.front_mut()?;
        let taken = oldest.left.min(*len);
        oldest.left -= taken;
        self.in_flight -= taken;
        *len -= taken;
        if oldest.left > 0 { None } else { self.flights.pop_front() }
    }

    fn measure(&mut self, flight: &InFlight, now: Instant) {
        let took = now.saturating_duration_since(flight.started);
        if took.is_zero() {
            return;
        }
        let rate = (self.delivered - flight.delivered_before) as f64 / took.as_secs_f64();
        let estimate = self.estimate.get_or_insert(Estimate { rate, round_trip: took });
        if took < estimate.round_trip {
            estimate.round_trip = took;
        } else if flight.was_first {
            // The path may have become longer. One pause of the peer must not count for much.
            estimate.round_trip = took.min(2 * estimate.round_trip);
        }

        estimate.rate = estimate.rate.max(rate);
        self.round.best_rate = self.round.best_rate.max(rate);
        if flight.delivered_before >= self.round.delivered_before {
            if self.round.was_full {
                estimate.rate = self.round.best_rate.max(estimate.rate / 2.0);
            }
            self.round = Round { delivered_before: self.delivered, ..Round::default() };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHUNK: usize = 64 << 10;
    const MS: Duration = Duration::from_millis(1);

    /// A path with a bottleneck, on a clock of its own.
    struct Path {
        window: Window,
        now: Instant,
    }

    impl Path {
        fn new(most: usize) -> Self {
            Self { window: Window::new(CHUNK..=most, Duration::ZERO, None), now: Instant::now() }
        }

        /// Keeps the window full for `time`, lets it drain, and returns the rate that was reached.
        fn run(&mut self, rate: f64, round_trip: Duration, time: Duration) -> f64 {
            let (start, mut free_at, mut arrivals, mut delivered) = (self.now, self.now, VecDeque::new(), 0);
            loop {
                while self.now < start + time && self.window.has_room(CHUNK) {
                    self.window.start(CHUNK, self.now);
                    free_at = free_at.max(self.now) + Duration::from_secs_f64(CHUNK as f64 / rate);
                    arrivals.push_back(free_at + round_trip);
                }
                self.window.note_full();
                let Some(incoming) = arrivals.pop_front() else { break };
                self.now = incoming;
                self.window.finish(CHUNK, incoming);
                delivered += CHUNK;
            }
            delivered as f64 / (self.now - start).as_secs_f64()
        }
    }

    #[test]
    fn it_follows_a_path_that_changes() {
        let mut path = Path::new(1 << 30);
        for (rate, round_trip) in [(1e9, 50 * MS), (1e7, 50 * MS), (1e9, MS), (1e9, 20 * MS)] {
            for _ in 0..40 {
                path.run(rate, round_trip, 10 * round_trip);
            }
            let product = rate * round_trip.as_secs_f64();
            assert!(path.run(rate, round_trip, 100 * round_trip) > 0.95 * rate, "{rate} {round_trip:?}");
            assert!((path.window.size() as f64) < 2.5 * product, "{rate} {round_trip:?}");
        }
    }

    #[test]
    fn it_stays_within_its_bound() {
        let mut path = Path::new(4 << 20);
        path.run(1e9, 50 * MS, 2000 * MS);
        assert_eq!((path.window.size(), path.window.in_flight()), (4 << 20, 0));
    }

    #[test]
    fn a_sender_that_has_little_to_send_keeps_it() {
        let mut path = Path::new(1 << 30);
        path.run(1e9, 10 * MS, 1000 * MS);
        let before = path.window.size();
        for _ in 0..100 {
            path.window.start(CHUNK, path.now);
            path.now += 11 * MS;
            path.window.finish(CHUNK, path.now);
        }
        assert!(path.window.size() >= before);
    }
}
