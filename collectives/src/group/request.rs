//! Collectives that their caller waits for, on its own thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use smallvec::SmallVec;
use tfwire::api::sync::Mutex;
use tfwire::{Code, Result};

use super::progress::Waiter;
use super::shared::{Shared, panicked};
use crate::collective::Done;
use crate::coordinator::cancelled;
use crate::{Collective, CollectiveId, Outcome};

/// The collectives of one [`Group::submit`](crate::Group::submit). Dropping it leaves them running.
#[derive(Clone)]
pub struct Request {
    shared: Arc<Shared>,
    first: CollectiveId,
    results: Arc<Results>,
}

struct Results {
    is_complete: AtomicBool,
    state: Mutex<State>,
}

struct State {
    outcomes: SmallVec<[Option<Result<Outcome>>; 1]>,
    missing: usize,
    on_complete: Option<Box<dyn FnOnce() + Send>>,
}

impl Shared {
    /// As [`Group::submit`](crate::Group::submit), for collectives that have been checked.
    pub(crate) fn submit(
        self: &Arc<Self>,
        collectives: SmallVec<[Collective; 1]>,
        timeout: Option<Duration>,
    ) -> Request {
        let results = Results::new(collectives.len());
        let waiter = (timeout != Some(Duration::ZERO)).then(|| Waiter::new(self));
        let first = self.start(collectives.into_iter().enumerate().map(|(at, it)| (it, results.done(at))));
        if let Some(waiter) = waiter {
            waiter.wait(|| results.is_complete.load(SeqCst), timeout);
        }
        Request { shared: self.clone(), first, results }
    }

    pub(super) fn start(
        self: &Arc<Self>,
        mut collectives: impl Iterator<Item = (Collective, Done)>,
    ) -> CollectiveId {
        let mut first = CollectiveId(0);
        self.with(|state| {
            first = state.protocol.next_id();
            collectives.by_ref().for_each(|(collective, done)| state.protocol.start(collective, done));
            // If this rank is the last to come, they may complete right here.
            state.read_arena();
        });
        // There are some only after a panic.
        collectives.for_each(|(_, mut done)| done.complete(Err(panicked())));
        first
    }
}

impl Results {
    fn new(count: usize) -> Arc<Self> {
        let state = State { outcomes: (0..count).map(|_| None).collect(), missing: count, on_complete: None };
        Arc::new(Self { is_complete: AtomicBool::new(count == 0), state: Mutex::new(state) })
    }

    /// The callback for one of the collectives.
    fn done(self: &Arc<Self>, index: usize) -> Done {
        let results = self.clone();
        Done::new(move |outcome| {
            let mut state = results.state.lock();
            state.outcomes[index] = Some(outcome);
            state.missing -= 1;
            if state.missing == 0 {
                results.is_complete.store(true, SeqCst);
                let on_complete = state.on_complete.take();
                drop(state);
                if let Some(on_complete) = on_complete {
                    on_complete();
                }
            }
        })
    }
}

impl Request {
    /// Whether all have completed. They make progress without this.
    pub fn is_complete(&self) -> bool {
        self.results.is_complete.load(SeqCst)
    }

    /// Moves the group's data on this thread until all have completed, and says whether that was in time.
    ///
    /// It may run the callbacks of other collectives, and of the endpoint, so it must not be called from one.
    pub fn wait(&self, timeout: Option<Duration>) -> bool {
        self.is_complete()
            || (!self.shared.origin.is_inherited()
                && Waiter::new(&self.shared).wait(|| self.is_complete(), timeout))
    }

    /// Has `action` called once all have completed: at once if they have, and else as a collective's callback
    /// is.
    ///
    /// It replaces any earlier one.
    pub fn on_complete(&self, action: impl FnOnce() + Send + 'static) {
        let mut state = self.results.state.lock();
        if state.missing > 0 {
            state.on_complete = Some(Box::new(action));
            return;
        }
        drop(state);
        action();
    }

    /// As [`Group::cancel`](crate::Group::cancel), for each.
    pub fn cancel(&self) {
        if self.is_complete() || self.shared.origin.is_inherited() {
            return;
        }
        let count = self.results.state.lock().outcomes.len() as u64;
        let ids = (self.first.0..self.first.0 + count).map(CollectiveId);
        self.shared.with(|state| ids.for_each(|id| state.protocol.cancel(id, cancelled())));
    }

    /// Takes the result of one that has completed, by its place in the submission.
    pub fn take(&self, index: usize) -> Result<Outcome> {
        let outcome = self.results.state.lock().outcomes.get_mut(index).and_then(Option::take);
        outcome.unwrap_or_else(|| {
            let problem = format!("the request has no result {index}, or not yet, or no longer");
            Err(Code::InvalidArgument.because(problem))
        })
    }
}
