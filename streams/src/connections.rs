//! What the threads behind one stream's URLs share: how to stop them, and how they are faring.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, thread};

use tfwire::api::fork::Origin;
use tfwire::api::sync::{Condvar, Mutex};
use tfwire::{Code, Result, Runtime};

use crate::dialer::Dialer;
use crate::url::Url;

pub(crate) struct Connections {
    pub(crate) runtime: Runtime,
    pub(crate) dialer: Dialer,
    origin: Origin,
    state: Mutex<State>,
    stopped: Condvar,
}

#[derive(Default)]
struct State {
    is_stopped: bool,
    hooks: BTreeMap<u64, Box<dyn FnOnce() + Send>>,
    hooks_made: u64,
    peers: usize,
    /// When the last peer left, unless another has come.
    deserted: Option<Instant>,
    trouble: Option<String>,
}

/// Is forgotten, and never run, once this is dropped.
pub(crate) struct Hook(Arc<Connections>, u64);

/// Counts as a peer until it is dropped.
pub(crate) struct Presence(Arc<Connections>);

impl Connections {
    pub(crate) fn new(runtime: &Runtime) -> Arc<Self> {
        let (dialer, state, stopped) = Default::default();
        Arc::new(Self { runtime: runtime.clone(), dialer, origin: Origin::here(), state, stopped })
    }

    /// Whether this is a forked child, which has the sockets but none of the threads.
    pub(crate) fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    pub(crate) fn check_process(&self) -> Result<()> {
        if self.is_inherited() {
            return Err(
                Code::FailedPrecondition.because("it was opened before a fork; open one in this process")
            );
        }
        Ok(())
    }

    /// Has [`stop`](Self::stop) call `hook`. If that is past, it is called now.
    pub(crate) fn on_stop(&self, hook: impl FnOnce() + Send + 'static) -> u64 {
        let mut state = self.state.lock();
        state.hooks_made += 1;
        let number = state.hooks_made;
        if state.is_stopped {
            drop(state);
            hook();
        } else {
            state.hooks.insert(number, Box::new(hook));
        }
        number
    }

    /// As [`on_stop`](Self::on_stop), for something that may end before.
    pub(crate) fn on_stop_while(self: &Arc<Self>, hook: impl FnOnce() + Send + 'static) -> Hook {
        Hook(self.clone(), self.on_stop(hook))
    }

    /// Ends every connection. Once it returns, the addresses are free.
    pub(crate) fn stop(&self) {
        let mut state = self.state.lock();
        state.is_stopped = true;
        let hooks = mem::take(&mut state.hooks);
        drop(state);
        self.stopped.notify_all();
        self.dialer.wake();
        hooks.into_values().for_each(|hook| hook());
        self.runtime.pool().trim(Duration::ZERO);
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.state.lock().is_stopped
    }

    /// Sleeps, and says whether to go on.
    pub(crate) fn pause(&self, time: Duration) -> bool {
        let mut state = self.state.lock();
        self.stopped.wait_while_for(&mut state, |state| !state.is_stopped, time);
        !state.is_stopped
    }

    /// Keeps a problem for whoever is found waiting, and says whether it is a new one.
    pub(crate) fn note(&self, url: &Url, problem: impl Display) -> bool {
        let (trouble, mut state) = (Some(format!("{url}: {problem}")), self.state.lock());
        !state.is_stopped && mem::replace(&mut state.trouble, trouble) != state.trouble
    }

    /// As [`note`](Self::note), for a problem that waiting will not cure.
    pub(crate) fn complain(&self, url: &Url, problem: impl Display) {
        if self.note(url, &problem) {
            tracing::warn!("{url}: {problem}");
        }
    }

    pub(crate) fn arrive(self: &Arc<Self>) -> Presence {
        let mut state = self.state.lock();
        (state.peers, state.deserted, state.trouble) = (state.peers + 1, None, None);
        Presence(self.clone())
    }

    /// How long it has been without a peer, having had one.
    pub(crate) fn deserted_for(&self) -> Option<Duration> {
        self.state.lock().deserted.map(|since| since.elapsed())
    }

    /// For a message about a wait. `peer` is what the other side is called.
    pub(crate) fn describe(&self, peer: &str) -> String {
        let state = self.state.lock();
        let trouble = state.trouble.as_ref().map_or(String::new(), |trouble| format!(" ({trouble})"));
        match state.peers {
            0 => format!("no {peer} is connected{trouble}"),
            1 => format!("1 {peer} is connected{trouble}"),
            peers => format!("{peers} {peer}s are connected{trouble}"),
        }
    }
}

impl Drop for Hook {
    fn drop(&mut self) {
        let hook = self.0.state.lock().hooks.remove(&self.1);
        // Outside the lock, with whatever it holds.
        drop(hook);
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.peers -= 1;
        state.deserted = (state.peers == 0).then(Instant::now);
    }
}

pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) -> Result<thread::JoinHandle<()>> {
    let spawned = thread::Builder::new().name("tfwire-stream".into()).spawn(work);
    spawned.map_err(|cause| Code::ResourceExhausted.because(format!("cannot start a thread: {cause}")))
}
