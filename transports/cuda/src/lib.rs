//! NVIDIA GPU memory, through the driver API. The driver is opened when it is first needed.
//!
//! [`Cuda`] is the transport between the host and its GPUs, through which the core stages. The rest is
//! for transports that move GPU memory themselves: what an address [belongs to](Allocation), and
//! [reading another process's](ipc). Collectives use [`nccl`], and streams of their own.
//!
//! All work runs in the devices' primary contexts, which TensorFlow uses too, on streams of our own
//! that wait for no other.
//!
//! ```
//! use tfwire_api::{ErrorKind, Segment};
//! use tfwire_cuda::Allocation;
//!
//! // With a driver or without, this is no GPU's memory.
//! let mut bytes = [0; 64];
//! let found = Allocation::of(Segment::host(bytes.as_mut_ptr(), bytes.len()));
//! assert_eq!(found.err().map(|error| error.kind), Some(ErrorKind::Refused));
//! ```

mod allocation;
mod copier;
mod driver;
mod gpu;
pub mod ipc;
mod lending;
mod memory;
pub mod nccl;
mod probe;
mod registration;
mod stream;
mod work;

use std::sync::Arc;
use std::task::Waker;

use tfwire_api::device::DeviceLink;
use tfwire_api::{Host, Link, MemoryKind, Provider, Result, Segment, Setting, Side, Transport};

pub use crate::allocation::{Allocation, DmaBuf};
use crate::copier::GpuCopier;
pub use crate::gpu::{Entered, Gpu};
pub use crate::lending::{Lending, Trial};
pub use crate::memory::GpuMemory;
use crate::registration::RegistrationCache;
pub use crate::work::{ForeignStream, GpuEvent, GpuStream};

/// Whether a transport may move GPU memory itself. If not, the core stages it.
pub fn may_move_directly(host: &dyn Host) -> bool {
    // The core declares the setting, and has checked it.
    host.setting("TFWIRE_GPU_DIRECT").is_none_or(|value| Setting::parse_switch(&value) != Ok(false))
}

/// The transport between the host and its GPUs.
#[derive(Default)]
pub struct Cuda;

impl Provider for Cuda {
    fn name(&self) -> &str {
        "cuda"
    }

    fn device(&self) -> Option<MemoryKind> {
        Some(MemoryKind::Cuda)
    }

    fn open(&self, host: Arc<dyn Host>) -> Result<Box<dyn Transport>> {
        driver::start()?;
        Ok(Box::new(CudaTransport(Arc::new(RegistrationCache::new(host)))))
    }
}

struct CudaTransport(Arc<RegistrationCache>);

impl Transport for CudaTransport {
    fn link(&self, _side: Side, waker: Waker) -> Result<Box<dyn Link>> {
        Ok(Box::new(DeviceLink::new(GpuCopier::new(self.0.clone(), waker))))
    }

    fn pin(&self, memory: Segment) -> bool {
        // Only on a GPU that is in use already, so that this never creates a context.
        let gpu = Gpu::in_use().into_iter().flatten().find(|gpu| gpu.is_active());
        gpu.and_then(|gpu| self.0.register(memory, gpu)).is_some()
    }

    fn forget(&self, allocation: tfwire_api::Allocation) {
        self.0.forget(allocation);
    }
}

impl Drop for CudaTransport {
    fn drop(&mut self) {
        // Links may outlive the transport, but then nothing reports freed allocations, so nothing may stay
        // pinned.
        self.0.stop_caching();
    }
}
