//! GPUDirect RDMA: registers a GPU's memory with a network card, and logs which method worked.

use std::collections::HashSet;
use std::sync::Arc;

use tfwire_api::sync::Mutex;
use tfwire_api::{ErrorKind, Host, Level, Result, Segment};
use tfwire_cuda::Allocation;

use crate::ibv::{Domain, Region, Rights};

#[derive(Default)]
pub(crate) struct GpuDirect {
    /// For each device, the methods that have been logged. `None` is the failure of all.
    reported: Mutex<HashSet<(String, Option<&'static str>)>>,
}

impl GpuDirect {
    /// Tries dma-buf, and then NVIDIA's peer memory module.
    ///
    /// # Safety
    /// As for [`Region::new`].
    pub(crate) unsafe fn register(
        &self,
        host: &dyn Host,
        domain: &Arc<Domain>,
        memory: Segment,
        rights: Rights,
    ) -> Result<Region> {
        let device = domain.device().name();
        // SAFETY: by the caller.
        let outcome = unsafe { register_by_any_method(domain, memory, rights) };
        if self.reported.lock().insert((device.to_owned(), outcome.as_ref().ok().map(|&(_, method)| method)))
        {
            match &outcome {
                Ok((_, method)) => {
                    host.log(Level::Info, &format!("gdr: {device} reaches GPU memory directly, by {method}"))
                }
                Err(why) => host.log(
                    Level::Warn,
                    &format!("gdr: {device} has GPU memory staged through the host: {why}"),
                ),
            }
        }
        outcome.map(|(region, _)| region)
    }
}

unsafe fn register_by_any_method(
    domain: &Arc<Domain>,
    memory: Segment,
    rights: Rights,
) -> Result<(Region, &'static str)> {
    let allocation = Allocation::of(memory)?;
    allocation.open_to_other_devices()?;
    let by_dma_buf = allocation.dma_buf(memory).map_err(|error| error.message).and_then(|file| {
        // SAFETY: by the caller, and the file holds that memory.
        unsafe { Region::of_file(domain, memory, &file, rights) }.map_err(|cause| cause.to_string())
    });
    by_dma_buf.map(|region| (region, "dma-buf")).or_else(|no_dma_buf| {
        // SAFETY: by the caller.
        let by_peer_memory = unsafe { Region::new(domain, memory, rights) };
        by_peer_memory.map(|region| (region, "peer memory")).map_err(|no_peer_memory| {
            ErrorKind::Refused.because(format!(
                "neither dma-buf ({no_dma_buf}) nor peer memory ({no_peer_memory}) works; the first needs \
                 NVIDIA's open kernel module, the second `modprobe nvidia-peermem`"
            ))
        })
    })
}
