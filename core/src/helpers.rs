//! Threads that transports may hand copies to. Each starts when it is first needed.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;

use parking_lot::{Condvar, Mutex, MutexGuard};

type Job = Box<dyn FnOnce() + Send>;

pub(crate) struct Helpers {
    limit: usize,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    news: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    threads: usize,
    closed: bool,
}

impl Helpers {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, shared: Arc::default() }
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    pub(crate) fn spawn(&self, job: Job) {
        let mut state = self.shared.state.lock();
        state.jobs.push_back(job);
        if !self.shared.news.notify_one() && state.threads < self.limit.max(1) {
            let shared = self.shared.clone();
            // If no thread can be had now, the job waits for a later one.
            let started = thread::Builder::new().name("tfwire-helper".into()).spawn(move || shared.work());
            state.threads += usize::from(started.is_ok());
        }
    }
}

impl Shared {
    fn work(&self) {
        let mut state = self.state.lock();
        loop {
            match state.jobs.pop_front() {
                Some(job) => _ = MutexGuard::unlocked(&mut state, || catch_unwind(AssertUnwindSafe(job))),
                None if state.closed => return,
                None => self.news.wait(&mut state),
            }
        }
    }
}

impl Drop for Helpers {
    fn drop(&mut self) {
        self.shared.state.lock().closed = true;
        self.shared.news.notify_all();
    }
}
