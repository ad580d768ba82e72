//! A device's asynchronous events, which say that a port has gone down or come back.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Instant;

use tfwire_api::sync::Mutex;
use tfwire_api::{Host, Level};

use crate::ibv::{Device, Event};

/// Watches one device. Whichever link reads an event wakes the device's other links.
pub(crate) struct Monitor {
    pub device: Arc<Device>,
    host: Arc<dyn Host>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    down_since: BTreeMap<u8, Instant>,
    failed_since: Option<Instant>,
    wakers: Vec<Weak<Waker>>,
}

impl Monitor {
    pub(crate) fn new(device: Arc<Device>, host: Arc<dyn Host>) -> Self {
        Self { device, host, state: Mutex::default() }
    }

    pub(crate) fn subscribe(&self, waker: &Arc<Waker>) {
        let wakers = &mut self.state.lock().wakers;
        wakers.retain(|waker| waker.strong_count() > 0);
        wakers.push(Arc::downgrade(waker));
    }

    /// Reads the events that are waiting, and says since when `port` has been down.
    pub(crate) fn down_since(&self, port: u8) -> Option<Instant> {
        let (mut state, name) = (self.state.lock(), self.device.name());
        while let Some(event) = self.device.next_event() {
            match event {
                Event::PortDown(port) if !state.down_since.contains_key(&port) => {
                    state.down_since.insert(port, Instant::now());
                    self.host.log(Level::Warn, &format!("verbs: the port {name}:{port} has gone down"));
                }
                Event::PortActive(port) if state.down_since.contains_key(&port) => {
                    state.down_since.remove(&port);
                    self.host.log(Level::Info, &format!("verbs: the port {name}:{port} is up again"));
                }
                Event::DeviceFailed => {
                    state.failed_since = Some(Instant::now());
                    self.host.log(Level::Warn, &format!("verbs: the device {name} has failed"));
                }
                // An error of a queue pair also shows in its completions.
                _ => continue,
            }
            for waker in state.wakers.iter().filter_map(Weak::upgrade) {
                waker.wake_by_ref();
            }
        }
        state.failed_since.or(state.down_since.get(&port).copied())
    }
}
