//! GPU memory of our own, from `cuMemAlloc` or `cuMemCreate`, and mappings of another process's.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::{mem, ptr};

use cudarc::driver::sys::{self, CUmemAllocationHandleType, CUmemLocation};
use tfwire_api::{ErrorKind, MemoryKind, Result, Segment};

use crate::allocation::address;
use crate::driver::check;
use crate::{Allocation, Gpu};

const BY_DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// Memory on a GPU. No work may use it when it is dropped.
pub struct GpuMemory {
    gpu: Gpu,
    start: sys::CUdeviceptr,
    len: usize,
    backing: Backing,
}

/// What has to be undone to free the memory.
enum Backing {
    Allocated,
    Reserved,
    Mapped,
}

/// A reference to physical memory. A mapping keeps the memory alive without one.
struct Physical(sys::CUmemGenericAllocationHandle);

fn location(gpu: Gpu) -> CUmemLocation {
    CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: gpu.ordinal() }
}

impl GpuMemory {
    /// Allocates with `cuMemAlloc`, as TensorFlow does up to 2.21.
    pub fn allocate(gpu: Gpu, len: usize) -> Result<Self> {
        let (_entered, mut start) = (gpu.enter()?, 0);
        // SAFETY: the output pointer is valid.
        check(unsafe { sys::cuMemAlloc_v2(&mut start, len) }, ErrorKind::Refused, "allocating GPU memory")?;
        Ok(Self { gpu, start, len, backing: Backing::Allocated })
    }

    /// Allocates with `cuMemCreate`, as TensorFlow does from 2.22 on. `len` is rounded up to whole pages of
    /// the GPU.
    pub fn create(gpu: Gpu, len: usize) -> Result<Self> {
        let properties = sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: BY_DESCRIPTOR,
            location: location(gpu),
            win32HandleMetaData: ptr::null_mut(),
            // SAFETY: the flags are integers, and zero is their default.
            allocFlags: unsafe { mem::zeroed() },
        };
        let (_entered, mut page, mut handle) = (gpu.enter()?, 0, 0);
        let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: the output pointer is valid.
        let asked = unsafe { sys::cuMemGetAllocationGranularity(&mut page, &properties, least) };
        check(asked, ErrorKind::Refused, "asking for the GPU's page size")?;
        let len = len.checked_next_multiple_of(page).unwrap_or(len);
        // SAFETY: the output pointer is valid.
        let made = unsafe { sys::cuMemCreate(&mut handle, len, &properties, 0) };
        check(made, ErrorKind::Refused, "creating GPU memory")?;
        Self::map(gpu, &Physical(handle), len)
    }

    /// Maps the `len` bytes that another process has [exported](export).
    pub(crate) fn import(gpu: Gpu, descriptor: BorrowedFd<'_>, len: usize) -> Result<Self> {
        let (_entered, mut handle) = (gpu.enter()?, 0);
        let number = ptr::without_provenance_mut(descriptor.as_raw_fd() as usize);
        // SAFETY: the output pointer is valid. The driver takes the descriptor's number in place of a
        // pointer.
        let imported = unsafe { sys::cuMemImportFromShareableHandle(&mut handle, number, BY_DESCRIPTOR) };
        check(imported, ErrorKind::Refused, "importing the peer's GPU memory")?;
        Self::map(gpu, &Physical(handle), len)
    }

    /// All of it.
    pub fn segment(&self) -> Segment {
        let data = ptr::with_exposed_provenance_mut(self.start as usize);
        Segment { data, len: self.len, kind: MemoryKind::Cuda }
    }

    /// The GPU's context is current.
    fn map(gpu: Gpu, physical: &Physical, len: usize) -> Result<Self> {
        let mut start = 0;
        // SAFETY: the output pointer is valid.
        let reserved = unsafe { sys::cuMemAddressReserve(&mut start, len, 0, 0, 0) };
        check(reserved, ErrorKind::Refused, "reserving addresses for GPU memory")?;
        let mut memory = Self { gpu, start, len, backing: Backing::Reserved };
        // SAFETY: the addresses were just reserved.
        let mapped = unsafe { sys::cuMemMap(start, len, 0, physical.0, 0) };
        check(mapped, ErrorKind::Refused, "mapping GPU memory")?;
        memory.backing = Backing::Mapped;
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: location(gpu), flags };
        // SAFETY: there is one description.
        let granted = unsafe { sys::cuMemSetAccess(start, len, &access, 1) };
        check(granted, ErrorKind::Refused, "giving this GPU access to the memory")?;
        Ok(memory)
    }
}

/// The mapping that holds all of `memory`. One range of addresses may have several.
pub(crate) fn mapping_of(allocation: &Allocation, memory: Segment) -> Result<Segment> {
    let (_entered, mut start, mut len) = (allocation.gpu.enter()?, 0, 0);
    // SAFETY: both output pointers are valid.
    let asked = unsafe { sys::cuMemGetAddressRange_v2(&mut start, &mut len, address(memory)) };
    check(asked, ErrorKind::Refused, "asking for the mapping of GPU memory")?;
    if address(memory) + memory.len as u64 > start + len as u64 {
        return Err(ErrorKind::Refused.because("the tensor spans several mappings of GPU memory"));
    }
    Ok(Segment { data: memory.data.with_addr(start as usize), len, kind: MemoryKind::Cuda })
}

/// A descriptor for a mapping of memory from `cuMemCreate`. Whoever holds one keeps the memory alive.
pub(crate) fn export(gpu: Gpu, mapping: Segment) -> Result<OwnedFd> {
    let (_entered, mut handle, mut descriptor) = (gpu.enter()?, 0, -1i32);
    // SAFETY: the output pointer is valid.
    let retained = unsafe { sys::cuMemRetainAllocationHandle(&mut handle, mapping.data.cast()) };
    check(retained, ErrorKind::Refused, "the memory is from neither cuMemAlloc nor cuMemCreate")?;
    let physical = Physical(handle);
    // SAFETY: a handle of this kind is a descriptor, which is then ours.
    unsafe {
        let place = (&raw mut descriptor).cast();
        let exported = sys::cuMemExportToShareableHandle(place, physical.0, BY_DESCRIPTOR, 0);
        check(exported, ErrorKind::Refused, "the memory was not created to be shared by a file descriptor")?;
        Ok(OwnedFd::from_raw_fd(descriptor))
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: the reference is this one's own.
        unsafe { sys::cuMemRelease(self.0) };
    }
}

impl Drop for GpuMemory {
    fn drop(&mut self) {
        let Ok(_entered) = self.gpu.enter() else { return };
        // SAFETY: each call undoes what made this memory.
        unsafe {
            if let Backing::Mapped = self.backing {
                sys::cuMemUnmap(self.start, self.len);
            }
            match self.backing {
                Backing::Allocated => sys::cuMemFree_v2(self.start),
                Backing::Reserved | Backing::Mapped => sys::cuMemAddressFree(self.start, self.len),
            };
        }
    }
}
