use std::io;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::Arc;

use tfwire_api::Segment;
use tfwire_cuda::DmaBuf;
use tfwire_verbs_sys::*;

use super::device::Device;
use super::status::created;

/// A protection domain. The key of a region works only through the queue pairs of its domain.
pub(crate) struct Domain {
    raw: NonNull<ibv_pd>,
    device: Arc<Device>,
    /// Whether its regions have relaxed ordering. A completion still means that the bytes are there.
    is_relaxed: bool,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Domain {}
// SAFETY: as for `Send`.
unsafe impl Sync for Domain {}

impl Domain {
    pub(crate) fn new(device: &Arc<Device>, is_relaxed: bool) -> io::Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = created(unsafe { ibv_alloc_pd(device.context()) })?;
        Ok(Arc::new(Self { raw, device: device.clone(), is_relaxed }))
    }

    pub(crate) fn device(&self) -> &Arc<Device> {
        &self.device
    }

    pub(super) fn raw(&self) -> *mut ibv_pd {
        self.raw.as_ptr()
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: its regions and queue pairs held this domain.
        unsafe { ibv_dealloc_pd(self.raw()) };
    }
}

/// What may be done to a region, besides our own device reading it.
#[derive(Clone, Copy)]
pub(crate) enum Rights {
    None,
    LocalWrite,
    RemoteRead,
    RemoteWrite,
}

/// Registered memory: pinned, and known to the device until this is dropped.
pub(crate) struct Region {
    raw: NonNull<ibv_mr>,
    memory: Segment,
    _domain: Arc<Domain>,
}

// SAFETY: libibverbs is thread-safe, and never changes a region by itself.
unsafe impl Send for Region {}
// SAFETY: as for `Send`.
unsafe impl Sync for Region {}

impl Rights {
    fn flags(self, domain: &Domain) -> u32 {
        use ibv_access_flags as Flag;
        let flags = match self {
            Self::None => Flag(0),
            Self::LocalWrite => Flag::IBV_ACCESS_LOCAL_WRITE,
            Self::RemoteRead => Flag::IBV_ACCESS_REMOTE_READ,
            Self::RemoteWrite => Flag::IBV_ACCESS_REMOTE_WRITE | Flag::IBV_ACCESS_LOCAL_WRITE,
        };
        // The library drops the flag where the kernel does not know it.
        flags.0 | if domain.is_relaxed { Flag::IBV_ACCESS_RELAXED_ORDERING.0 } else { 0 }
    }
}

impl Region {
    /// # Safety
    /// `memory` stays valid, and open to what `rights` allow, for as long as a key of it can be used.
    pub(crate) unsafe fn new(domain: &Arc<Domain>, memory: Segment, rights: Rights) -> io::Result<Self> {
        let (address, flags) = (memory.data.expose_provenance() as u64, rights.flags(domain));
        // SAFETY: by the caller.
        let raw = created(unsafe {
            ibv_reg_mr_iova2(domain.raw(), memory.data.cast(), memory.len, address, flags)
        })?;
        Ok(Self { raw, memory, _domain: domain.clone() })
    }

    /// Registers `memory`, which lies in `file`. Work requests still name it by its own addresses.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    pub(crate) unsafe fn of_file(
        domain: &Arc<Domain>,
        memory: Segment,
        file: &DmaBuf,
        rights: Rights,
    ) -> io::Result<Self> {
        let (address, fd) = (memory.data.expose_provenance() as u64, file.fd.as_raw_fd());
        let flags = rights.flags(domain) as i32;
        // SAFETY: by the caller.
        let raw = unsafe { ibv_reg_dmabuf_mr(domain.raw(), file.offset, memory.len, address, fd, flags) };
        Ok(Self { raw: created(raw)?, memory, _domain: domain.clone() })
    }

    /// The key that a peer names it by.
    pub(crate) fn remote_key(&self) -> u32 {
        self.fields().rkey
    }

    /// Truncates `memory`, which must begin in this region, to the region's end.
    pub(crate) fn clip(&self, memory: Segment) -> Segment {
        let end = self.memory.data.addr() + self.memory.len;
        memory.slice(0, memory.len.min(end - memory.data.addr()))
    }

    /// The scatter-gather entry for `memory`. The device refuses what lies outside the region.
    pub(super) fn entry(&self, memory: Segment) -> ibv_sge {
        ibv_sge {
            addr: memory.data.expose_provenance() as u64,
            length: memory.len as u32,
            lkey: self.fields().lkey,
        }
    }

    fn fields(&self) -> &ibv_mr {
        // SAFETY: it lives until `drop`.
        unsafe { self.raw.as_ref() }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: nothing else frees it. With no window bound, this fails only if the device is gone.
        unsafe { ibv_dereg_mr(self.raw.as_ptr()) };
    }
}
