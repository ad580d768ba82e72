//! Keeps the kernels of two groups apart.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tfwire::Result;
use tfwire::api::sync::Mutex;
use tfwire_cuda::Gpu;

use super::parts::{Parts, Pause};

/// The right to have NCCL's kernels on a GPU.
///
/// Those of two groups could otherwise be launched in opposite orders at two ranks, and wait for each other.
pub(super) struct Turn((usize, Gpu));

/// By the address of the rank's node.
static TURNS: Mutex<BTreeSet<(usize, Gpu)>> = Mutex::new(BTreeSet::new());

impl Turn {
    /// Waits until every rank has its turn, and gives the least of their `count`s.
    ///
    /// If any lacks it, all give theirs up and try again, so two groups cannot hold each other up.
    pub(super) fn agree(parts: &mut Parts, name: &str, gpu: Gpu, count: usize) -> Result<(Self, usize)> {
        let (key, mut pause) = ((Arc::as_ptr(&parts.group.node).addr(), gpu), Pause::new());
        loop {
            let is_free = TURNS.lock().insert(key);
            let turn = is_free.then(|| Self(key));
            let [all_are_free, count] = parts.least(name, [is_free.into(), count as u64])?;
            if let Some(turn) = turn.filter(|_| all_are_free == 1) {
                return Ok((turn, count as usize));
            }
            pause.take(parts.settings(), name, "another group's collective on its GPU")?;
            // So that two groups do not keep trying at the same moments.
            thread::sleep(Duration::from_micros(getrandom::u64().unwrap_or_default() % 200));
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        TURNS.lock().remove(&self.0);
    }
}
