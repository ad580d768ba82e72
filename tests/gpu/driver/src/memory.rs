//! A GPU's memory is a file. Its own addresses are only reserved, and the stand-in maps it elsewhere.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::{process, ptr, slice};

use cudarc::driver::sys::CUpointer_attribute::{self, *};
use cudarc::driver::sys::CUresult::{self, *};
use cudarc::driver::sys::{CU_MEMHOSTREGISTER_PORTABLE, CUmemorytype};
use parking_lot::Mutex;

use crate::context::current;
use crate::mapped::Physical;
use crate::{Outcome, count, driver, is_on, require};

const PAGE: usize = 4096;

/// By address.
static RANGES: Mutex<BTreeMap<usize, Arc<Range>>> = Mutex::new(BTreeMap::new());

/// Memory that the driver knows. Whoever uses it holds a reference, and it must not be freed meanwhile.
pub(crate) struct Range {
    start: usize,
    pub(crate) len: usize,
    /// Where its bytes really are.
    backing: usize,
    pub(crate) gpu: c_int,
    id: u64,
    /// Pinned host memory has none.
    file: Option<File>,
    pub(crate) kind: RangeKind,
    /// A bit for each GPU that may use it.
    pub(crate) access: AtomicU32,
    pub(crate) has_synchronous_copies: AtomicBool,
}

pub(crate) enum RangeKind {
    Pinned,
    Allocated,
    /// By an IPC handle.
    Opened,
    Mapped(Arc<Physical>),
}

/// An IPC handle: the owner's process, its descriptor of the file, and the file's inode and size.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Handle([u64; 8]);

impl Range {
    pub(crate) fn is_on_gpu(&self) -> bool {
        self.file.is_some()
    }

    /// Where the `len` bytes at `address` really are, if they are all inside.
    pub(crate) fn backing(&self, address: usize, len: usize) -> Outcome<*mut u8> {
        require(address + len <= self.start + self.len, CUDA_ERROR_INVALID_VALUE)?;
        assert_ne!(self.access.load(Ordering::SeqCst), 0, "no GPU was given access to a mapping");
        Ok(ptr::with_exposed_provenance_mut(self.backing + address - self.start))
    }
}

pub(crate) fn find(address: usize) -> Option<Arc<Range>> {
    let ranges = RANGES.lock();
    ranges.range(..=address).next_back().map(|it| it.1).filter(|it| address < it.start + it.len).cloned()
}

pub(crate) fn on_gpu(address: usize) -> Outcome<Arc<Range>> {
    find(address).filter(|range| range.is_on_gpu()).ok_or(CUDA_ERROR_INVALID_VALUE)
}

pub(crate) fn file(name: &str, len: usize) -> File {
    // SAFETY: the name is terminated, and the descriptor is new.
    let file = unsafe {
        File::from_raw_fd(libc::memfd_create(format!("{name}\0").as_ptr().cast(), libc::MFD_CLOEXEC))
    };
    file.set_len(len as u64).unwrap();
    file
}

pub(crate) fn reserve(len: usize) -> usize {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the kernel picks the address.
    unsafe { libc::mmap(ptr::null_mut(), len, libc::PROT_NONE, flags, -1, 0) }.expose_provenance()
}

pub(crate) fn unmap(address: usize, len: usize) {
    // SAFETY: the stand-in has mapped it.
    unsafe { libc::munmap(ptr::with_exposed_provenance_mut(address), len) };
}

pub(crate) fn map(start: usize, len: usize, file: File, gpu: c_int, kind: RangeKind) {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the kernel picks the address.
    let backing = unsafe { libc::mmap(ptr::null_mut(), len, access, libc::MAP_SHARED, file.as_raw_fd(), 0) };
    RANGES.lock().insert(start, Range::new(start, len, backing.expose_provenance(), gpu, Some(file), kind));
}

impl Range {
    fn new(
        start: usize,
        len: usize,
        backing: usize,
        gpu: c_int,
        file: Option<File>,
        kind: RangeKind,
    ) -> Arc<Self> {
        let access = AtomicU32::new(if matches!(kind, RangeKind::Mapped(_)) { 0 } else { u32::MAX });
        let (id, has_synchronous_copies) = (count("allocations", 1) as u64, AtomicBool::new(false));
        Arc::new(Self { start, len, backing, gpu, id, file, kind, access, has_synchronous_copies })
    }
}

/// Gives the address.
fn reserve_and_map(len: usize, file: File, kind: RangeKind) -> Outcome<u64> {
    let (gpu, start) = (current()?, reserve(len));
    map(start, len, file, gpu, kind);
    Ok(start as u64)
}

pub(crate) fn end(start: usize, is_that_kind: impl Fn(&Range) -> bool) {
    let range = RANGES.lock().remove(&start).filter(|range| is_that_kind(range));
    let range = range.expect("memory was ended that had not been begun in that way");
    // A query on another thread holds a reference for a moment only.
    assert!(!crate::stream::is_in_use(&range), "memory was ended under a copy or a kernel");
    if range.is_on_gpu() {
        unmap(range.backing, range.len);
    }
    if matches!(range.kind, RangeKind::Allocated | RangeKind::Opened) {
        unmap(range.start, range.len);
    }
}

