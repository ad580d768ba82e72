//! Threads that transports may hand copies to. Each starts when it is first needed.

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
            let shared = shared.clone();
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
