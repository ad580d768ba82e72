//! Futures with no thread of their own. Each runs on whichever thread wakes it, which is mostly the
//! endpoint's: a piece is reduced while it is in that core's cache, and no step waits for a wake-up.
//!
//! So whatever may wake a task while it holds a lock, as a shared future does, must itself be in a
//! task or [`deferring`].

use std::cell::RefCell;
use std::collections::VecDeque;
use std::panic::AssertUnwindSafe;

use async_task::Runnable;
use futures::FutureExt;

thread_local! {
    /// While this thread is deferring: the tasks that have been woken.
    static WOKEN: RefCell<Option<VecDeque<Runnable>>> = const { RefCell::new(None) };
}

/// Starts a task. If it panics it is dropped, and that must be enough to fail what waits on it.
pub(crate) fn spawn(future: impl Future<Output = ()> + Send + 'static) {
    let (runnable, task) = async_task::spawn(AssertUnwindSafe(future).catch_unwind(), schedule);
    task.detach();
    runnable.schedule();
}

/// Does `action`, and only then runs the tasks that it has woken.
pub(crate) fn deferring(action: impl FnOnce()) {
    let is_outermost = with_queue(|queue| queue.is_none() && queue.insert(VecDeque::new()).is_empty());
    action();
    if is_outermost == Some(true) {
        while let Some(runnable) = with_queue(|queue| queue.as_mut()?.pop_front()).flatten() {
            runnable.run();
        }
        with_queue(Option::take);
    }
}

fn schedule(runnable: Runnable) {
    deferring(|| {
        let mut runnable = Some(runnable);
        with_queue(|queue| queue.as_mut().map(|queue| queue.extend(runnable.take())));
        runnable.map(Runnable::run);
    });
}

/// A thread that is exiting has no queue, and then tasks nest.
fn with_queue<T>(action: impl FnOnce(&mut Option<VecDeque<Runnable>>) -> T) -> Option<T> {
    WOKEN.try_with(|queue| action(&mut queue.borrow_mut())).ok()
}