driver! {
    fn cuMemAlloc_v2(address: *mut u64, len: usize) {
        require(len > 0, CUDA_ERROR_INVALID_VALUE)?;
        address.write(reserve_and_map(len, file("gpu", len.next_multiple_of(PAGE)), RangeKind::Allocated)?);
        Ok(())
    }

    fn cuMemFree_v2(address: u64) {
        current().map(|_| end(address as usize, |range| matches!(range.kind, RangeKind::Allocated)))
    }

    fn cuMemGetAddressRange_v2(start: *mut u64, len: *mut usize, address: u64) {
        let (_, range) = (current()?, on_gpu(address as usize)?);
        start.write(range.start as u64);
        len.write(range.len);
        Ok(())
    }

    fn cuMemcpyHtoD_v2(to: u64, from: *const u8, len: usize) {
        on_gpu(to as usize)?.backing(to as usize, len).map(|to| to.copy_from(from, len))
    }

    fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, len: usize) {
        on_gpu(from as usize)?.backing(from as usize, len).map(|from| to.copy_from(from, len))
    }

    fn cuMemHostRegister_v2(data: *mut c_void, len: usize, flags: u32) {
        let (start, gpu, mut ranges) = (data.expose_provenance(), current()?, RANGES.lock());
        assert!(flags & CU_MEMHOSTREGISTER_PORTABLE != 0, "the other GPU would see this memory as pageable");
        require(!is_on("no pinning"), CUDA_ERROR_OUT_OF_MEMORY)?;
        let is_free = ranges.range(..start + len).next_back().is_none_or(|(_, it)| it.start + it.len <= start);
        require(is_free, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)?;
        ranges.insert(start, Range::new(start, len, start, gpu, None, RangeKind::Pinned));
        count("pins", 1);
        Ok(())
    }

    fn cuMemHostUnregister(data: *mut c_void) {
        current()?;
        end(data.addr(), |range| !range.is_on_gpu());
        count("pins", -1);
        Ok(())
    }

    fn cuPointerGetAttributes(len: u32, names: *const CUpointer_attribute, places: *const *mut c_void, address: u64) {
        let Some(range) = find(address as usize) else { return Ok(()) };
        let kind = if range.is_on_gpu() { CUmemorytype::CU_MEMORYTYPE_DEVICE } else { CUmemorytype::CU_MEMORYTYPE_HOST };
        for (name, place) in slice::from_raw_parts(names, len as usize).iter().zip(slice::from_raw_parts(places, len as usize)) {
            match name {
                CU_POINTER_ATTRIBUTE_MEMORY_TYPE => place.cast::<u32>().write(kind as u32),
                CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => place.cast::<c_int>().write(range.gpu),
                CU_POINTER_ATTRIBUTE_IS_MANAGED => place.cast::<u32>().write(0),
                CU_POINTER_ATTRIBUTE_BUFFER_ID => place.cast::<u64>().write(range.id),
                CU_POINTER_ATTRIBUTE_RANGE_START_ADDR => place.cast::<u64>().write(range.start as u64),
                CU_POINTER_ATTRIBUTE_RANGE_SIZE => place.cast::<usize>().write(range.len),
                _ => return Err(CUDA_ERROR_INVALID_VALUE),
            }
        }
        Ok(())
    }

    fn cuPointerSetAttribute(value: *const u32, name: CUpointer_attribute, address: u64) {
        require(name == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, CUDA_ERROR_INVALID_VALUE)?;
        let range = on_gpu(address as usize)?;
        require(!matches!(range.kind, RangeKind::Mapped(_)), CUDA_ERROR_NOT_SUPPORTED)?;
        range.has_synchronous_copies.store(*value != 0, Ordering::Relaxed);
        Ok(())
    }

    fn cuIpcGetMemHandle(handle: *mut Handle, address: u64) {
        let range = on_gpu(address as usize)?;
        let has_handle = matches!(range.kind, RangeKind::Allocated);
        require(current()? == range.gpu && has_handle, CUDA_ERROR_INVALID_VALUE)?;
        let fd = range.file.as_ref().map_or(0, |file| file.as_raw_fd() as u64);
        let inode = range.file.as_ref().map_or(0, |file| file.metadata().unwrap().ino());
        handle.write_unaligned(Handle([process::id().into(), fd, inode, range.len as u64, 0, 0, 0, 0]));
        Ok(())
    }

    fn cuIpcOpenMemHandle_v2(address: *mut u64, handle: Handle, _flags: u32) {
        let Handle([owner, fd, inode, len, ..]) = handle;
        require(owner != u64::from(process::id()), CUDA_ERROR_INVALID_CONTEXT)?;
        count("attempts to open", 1);
        require(!is_on("no peer access"), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)?;
        let path = format!("/proc/{owner}/fd/{fd}");
        let is_that_one = std::fs::metadata(&path).is_ok_and(|it| it.ino() == inode);
        let file = File::options().read(true).write(true).open(path).ok().filter(|_| is_that_one);
        let file = file.ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        address.write(reserve_and_map(len as usize, file, RangeKind::Opened)?);
        count("open handles", 1);
        Ok(())
    }

    fn cuIpcCloseMemHandle(address: u64) {
        current()?;
        end(address as usize, |range| matches!(range.kind, RangeKind::Opened));
        count("open handles", -1);
        Ok(())
    }

    // The file holds the range that it stands for.
    fn cuMemGetHandleForAddressRange(fd: *mut c_int, address: u64, len: usize, _kind: u32, _flags: u64) {
        require(is_on("dma-buf"), CUDA_ERROR_NOT_SUPPORTED)?;
        let (range, is_whole_pages) = (on_gpu(address as usize)?, (address as usize | len).is_multiple_of(PAGE));
        let is_inside = address as usize + len <= range.start + range.len.next_multiple_of(PAGE);
        require(is_whole_pages && is_inside && current()? == range.gpu, CUDA_ERROR_INVALID_VALUE)?;
        let exported = file("dma-buf", 0);
        exported.write_all_at([address, len as u64].map(u64::to_ne_bytes).as_flattened(), 0).unwrap();
        fd.write(exported.into_raw_fd());
        Ok(())
    }
}
