//! Memory registration, its cache, and what happens at the limit on locked memory.
//!
//! A registration names pages, not addresses, so it goes stale when its memory is unmapped. It is therefore
//! cached only for the pool's memory and a GPU's, and is keyed by the id of the allocation.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};
use tfwire_api::sync::Mutex;
use tfwire_api::{
    Allocation, Error, ErrorKind, Host, Level, MemoryKind, MemoryKinds, Result, Segment, Staging,
};

use super::gpu::GpuDirect;
use crate::ibv::{Domain, Region, Rights};

/// An allocation is registered in blocks of this size, so that a huge one does not stall the endpoint.
const BLOCK: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Owner {
    Pool(u64),
    Gpu(tfwire_cuda::Allocation),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Block {
    owner: Owner,
    index: usize,
    /// The address of the domain, which the cached region keeps alive.
    domain: usize,
}

/// Registers memory for all the links of one transport.
pub(crate) struct Registrar {
    pub host: Arc<dyn Host>,
    /// `None` once the transport is gone, since freed allocations are then no longer reported.
    cache: Mutex<Option<HashMap<Block, Arc<Region>>>>,
    has_warned: AtomicBool,
    /// Host memory up to this size is not exposed. `None` means that no host memory but the rings is
    /// registered.
    copy_limit: Option<usize>,
    gpu: Option<GpuDirect>,
}

/// Pool memory that stays registered for as long as it is held.
pub(crate) struct Pinned {
    // Dropped first.
    pub region: Region,
    memory: Segment,
    _staging: Staging,
}

impl Pinned {
    pub(crate) fn memory(&self) -> Segment {
        self.memory
    }
}

impl Registrar {
    pub(crate) fn new(host: Arc<dyn Host>, copy_limit: Option<usize>, gpu: Option<GpuDirect>) -> Self {
        let cache = Mutex::new(Some(HashMap::new()));
        Self { host, cache, has_warned: AtomicBool::new(false), copy_limit, gpu }
    }

    pub(crate) fn pins_host_memory(&self) -> bool {
        self.copy_limit.is_some()
    }

    /// The kinds of memory that it can register.
    pub(crate) fn kinds(&self) -> MemoryKinds {
        let host = if self.pins_host_memory() { MemoryKinds::HOST } else { MemoryKinds::NONE };
        if self.gpu.is_some() { host.with(MemoryKind::Cuda) } else { host }
    }

    /// Whether registering `memory` for one transfer costs less than copying it.
    pub(crate) fn exposes(&self, memory: Segment) -> bool {
        match memory.kind {
            MemoryKind::Host => self.copy_limit.is_some_and(|limit| memory.len > limit),
            kind => self.kinds().contains(kind),
        }
    }

    /// Takes `len` bytes from the pool, wipes what tensors have left there, and registers them.
    ///
    /// They share no page with anything else, since a forked child may not inherit registered pages.
    pub(crate) fn allocate(&self, domain: &Arc<Domain>, len: usize, rights: Rights) -> Result<Pinned> {
        let staging = Staging::new(&self.host, len.next_multiple_of(page_size()) + page_size())?;
        let memory = staging.segment().slice(staging.segment().data.align_offset(page_size()), len);
        // SAFETY: the memory is ours, and outlives the region.
        let region = unsafe {
            memory.data.write_bytes(0, len);
            self.register(domain, memory, rights)
        };
        let region = region.map_err(|error| Error { kind: ErrorKind::Unusable, ..error })?;
        Ok(Pinned { region, memory, _staging: staging })
    }

    /// Registers exactly `memory`. At the limit on locked memory, evicts idle cached regions and tries again.
    ///
    /// # Safety
    /// As for [`Region::new`].
    pub(crate) unsafe fn register(
        &self,
        domain: &Arc<Domain>,
        memory: Segment,
        rights: Rights,
    ) -> Result<Region> {
        if let (MemoryKind::Cuda, Some(gpu)) = (memory.kind, &self.gpu) {
            // SAFETY: by the caller.
            let attempt = || unsafe { gpu.register(&*self.host, domain, memory, rights) };
            // A GPU can map only so much of its memory for other devices at once: on some, 256 MiB.
            let evict_idle =
                || self.evict(|block, it| matches!(block.owner, Owner::Gpu(_)) && Arc::strong_count(it) == 1);
            let region = attempt();
            if region.is_err() && evict_idle() {
                return attempt();
            }
            return region;
        }
        // SAFETY: by the caller.
        let attempt = || unsafe { Region::new(domain, memory, rights) };
        let could_fit = |cause: &io::Error| {
            cause.kind() == io::ErrorKind::OutOfMemory && limit().is_none_or(|limit| memory.len <= limit)
        };

        let mut region = attempt();
        if region.as_ref().is_err_and(could_fit) && self.release_idle() {
            region = attempt();
        }
        region.map_err(|cause| {
            let (len, cause) = (memory.len, explain(&cause));
            ErrorKind::Refused.because(format!("cannot register {len} bytes for RDMA: {cause}"))
        })
    }

    /// A region for the local end of a read or write. It covers the start of `memory`, but perhaps not all of
    /// it.
    ///
    /// # Safety
    /// `memory` stays valid, and open to what `rights` allow, while the device works on it.
    pub(crate) unsafe fn local(
        &self,
        domain: &Arc<Domain>,
        memory: Segment,
        rights: Rights,
    ) -> Result<Arc<Region>> {
        let cached = match memory.kind {
            MemoryKind::Host => self.host.allocation(memory).map(|it| (Owner::Pool(it.id), it.memory)),
            _ => tfwire_cuda::Allocation::of(memory).ok().map(|it| (Owner::Gpu(it), it.memory)),
        };
        match cached.and_then(|(owner, whole)| self.cached(domain, owner, whole, memory)) {
            Some(region) => Ok(region),
            // SAFETY: by the caller.
            None => unsafe { self.register(domain, memory, rights) }.map(Arc::new),
        }
    }

    fn cached(
        &self,
        domain: &Arc<Domain>,
        owner: Owner,
        whole: Segment,
        wanted: Segment,
    ) -> Option<Arc<Region>> {
        let index = (wanted.data.addr() - whole.data.addr()) / BLOCK;
        let block = Block { owner, index, domain: Arc::as_ptr(domain).addr() };
        if let Some(region) = self.cache.lock().as_ref()?.get(&block) {
            return Some(region.clone());
        }
        if let Owner::Gpu(_) = owner {
            // Nothing reports freed GPU memory, and a cached region keeps it from being reused. So look for
            // it here.
            self.evict(|block, _| {
                block.owner != owner && matches!(block.owner, Owner::Gpu(it) if !it.is_alive())
            });
        }
        let memory = whole.slice(index * BLOCK, BLOCK.min(whole.len - index * BLOCK));
        // SAFETY: no peer can use this region, and we do only for memory that has been posted.
        let region = Arc::new(unsafe { self.register(domain, memory, Rights::LocalWrite) }.ok()?);
        self.cache.lock().as_mut()?.insert(block, region.clone());
        Some(region)
    }

    pub(crate) fn forget(&self, allocation: Allocation) {
        self.evict(|block, _| block.owner == Owner::Pool(allocation.id));
    }

    /// Deregisters what no transfer is using, and returns whether there was any.
    pub(crate) fn release_idle(&self) -> bool {
        self.evict(|_, region| Arc::strong_count(region) == 1)
    }

    /// Empties the cache for good.
    pub(crate) fn stop_caching(&self) {
        self.cache.lock().take();
    }

    /// Returns whether anything was evicted.
    fn evict(&self, should_evict: impl Fn(&Block, &Arc<Region>) -> bool) -> bool {
        // Deregistering is slow, so it happens after the lock is released.
        let evicted: Vec<_> = self
            .cache
            .lock()
            .iter_mut()
            .flat_map(|cache| cache.extract_if(|block, it| should_evict(block, it)))
            .collect();
        !evicted.is_empty()
    }

    /// Warns, once, that a tensor goes as messages because of `refusal`. `GpuDirect` warns about GPU memory.
    pub(crate) fn warn_of_staging(&self, memory: Segment, refusal: &Error) {
        if memory.kind == MemoryKind::Host && !self.has_warned.swap(true, Ordering::Relaxed) {
            self.host.log(
                Level::Warn,
                &format!("verbs copies large tensors through its rings, which is slower: {refusal}"),
            );
        }
    }
}

/// How many bytes this process may lock, unless it is privileged.
pub(crate) fn limit() -> Option<usize> {
    getrlimit(Resource::Memlock).current.and_then(|bytes| bytes.try_into().ok())
}

/// Adds the memlock limit to an error that the limit may have caused. A limit of zero gives EPERM.
pub(crate) fn explain(cause: &io::Error) -> String {
    match (cause.kind(), limit()) {
        (io::ErrorKind::OutOfMemory | io::ErrorKind::PermissionDenied, Some(bytes)) => {
            format!("{cause}; the memlock limit is {bytes} bytes (raise it with `ulimit -l unlimited`)")
        }
        _ => cause.to_string(),
    }
}
