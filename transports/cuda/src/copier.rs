use std::sync::Arc;
use std::task::Waker;

use tfwire_api::device::Copier;
use tfwire_api::{Completion, MemoryKind, OpId, Result, Segment, Wait};

use crate::Allocation;
use crate::registration::{Registration, RegistrationCache};
use crate::stream::CopyStreams;

/// Copies between pinned host memory and whichever GPU owns the other side.
pub(crate) struct GpuCopier {
    registrations: Arc<RegistrationCache>,
    streams: CopyStreams<Option<Arc<Registration>>>,
}

impl GpuCopier {
    pub(crate) fn new(registrations: Arc<RegistrationCache>, waker: Waker) -> Self {
        Self { registrations, streams: CopyStreams::new(waker) }
    }
}

impl Copier for GpuCopier {
    const KIND: MemoryKind = MemoryKind::Cuda;

    fn admit(&mut self, memory: Segment) -> Result<()> {
        Allocation::of(memory).map(drop)
    }

    unsafe fn start(&mut self, id: OpId, from: Segment, to: Segment) -> Result<()> {
        let (host, device) = if from.kind == MemoryKind::Host { (from, to) } else { (to, from) };
        let gpu = Allocation::of(device)?.gpu;
        // SAFETY: the caller's promise is the same.
        unsafe { self.streams.copy(id, gpu, from, to, self.registrations.register(host, gpu)) }
    }

    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<bool> {
        self.streams.progress(completions)
    }

    fn arm(&mut self) -> Result<Wait> {
        self.streams.arm()
    }

    fn close(&mut self) -> bool {
        self.streams.close()
    }
}
