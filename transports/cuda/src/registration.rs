//! A cache of pool memory that is registered with (pinned by) the CUDA driver. The driver copies other host
//! memory through a buffer of its own, and blocks meanwhile.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys;
use tfwire_api::sync::Mutex;
use tfwire_api::{Allocation, ErrorKind, Host, Level, Result, Segment};

use crate::Gpu;
use crate::driver::check;

/// Registers each of the pool's allocations when a copy first uses it, until the pool frees it.
pub(crate) struct RegistrationCache {
    host: Arc<dyn Host>,
    /// By the allocation's id, with `None` for one that cannot be registered. The map is gone once the
    /// transport is, since freed allocations are then no longer reported.
    cache: Mutex<Option<HashMap<u64, Option<Arc<Registration>>>>>,
    has_warned: AtomicBool,
}

pub(crate) struct Registration {
    memory: Segment,
    gpu: Gpu,
}

impl RegistrationCache {
    pub(crate) fn new(host: Arc<dyn Host>) -> Self {
        Self { host, cache: Mutex::new(Some(HashMap::new())), has_warned: AtomicBool::new(false) }
    }

    /// The registration of `memory`, if it is the pool's and can be registered.
    pub(crate) fn register(&self, memory: Segment, gpu: Gpu) -> Option<Arc<Registration>> {
        let Allocation { id, memory } = self.host.allocation(memory)?;
        let register = || match Registration::new(memory, gpu) {
            Ok(registration) => Some(Arc::new(registration)),
            Err(why) => {
                self.warn(&why.message);
                None
            }
        };
        self.cache.lock().as_mut()?.entry(id).or_insert_with(register).clone()
    }

    pub(crate) fn forget(&self, allocation: Allocation) {
        let forgotten = self.cache.lock().as_mut().map(|cache| cache.remove(&allocation.id));
        // Unpinning is slow, so it happens after the lock is released.
        drop(forgotten);
    }

    pub(crate) fn stop_caching(&self) {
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

impl Registration {
    fn new(memory: Segment, gpu: Gpu) -> Result<Self> {
        let (_entered, for_every_gpu) = (gpu.enter()?, sys::CU_MEMHOSTREGISTER_PORTABLE);
        // SAFETY: the pool reports before it frees the memory, and the registration is dropped then.
        let pinned = unsafe { sys::cuMemHostRegister_v2(memory.data.cast(), memory.len, for_every_gpu) };
        check(pinned, ErrorKind::Refused, &format!("cannot pin {} bytes", memory.len))?;
        Ok(Self { memory, gpu })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Ok(_entered) = self.gpu.enter() {
            // SAFETY: `new` registered it, and each copy holds its registration.
            unsafe { sys::cuMemHostUnregister(self.memory.data.cast()) };
        }
    }
}
