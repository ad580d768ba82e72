//! The thread that turns this process's events into text, so that the collectives need not.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, thread};

use tfwire::api::sync::{Condvar, Mutex};
use tfwire::{Code, Result};

use super::TIMEOUT;
use super::trace::{Event, Renderer};
use crate::group::Shared;

/// A rank that crashes loses the events of at most this long.
const FLUSH_INTERVAL: Duration = Duration::from_millis(100);
/// Further events are dropped until the thread has caught up.
const MOST_QUEUED: usize = 1 << 18;
/// How long collectives that are under way at the stop have to end. The first rank may have ended them.
const STOP_GRACE: Duration = Duration::from_millis(500);

pub(super) struct Recorder {
    /// It gives the rank and the clock.
    pub(super) group: Arc<Shared>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    events: Vec<Event>,
    dropped: usize,
    is_stopping: bool,
    has_stopped: bool,
}

impl Recorder {
    /// `sink` gets the text at every flush, and whether it is the last.
    pub(super) fn start(
        group: Arc<Shared>,
        sink: impl FnMut(String, bool) + Send + 'static,
    ) -> Result<Arc<Self>> {
        let recorder = Arc::new(Self { group, state: Mutex::default(), changed: Condvar::new() });
        let running = recorder.clone();
        match thread::Builder::new().name("tfwire-timeline".into()).spawn(move || running.run(sink)) {
            Ok(_) => Ok(recorder),
            Err(cause) => Err(Code::ResourceExhausted.because(format!("cannot start a thread: {cause}"))),
        }
    }

    pub(super) fn add(&self, event: Event) {
        let mut state = self.state.lock();
        if state.events.len() < MOST_QUEUED { state.events.push(event) } else { state.dropped += 1 }
    }

    pub(super) fn stop(&self) {
        self.state.lock().is_stopping = true;
        self.changed.notify_all();
    }

    pub(super) fn join(&self) {
        self.changed.wait_while_for(&mut self.state.lock(), |state| !state.has_stopped, 2 * TIMEOUT);
    }

    fn run(self: &Arc<Self>, mut sink: impl FnMut(String, bool)) {
        let group = &self.group;
        let member = group.node.member();
        let mut renderer = Renderer::new(group.rank, &format!("{} on {}", member.ticket.name(), member.host));
        let mut flush = |is_last| {
            let events = mem::take(&mut self.state.lock().events);
            let offset = group.clock_offset();
            events.into_iter().for_each(|event| renderer.add(event, offset));
            sink(renderer.take_text(), is_last);
        };
        loop {
            flush(false);
            let mut state = self.state.lock();
            self.changed.wait_while_for(&mut state, |state| !state.is_stopping, FLUSH_INTERVAL);
            if state.is_stopping {
                break;
            }
        }

        let deadline = Instant::now() + STOP_GRACE;
        while group.is_busy() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
        flush(true);
        // Only now, or a rank that is leaving would find nothing to wait for.
        super::detach(self);
        let mut state = self.state.lock();
        if state.dropped > 0 {
            tracing::warn!("the timeline lacks {} collectives, which came too fast to write", state.dropped);
        }
        state.has_stopped = true;
        self.changed.notify_all();
    }
}
