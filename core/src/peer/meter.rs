//! Times what completes on one connection, for the statistics and for a profiler.

use std::time::{Duration, Instant};

use crate::proto::label;
use crate::{Counters, Pool, Runtime, Transfer};

pub(crate) struct Meter {
    pub(crate) counters: Counters,
    runtime: Runtime,
    peer: String,
    transport: String,
}

impl Meter {
    pub(crate) fn new(runtime: &Runtime, peer: &str, transport: &str) -> Self {
        let counters = runtime.counters(transport).of_peer(peer);
        Self { counters, runtime: runtime.clone(), peer: peer.into(), transport: transport.into() }
    }

    pub(crate) fn pool(&self) -> &Pool {
        self.runtime.pool()
    }

    pub(crate) fn fetched(&self, key: &[u8], bytes: usize, since: Instant) {
        self.counters.fetched(self.observe(label(key), false, bytes, since));
    }

    pub(crate) fn called(&self, method: &str, bytes: usize, since: Instant) {
        self.counters.called(self.observe(method.as_bytes(), true, bytes, since));
    }

    fn observe(&self, name: &[u8], is_call: bool, bytes: usize, since: Instant) -> Duration {
        let (peer, transport, took) = (&self.peer, &self.transport, since.elapsed());
        if let Some(observer) = self.runtime.observer() {
            observer(&Transfer { name, is_call, peer, transport, bytes, took });
        }
        took
    }
}
