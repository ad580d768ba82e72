//! Who started a collective last, and when.
//!
//! Every message of data carries the latest start that its sender knows of. No collective ends anywhere
//! before a chain of messages has come from every rank, so by then each rank knows the last start of all,
//! even of a rank that it never talks to. That takes a common clock, which is the coordinator's.

use std::time::Duration;

use super::{Pending, Protocol};
use crate::Rank;
use crate::monitor::{Time, Timing};
use crate::network::control::Control;
use crate::network::{LastStart, Network};

/// Clocks that nothing keeps in step drift by up to 50 µs a second.
const SYNC_INTERVAL: Duration = Duration::from_secs(10);
/// The first round trips are often slow ones.
const ROUND_TRIPS: u8 = 3;

#[derive(Default)]
pub(super) struct Clock {
    /// What the coordinator's clock is ahead of this rank's.
    offset: i64,
    next_sync: Time,
    trips_left: u8,
}

impl<N: Network> Protocol<N> {
    /// What turns this process's time into the coordinator's.
    pub(crate) fn clock_offset(&self) -> i64 {
        self.clock.offset
    }

    /// Asks the coordinator for its time, if that is due. An idle group never does.
    pub(super) fn sync_clock(&mut self) {
        let now = self.network.now();
        if self.rank != 0 && self.ending.is_none() && now >= self.clock.next_sync {
            self.clock.next_sync = now + SYNC_INTERVAL.as_micros() as Time;
            self.clock.trips_left = ROUND_TRIPS;
            self.network.send_control(0, Control::Ping(now));
        }
    }

    pub(super) fn answer_ping(&mut self, from: Rank, sent: Time) {
        let answered = self.network.now();
        self.network.send_control(from, Control::Pong { sent, answered });
    }

    /// The coordinator answered between `sent` and now. The offset changes only if it says otherwise, so a
    /// slow round trip spoils nothing, and clocks that agree are left alone.
    pub(super) fn take_pong(&mut self, sent: Time, answered: Time) {
        let now = self.network.now();
        let ahead_of = |own: Time| answered.wrapping_sub(own) as i64;
        self.clock.offset = self.clock.offset.max(ahead_of(now)).min(ahead_of(sent));
        self.clock.trips_left = self.clock.trips_left.saturating_sub(1);
        if self.clock.trips_left > 0 && self.ending.is_none() {
            self.network.send_control(0, Control::Ping(now));
        }
    }

    /// For a collective that ends now.
    pub(super) fn timing(&self, pending: &Pending<N::Message>) -> Timing {
        let (start, end) = (pending.start, self.network.now());
        let last_rank = pending.last_start.rank();
        if last_rank == self.rank || last_rank >= self.names.len() {
            return Timing { start, all_started: start, end, last_rank: self.rank };
        }
        let wait = pending.last_start.micros_after(self.clock.stamp(start, self.rank));
        Timing { start, all_started: end.min(start + wait), end, last_rank }
    }
}

impl Clock {
    pub(super) fn stamp(&self, start: Time, rank: Rank) -> LastStart {
        LastStart::new(start.wrapping_add_signed(self.offset), rank)
    }
}
