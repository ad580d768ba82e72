//! State shared by the threads of one stream: the stop signal, the number of peers and the last problem.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, thread};

use tfwire::api::fork::Origin;
use tfwire::api::sync::{Condvar, Mutex};
use tfwire::{Code, Result, Runtime};

use crate::net::url::Url;

pub(crate) struct Connections {
    pub(crate) runtime: Runtime,

    origin: Origin,
    state: Mutex<State>,
    stopped: Condvar,
}

#[derive(Default)]
struct State {
    is_stopped: bool,
    hooks: BTreeMap<u64, Box<dyn FnOnce() + Send>>,
    last_hook_id: u64,
    peers: usize,
    /// When the last peer left, if none has connected since.
    last_peer_left: Option<Instant>,
    last_problem: Option<String>,
    /// By URL.
    last_warnings: BTreeMap<String, String>,
}

/// Dropping it removes its hook without running it.
pub(crate) struct StopHook(Arc<Connections>, u64);

/// Counts as one connected peer until it is dropped.
pub(crate) struct PeerGuard(Arc<Connections>);

impl Connections {
    pub(crate) fn new(runtime: &Runtime) -> Arc<Self> {
        let (state, stopped) = Default::default();
        Arc::new(Self { runtime: runtime.clone(), origin: Origin::here(), state, stopped })
    }

    /// Whether this is a forked child, which has the sockets but none of the threads.
    pub(crate) fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    pub(crate) fn check_process(&self) -> Result<()> {
        check_process(self.origin)
    }

    /// Registers `hook` to be called by [`stop`](Self::stop). After the stop, calls it at once.
    pub(crate) fn on_stop(&self, hook: impl FnOnce() + Send + 'static) -> u64 {
        let mut state = self.state.lock();
        state.last_hook_id += 1;
        let number = state.last_hook_id;
        if state.is_stopped {
            drop(state);
            hook();
        } else {
            state.hooks.insert(number, Box::new(hook));
        }
        number
    }

    /// As [`on_stop`](Self::on_stop), but only for as long as the result is kept.
    pub(crate) fn on_stop_scoped(self: &Arc<Self>, hook: impl FnOnce() + Send + 'static) -> StopHook {
        StopHook(self.clone(), self.on_stop(hook))
    }

    /// Ends every connection. Once it returns, the addresses are free.
    pub(crate) fn stop(&self) {
        let mut state = self.state.lock();
        state.is_stopped = true;
        let hooks = mem::take(&mut state.hooks);
        drop(state);
        self.stopped.notify_all();
        for hook in hooks.into_values() {
            hook();
        }
        self.runtime.pool().trim(Duration::ZERO);
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.state.lock().is_stopped
    }

    /// Sleeps, unless the stream stops first. Returns whether it is still running.
    pub(crate) fn pause(&self, time: Duration) -> bool {
        let mut state = self.state.lock();
        self.stopped.wait_while_for(&mut state, |state| !state.is_stopped, time);
        !state.is_stopped
    }

    /// Records a problem, to be quoted if a caller waits for long.
    pub(crate) fn record_problem(&self, url: &Url, problem: impl Display) {
        let mut state = self.state.lock();
        if !state.is_stopped {
            state.last_problem = Some(format!("{url}: {problem}"));
        }
    }

    /// Records a problem that retrying will not cure, and logs it unless it repeats that URL's last warning.
    pub(crate) fn warn(&self, url: &Url, problem: impl Display) {
        let problem = problem.to_string();
        self.record_problem(url, &problem);
        let last = self.state.lock().last_warnings.insert(url.to_string(), problem.clone());
        if last.as_ref() != Some(&problem) && !self.is_stopped() {
            tracing::warn!("{url}: {problem}");
        }
    }

    pub(crate) fn add_peer(self: &Arc<Self>) -> PeerGuard {
        let mut state = self.state.lock();
        state.peers += 1;
        state.last_peer_left = None;
        state.last_problem = None;
        state.last_warnings.clear();
        PeerGuard(self.clone())
    }

    /// The time since the last peer left. `None` if one is connected, or none ever was.
    pub(crate) fn time_without_peers(&self) -> Option<Duration> {
        self.state.lock().last_peer_left.map(|since| since.elapsed())
    }

    /// Describes the connections for a timeout or a warning. `peer` is "reader" or "producer".
    pub(crate) fn describe(&self, peer: &str) -> String {
        let state = self.state.lock();
        let last_problem =
            state.last_problem.as_ref().map_or(String::new(), |last_problem| format!(" ({last_problem})"));
        match state.peers {
            0 => format!("no {peer} is connected{last_problem}"),
            1 => format!("1 {peer} is connected{last_problem}"),
            peers => format!("{peers} {peer}s are connected{last_problem}"),
        }
    }
}

impl Drop for StopHook {
    fn drop(&mut self) {
        let hook = self.0.state.lock().hooks.remove(&self.1);
        // Dropped outside the lock, since what the hook has captured may take other locks.
        drop(hook);
    }
}

impl Drop for PeerGuard {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.peers -= 1;
        state.last_peer_left = (state.peers == 0).then(Instant::now);
    }
}

/// Fails in a child that was forked after `origin` was taken.
pub(crate) fn check_process(origin: Origin) -> Result<()> {
    if origin.is_inherited() {
        return Err(Code::FailedPrecondition.because("it was opened before a fork; open one in this process"));
    }
    Ok(())
}

pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) -> Result<thread::JoinHandle<()>> {
    let spawned = thread::Builder::new().name("tfwire-stream".into()).spawn(work);
    spawned.map_err(|cause| Code::ResourceExhausted.because(format!("cannot start a thread: {cause}")))
}
