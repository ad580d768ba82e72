//! Collectives in host memory between the ranks' `tfwire-gpu` threads, and the other waits of those.
//!
//! The threads get the same jobs in the same order. So each of these collectives is matched by its number,
//! and needs no coordinator.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tfwire::{Code, Result, Settings};

use crate::collective::Matched;
use crate::coordinator::has_passed;
use crate::group::Shared;
use crate::member::Names;
use crate::network::Header;
use crate::{Collective, DType, Operation, Outcome, Reduction, Request};

/// Above every number that the coordinator gives.
const FIRST_NUMBER: u64 = 1 << 63;
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

pub(super) struct HostCollectives {
    pub(super) group: Arc<Shared>,
    pub(super) names: Names,
    next: u64,
}

impl HostCollectives {
    pub(super) fn new(group: Arc<Shared>) -> Self {
        Self { names: Names::of(&group.members), group, next: FIRST_NUMBER }
    }

    pub(super) fn settings(&self) -> &Settings {
        self.group.node.runtime.settings()
    }

    /// What the next collective is matched by. Messages of the first view never go stale.
    pub(super) fn next(&mut self) -> Matched {
        self.next += 1;
        Matched { header: Header { view: 0, collective: self.next, message_id: 0 }, absent: Vec::new() }
    }

    pub(super) fn start(
        &self,
        mut collective: Collective,
        matched: Matched,
        timeout: Option<Duration>,
    ) -> Request {
        collective.matched = Some(Box::new(matched));
        self.group.submit([collective].into_iter().collect(), timeout)
    }

    pub(super) fn run(&mut self, collective: Collective) -> Result<Outcome> {
        let matched = self.next();
        self.start(collective, matched, None).take(0)
    }

    /// The least of each number, over the ranks. `name` is what a stall is reported as.
    pub(super) fn least<const N: usize>(&mut self, name: &str, numbers: [u64; N]) -> Result<[u64; N]> {
        let bytes = bytemuck::cast_slice::<_, u8>(&numbers).to_vec();
        let collective =
            Collective::new(name, Operation::AllReduce(Reduction::Min)).tensor(DType::U64, [N], bytes);
        let mut least = [0; N];
        bytemuck::cast_slice_mut(&mut least).copy_from_slice(&self.run(collective)?.data);
        Ok(least)
    }

    /// Each rank's `value`.
    pub(super) fn gather<T: Serialize + DeserializeOwned>(
        &mut self,
        name: &str,
        value: &T,
    ) -> Result<Vec<T>> {
        let garbled = |cause| Code::Internal.because(format!("a rank's message is garbled: {cause}"));
        let bytes = postcard::to_stdvec(value).map_err(garbled)?;
        let all =
            self.run(Collective::new(name, Operation::AllGather).tensor(DType::U8, [bytes.len()], bytes))?;
        let (mut rest, mut values) = (&all.data[..], Vec::new());
        for &len in &all.counts {
            let (own, others) = rest.split_at(len);
            values.push(postcard::from_bytes(own).map_err(garbled)?);
            rest = others;
        }
        Ok(values)
    }

    /// Polls the GPU until `is_done`, for as long as the group lasts.
    pub(super) fn wait(
        &self,
        name: &str,
        awaited: &str,
        mut is_done: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        let mut backoff = Backoff::new();
        while !is_done()? {
            if let Some(cause) = self.group.end_cause() {
                return Err(cause);
            }
            backoff.wait(self.settings(), name, awaited)?;
        }
        Ok(())
    }
}

/// Paces the polling of a GPU, and keeps the deadline of that.
pub(super) struct Backoff {
    start: Instant,
    last_warning: Instant,
}

impl Backoff {
    pub(super) fn new() -> Self {
        let now = Instant::now();
        Self { start: now, last_warning: now }
    }

    /// It adds at most a sixteenth to the wait so far.
    pub(super) fn next_sleep(&self) -> Duration {
        (self.start.elapsed() / 16).min(LONGEST_SLEEP)
    }

    pub(super) fn wait(&mut self, settings: &Settings, name: &str, awaited: &str) -> Result<()> {
        let waited = self.start.elapsed();
        let stall = || format!("{name:?} has waited {:.1} s for {awaited}", waited.as_secs_f32());
        if has_passed(settings.stall_timeout, waited) {
            return Err(Code::DeadlineExceeded.because(format!("{} (TFWIRE_STALL_TIMEOUT)", stall())));
        }
        if has_passed(settings.stall_warning, self.last_warning.elapsed()) {
            self.last_warning = Instant::now();
            tracing::warn!("{}", stall());
        }
        if waited < settings.spin {
            thread::yield_now();
        } else {
            thread::sleep(self.next_sleep());
        }
        Ok(())
    }
}
