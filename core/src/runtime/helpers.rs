//! Threads that copy and reduce bulk data beside the engine. Each starts when it is first needed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread;

use tfwire_api::fork::PerProcess;
use tfwire_api::sync::{Condvar, Mutex, MutexGuard};

use crate::unwind::contain;

type Job = Box<dyn FnOnce() + Send>;

pub(crate) struct Helpers {
    limit: usize,
    shared: PerProcess<Arc<Shared>>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    threads: usize,
    idle: usize,
    closed: bool,
}

impl Helpers {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, shared: PerProcess::new() }
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    pub(crate) fn spawn(&self, job: Job) {
        let shared = self.shared.get();
        let mut state = shared.state.lock();
        state.jobs.push_back(job);
        if state.jobs.len() <= state.idle {
            shared.changed.notify_one();
        } else if state.threads < self.limit.max(1) {
            // If no thread can be had now, the job waits for a later one.
            let has_started = shared.start_thread();
            state.threads += usize::from(has_started);
        }
    }

    /// Runs `job` only if a thread is free for it, and says whether one was.
    pub(crate) fn try_spawn(&self, job: impl FnOnce() + Send + 'static) -> bool {
        let shared = self.shared.get();
        let mut state = shared.state.lock();
        if state.jobs.len() < state.idle {
            shared.changed.notify_one();
        } else if state.threads < self.limit && shared.start_thread() {
            state.threads += 1;
        } else {
            return false;
        }
        state.jobs.push_back(Box::new(job));
        true
    }
}

impl Shared {
    fn start_thread(self: &Arc<Self>) -> bool {
        let shared = self.clone();
        thread::Builder::new().name("tfwire-helper".into()).spawn(move || shared.work()).is_ok()
    }

    fn work(&self) {
        let mut state = self.state.lock();
        loop {
            if let Some(job) = state.jobs.pop_front() {
                MutexGuard::unlocked(&mut state, || contain(job));
            } else if state.closed {
                return;
            } else {
                state.idle += 1;
                self.changed.wait(&mut state);
                state.idle -= 1;
            }
        }
    }
}

impl Drop for Helpers {
    fn drop(&mut self) {
        let shared = self.shared.get();
        shared.state.lock().closed = true;
        shared.changed.notify_all();
    }
}
