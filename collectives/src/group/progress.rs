//! The threads that move a group's data: a caller that waits, and else one in the background.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{hint, thread};

use tfwire::{Code, Driver, Result};

use super::shared::Shared;
use crate::arena::Sleeper;

/// Polls before the first look at the clock. After them a caller yields its core between polls.
const QUICK_POLLS: usize = 40;
/// A caller has nothing else to do, and a wake-up delays every rank. So it spins for this many
/// `TFWIRE_SPIN`s.
const CALLERS_SPINS: u32 = 10;
/// A caller that has waited this long for the arena runs the endpoint too.
const ARENA_ALONE: Duration = Duration::from_micros(200);

/// A thread that moves the group's data while it waits. The others leave the arena to it meanwhile.
pub(super) struct Waiter<'a> {
    shared: &'a Arc<Shared>,
    driver: Option<Driver<'a>>,
}

impl<'a> Waiter<'a> {
    /// Make it before starting what it waits for, so that no other thread is woken for that.
    pub(super) fn new(shared: &'a Arc<Shared>) -> Self {
        shared.pollers.fetch_add(1, SeqCst);
        let mut waiter = Self { shared, driver: None };
        if !shared.is_shared_memory {
            waiter.drive();
        }
        waiter
    }

    /// Says whether `is_done` came true in time.
    pub(super) fn wait(mut self, is_done: impl Fn() -> bool, timeout: Option<Duration>) -> bool {
        let mut deadline = None;
        let mut time_left = |now: Instant| {
            let deadline = (*deadline.get_or_insert_with(|| timeout.and_then(|it| now.checked_add(it))))?;
            Some(deadline.saturating_duration_since(now))
        };
        while !self.spin(&is_done, &mut time_left) {
            let left = time_left(Instant::now());
            if left == Some(Duration::ZERO) {
                return false;
            }
            // The endpoint's own thread takes over.
            self.driver = None;
            let armed = self.shared.doorbells.arm(Sleeper::Caller);
            if !is_done() && !self.shared.poll().0 {
                self.shared.doorbells.sleep(Sleeper::Caller, armed, left);
            }
        }
        if let Some(driver) = self.driver.take() {
            driver.finish();
        }
        true
    }

    /// Polls until it is done, nothing has moved for a while, or the time is up. Says whether it is done.
    fn spin(
        &mut self,
        is_done: impl Fn() -> bool,
        mut time_left: impl FnMut(Instant) -> Option<Duration>,
    ) -> bool {
        let spin = self.shared.node.runtime.settings().spin * CALLERS_SPINS;
        let (mut idle_polls, mut idle_since) = (0, None);
        while !is_done() {
            let (has_records, has_transfers) = self.shared.poll();
            let has_moved = self.driver.as_mut().is_some_and(Driver::poll) || has_records;
            if is_done() {
                break;
            }
            if has_transfers {
                self.drive();
            }
            if has_moved {
                (idle_polls, idle_since) = (0, None);
            } else if idle_polls < QUICK_POLLS && !spin.is_zero() {
                // One with the endpoint makes system calls.
                idle_polls += if self.driver.is_some() { QUICK_POLLS / 4 } else { 1 };
                hint::spin_loop();
                continue;
            }
            let now = Instant::now();
            let idle = now - *idle_since.get_or_insert(now);
            if time_left(now) == Some(Duration::ZERO) || (!has_moved && idle >= spin) {
                return false;
            }
            if idle >= ARENA_ALONE {
                self.drive();
            }
            if !has_moved {
                thread::yield_now();
            }
        }
        true
    }

    fn drive(&mut self) {
        if self.driver.is_none() {
            self.driver = self.shared.node.directory().endpoint().drive();
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.driver = None;
        self.shared.stop_polling();
    }
}

impl Shared {
    /// The last to stop leaves what is pending to the background thread.
    fn stop_polling(self: &Arc<Self>) {
        if self.pollers.fetch_sub(1, SeqCst) == 1 {
            self.with(|_| {});
        }
    }

    /// It sleeps until the arena rings while no caller waits, and ends with the group.
    pub(super) fn spawn_background_thread(self: &Arc<Self>) -> Result<()> {
        let (group, doorbells) = (Arc::downgrade(self), self.doorbells.clone());
        let work = move || {
            while let Some(shared) = group.upgrade() {
                shared.pollers.fetch_add(1, SeqCst);
                shared.poll_while_busy();
                // Before it is armed, so that no ring is missed.
                let rings = doorbells.rings(Sleeper::Background);
                shared.stop_polling();
                if shared.is_closed.load(SeqCst) {
                    return;
                }
                drop(shared);
                doorbells.sleep_until_rung(Sleeper::Background, rings);
            }
        };
        match thread::Builder::new().name("tfwire-arena".into()).spawn(work) {
            Ok(_) => Ok(()),
            Err(cause) => Err(Code::ResourceExhausted.because(format!("cannot start a thread: {cause}"))),
        }
    }

    fn poll_while_busy(self: &Arc<Self>) {
        let mut last_record = Instant::now();
        loop {
            if self.poll().0 {
                last_record = Instant::now();
            } else if last_record.elapsed() >= self.node.runtime.settings().spin || !self.is_busy() {
                return;
            } else {
                // The process is computing, or a caller would be here.
                thread::yield_now();
            }
        }
    }
}
