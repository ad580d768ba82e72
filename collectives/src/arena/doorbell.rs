//! The futexes that a rank's threads sleep on. Ringing one costs a system call only if it is armed.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::time::Duration;

use rustix::thread::futex;

use super::PAGE;
use super::mapping::Mapping;

/// The rest of a word counts its rings.
const ARMED: u32 = 1;

/// Each has a doorbell, so that a message wakes only the one that will use it.
#[derive(Clone, Copy)]
pub(crate) enum Sleeper {
    /// The threads that wait for collectives.
    Caller,
    /// The thread that reads the arena when no caller does.
    Background,
}

#[derive(Clone)]
pub(crate) struct Doorbells(Arc<Mapping>);

impl Doorbells {
    pub(super) fn at_start_of(mapping: Arc<Mapping>) -> Self {
        Self(mapping)
    }

    /// For a rank without an arena.
    pub(crate) fn private() -> io::Result<Self> {
        Ok(Self(Arc::new(Mapping::private(PAGE)?)))
    }

    /// Has the next ring end a sleep. Check for work after this, and then sleep on what it returns.
    pub(crate) fn arm(&self, sleeper: Sleeper) -> u32 {
        let value = self.word(sleeper).fetch_or(ARMED, SeqCst) | ARMED;
        fence(SeqCst);
        value
    }

    /// A number that changes with every ring.
    pub(crate) fn rings(&self, sleeper: Sleeper) -> u32 {
        self.word(sleeper).load(SeqCst) & !ARMED
    }

    /// For a thread whose doorbell another arms, perhaps while it sleeps.
    pub(crate) fn sleep_until_rung(&self, sleeper: Sleeper, rings: u32) {
        loop {
            let value = self.word(sleeper).load(SeqCst);
            if value & !ARMED != rings {
                return;
            }
            self.sleep(sleeper, value, None);
        }
    }

    /// It may also return for no reason.
    pub(crate) fn sleep(&self, sleeper: Sleeper, value: u32, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        let _ = futex::wait(self.word(sleeper), futex::Flags::empty(), value, timeout.as_ref());
    }

    /// Wakes those that are armed, and so may have missed what this thread has just written.
    pub(crate) fn ring(&self, sleepers: &[Sleeper]) {
        fence(SeqCst);
        for word in sleepers.iter().map(|&sleeper| self.word(sleeper)) {
            let disarm = |value: u32| (value & ARMED != 0).then(|| value.wrapping_add(1));
            if word.fetch_update(SeqCst, Relaxed, disarm).is_ok() {
                let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
            }
        }
    }

    fn word(&self, sleeper: Sleeper) -> &AtomicU32 {
        // SAFETY: a mapping has a page at least, whose first words are only ever used as these.
        unsafe { &*self.0.0.data.cast::<AtomicU32>().add(sleeper as usize) }
    }
}
