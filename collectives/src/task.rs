//! Futures with no thread of their own. Each runs on whichever thread wakes it, which is mostly the
//! endpoint's: a piece is reduced while it is in that core's cache, and no step waits for a wake-up.
//!
//! So whatever may wake a task while it holds a lock, as a shared future does, must itself be in a
//! task or [`deferring`].

use std::cell::RefCell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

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

/// Does `action`, and only then runs the tasks that it has woken, even if it panics.
pub(crate) fn deferring(action: impl FnOnce()) {
    let is_outermost = with_queue(|queue| {
        let was_closed = queue.is_none();
        queue.get_or_insert_default();
        was_closed
    });
    if is_outermost != Some(true) {
        return action();
    }
    let outcome = catch_unwind(AssertUnwindSafe(action));
    while let Some(runnable) = with_queue(|queue| queue.as_mut()?.pop_front()).flatten() {
        runnable.run();
    }
    with_queue(Option::take);
    if let Err(panic) = outcome {
        resume_unwind(panic);
    }
}

fn schedule(runnable: Runnable) {
    deferring(|| {
        let mut runnable = Some(runnable);
        with_queue(|queue| queue.get_or_insert_default().extend(runnable.take()));
        if let Some(runnable) = runnable {
            runnable.run();
        }
    });
}

/// A thread that is exiting has no queue, and then tasks nest.
fn with_queue<T>(action: impl FnOnce(&mut Option<VecDeque<Runnable>>) -> T) -> Option<T> {
    WOKEN.try_with(|queue| action(&mut queue.borrow_mut())).ok()
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_panic_loses_neither_the_tasks_that_were_woken_nor_later_ones() {
        let (sender, ran) = mpsc::channel();
        let report = |name: &'static str| {
            let sender = sender.clone();
            spawn(async move { sender.send(name).unwrap() });
        };
        let action = || {
            report("before");
            panic!("on purpose");
        };
        assert!(catch_unwind(AssertUnwindSafe(|| deferring(action))).is_err());
        report("after");
        assert_eq!(ran.try_iter().collect::<Vec<_>>(), ["before", "after"]);
    }
}
