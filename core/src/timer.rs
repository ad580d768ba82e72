//! Deadlines for whatever is not a fetch. One thread serves all those of a process.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use tfwire_api::fork::{Origin, PerProcess};
use tfwire_api::sync::{Condvar, Mutex, MutexGuard};

use crate::unwind::contain;
use crate::{Code, Result};

static QUEUE: PerProcess<Queue> = PerProcess::new();

/// A timer's due time and its serial number.
type Key = (Instant, u64);

/// An action that runs after a delay, unless this is dropped first.
///
/// ```
/// # use std::time::Duration;
/// let (sender, receiver) = std::sync::mpsc::channel();
/// let _timer = tfwire::Timer::start(Duration::from_millis(1), move || sender.send(()).unwrap())?;
/// receiver.recv().unwrap();
/// # Ok::<(), tfwire::Error>(())
/// ```
#[must_use = "dropping it cancels it"]
pub struct Timer {
    /// A delay that is too long to count has none.
    key: Option<Key>,
    origin: Origin,
}

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    actions: BTreeMap<Key, Box<dyn FnOnce() + Send>>,
    started: u64,
    has_thread: bool,
    /// When the thread wakes by itself. A cancel leaves it, so a series of cancelled timers wakes nobody.
    next_wake: Option<Instant>,
}

impl Timer {
    /// Runs `action` after `delay`, on the thread of all timers, where it must not wait.
    ///
    /// Dropping the timer does not wait for an action that has begun.
    pub fn start(delay: Duration, action: impl FnOnce() + Send + 'static) -> Result<Self> {
        let origin = Origin::here();
        let Some(due) = Instant::now().checked_add(delay) else { return Ok(Self { key: None, origin }) };
        let queue = QUEUE.get();
        let mut state = queue.state.lock();
        if !state.has_thread {
            let spawned = thread::Builder::new().name("tfwire-timer".into()).spawn(|| queue.run());
            spawned
                .map_err(|cause| Code::ResourceExhausted.because(format!("cannot start a timer: {cause}")))?;
            state.has_thread = true;
        }
        state.started += 1;
        let key = (due, state.started);
        state.actions.insert(key, Box::new(action));
        if state.next_wake.is_none_or(|wake| due < wake) {
            state.next_wake = Some(due);
            queue.changed.notify_one();
        }
        Ok(Self { key: Some(key), origin })
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        if let Some(key) = self.key
            && !self.origin.is_inherited()
        {
            let action = QUEUE.get().state.lock().actions.remove(&key);
            // Outside the lock: it may own another timer.
            drop(action);
        }
    }
}

impl Queue {
    fn run(&self) {
        let mut state = self.state.lock();
        loop {
            let now = Instant::now();
            if let Some(first) = state.actions.first_entry()
                && first.key().0 <= now
            {
                let action = first.remove();
                MutexGuard::unlocked(&mut state, || contain(action));
                continue;
            }
            if state.next_wake.is_some_and(|wake| wake <= now) {
                state.next_wake = state.actions.keys().next().map(|&(due, _)| due);
            }
            match state.next_wake {
                Some(wake) => self.changed.wait_until(&mut state, wake),
                None => self.changed.wait(&mut state),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{self, RecvTimeoutError};

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    #[test]
    fn timers_fire_in_order_and_never_early() {
        let (sender, fired) = mpsc::channel();
        let _later = Timer::start(2 * LONG, || ()).unwrap();
        let start = Instant::now();
        let _timers = [5, 20, 40].map(Duration::from_millis).map(|delay| {
            let sender = sender.clone();
            Timer::start(delay, move || sender.send((delay, start.elapsed())).unwrap()).unwrap()
        });
        for expected in [5, 20, 40].map(Duration::from_millis) {
            let (delay, waited) = fired.recv_timeout(LONG).unwrap();
            assert!(delay == expected && waited >= delay, "{delay:?} fired after {waited:?}");
        }
    }

    #[test]
    fn a_dropped_timer_frees_its_action_at_once() {
        for delay in [LONG, Duration::MAX] {
            let (sender, fired) = mpsc::channel();
            drop(Timer::start(delay, move || sender.send(()).unwrap()).unwrap());
            assert_eq!(fired.recv_timeout(Duration::ZERO), Err(RecvTimeoutError::Disconnected));
        }
    }

    #[test]
    fn neither_a_cancel_nor_a_panic_stops_later_timers() {
        let (sender, fired) = mpsc::channel();
        drop(Timer::start(Duration::from_millis(5), || ()));
        let _panics = Timer::start(Duration::from_millis(10), || panic!("on purpose")).unwrap();
        let _fires = Timer::start(Duration::from_millis(20), move || sender.send(()).unwrap()).unwrap();
        assert_eq!(fired.recv_timeout(LONG), Ok(()));
    }
}
