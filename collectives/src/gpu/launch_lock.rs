//! Keeps the kernels of two groups apart.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tfwire::Result;
use tfwire::api::sync::Mutex;
use tfwire_cuda::Gpu;

use super::host::{Backoff, HostCollectives};

/// The right to have NCCL's kernels on a GPU.
///
/// Those of two groups could otherwise be launched in opposite orders at two ranks, and wait for each other.
pub(super) struct LaunchLock((usize, Gpu));

/// By the address of the rank's node.
static LOCKED: Mutex<BTreeSet<(usize, Gpu)>> = Mutex::new(BTreeSet::new());

impl LaunchLock {
    /// Waits until every rank has the lock, and gives the least of their `count`s.
    ///
    /// If any lacks it, all release theirs and try again, so two groups cannot hold each other up.
    pub(super) fn agree(
        host: &mut HostCollectives,
        name: &str,
        gpu: Gpu,
        count: usize,
    ) -> Result<(Self, usize)> {
        let (key, mut backoff) = ((Arc::as_ptr(&host.group.node).addr(), gpu), Backoff::new());
        loop {
            let is_free = LOCKED.lock().insert(key);
            let lock = is_free.then(|| Self(key));
            let [all_are_free, count] = host.least(name, [is_free.into(), count as u64])?;
            if let Some(lock) = lock.filter(|_| all_are_free == 1) {
                return Ok((lock, count as usize));
            }
            backoff.wait(host.settings(), name, "another group's collective on its GPU")?;
            // So that two groups do not keep trying at the same moments.
            thread::sleep(Duration::from_micros(getrandom::u64().unwrap_or_default() % 200));
        }
    }
}

impl Drop for LaunchLock {
    fn drop(&mut self) {
        LOCKED.lock().remove(&self.0);
    }
}
