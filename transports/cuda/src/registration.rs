//! Pinned pool memory. From any other, the driver copies through a buffer of its own, and blocks.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys;
use tfwire_api::sync::Mutex;
use tfwire_api::{Allocation, ErrorKind, Host, Level, Result, Segment};

use crate::Gpu;
use crate::driver::check;

/// Pins each of the pool's allocations when a copy first uses it, until the pool frees it.
pub(crate) struct Pins {
    host: Arc<dyn Host>,
    /// By the allocation's id, with `None` for one that cannot be pinned. The map is gone once nobody
    /// is left to report the end of an allocation.
    cache: Mutex<Option<HashMap<u64, Option<Arc<Pin>>>>>,
    has_warned: AtomicBool,
}

pub(crate) struct Pin {
    memory: Segment,
    gpu: Gpu,
}

impl Pins {
    pub(crate) fn new(host: Arc<dyn Host>) -> Self {
        Self { host, cache: Mutex::new(Some(HashMap::new())), has_warned: AtomicBool::new(false) }
    }

    /// What keeps `memory` pinned, if it is the pool's and can be.
    pub(crate) fn pin(&self, memory: Segment, gpu: Gpu) -> Option<Arc<Pin>> {
        let Allocation { id, memory } = self.host.allocation(memory)?;
        let pin = || Pin::new(memory, gpu).inspect_err(|why| self.warn(&why.message)).ok().map(Arc::new);
        self.cache.lock().as_mut()?.entry(id).or_insert_with(pin).clone()
    }

    pub(crate) fn forget(&self, allocation: Allocation) {
        let forgotten = self.cache.lock().as_mut().map(|cache| cache.remove(&allocation.id));
        // Unpinning is slow, so it happens after the lock is released.
        drop(forgotten);
    }

    pub(crate) fn stop_pinning(&self) {
        self.cache.lock().take();
    }

    fn warn(&self, why: &str) {
        if !self.has_warned.swap(true, Ordering::Relaxed) {
            self.host.log(
                Level::Warn,
                &format!("copies to and from the GPU are slower than they could be: {why}"),
            );
        }
    }
}

impl Pin {
    fn new(memory: Segment, gpu: Gpu) -> Result<Self> {
        let (_entered, for_every_gpu) = (gpu.enter()?, sys::CU_MEMHOSTREGISTER_PORTABLE);
        // SAFETY: the pool reports the end of the memory, and the pin ends before that.
        let pinned = unsafe { sys::cuMemHostRegister_v2(memory.data.cast(), memory.len, for_every_gpu) };
        check(pinned, ErrorKind::Refused, &format!("cannot pin {} bytes", memory.len))?;
        Ok(Self { memory, gpu })
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if let Ok(_entered) = self.gpu.enter() {
            // SAFETY: `new` pinned it, and each copy holds its pin.
            unsafe { sys::cuMemHostUnregister(self.memory.data.cast()) };
        }
    }
}
