//! Memory from `cuMemCreate`, as TensorFlow allocates from 2.22 on. Only a file descriptor shares it.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::fs::{self, File};
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use cudarc::driver::sys::CUresult::{self, *};
use cudarc::driver::sys::{CUmemAccessDesc, CUmemAllocationProp};
use parking_lot::Mutex;

use crate::memory::{self, RangeKind, on_gpu};
use crate::{Outcome, count, driver, is_on, require};

const GRANULARITY: usize = 2 << 20;
const BY_DESCRIPTOR: u32 = 1;

/// By handle, with the number of references.
static HANDLES: Mutex<BTreeMap<u64, (Arc<Physical>, usize)>> = Mutex::new(BTreeMap::new());
/// The length at each address.
static RESERVATIONS: Mutex<BTreeMap<u64, usize>> = Mutex::new(BTreeMap::new());

pub(crate) struct Physical {
    handle: u64,
    file: File,
    gpu: c_int,
    is_shareable: bool,
    is_imported: bool,
}

fn create(file: File, gpu: c_int, is_shareable: bool, is_imported: bool) -> u64 {
    let handle = count("allocations", 1) as u64;
    retain(Arc::new(Physical { handle, file, gpu, is_shareable, is_imported }))
}

fn retain(physical: Arc<Physical>) -> u64 {
    let handle = physical.handle;
    HANDLES.lock().entry(handle).or_insert((physical, 0)).1 += 1;
    count("references to physical memory", 1);
    handle
}

fn physical(handle: u64) -> Outcome<Arc<Physical>> {
    HANDLES.lock().get(&handle).map(|it| it.0.clone()).ok_or(CUDA_ERROR_INVALID_VALUE)
}

driver! {
    fn cuMemGetAllocationGranularity(granularity: *mut usize, _of: &CUmemAllocationProp, _option: u32) {
        granularity.write(GRANULARITY);
        Ok(())
    }

    fn cuMemCreate(handle: *mut u64, len: usize, properties: &CUmemAllocationProp, flags: u64) {
        require(len > 0 && len.is_multiple_of(GRANULARITY) && flags == 0, CUDA_ERROR_INVALID_VALUE)?;
        let types = properties.requestedHandleTypes.0;
        require(types & !BY_DESCRIPTOR == 0, CUDA_ERROR_NOT_PERMITTED)?;
        let (gpu, is_shareable) = (properties.location.id, types != 0 && !is_on("unshareable memory"));
        let file = memory::file(&format!("physical {gpu} "), len);
        handle.write(create(file, gpu, is_shareable, false));
        Ok(())
    }

    fn cuMemRelease(handle: u64) {
        let mut handles = HANDLES.lock();
        let (_, references) = handles.get_mut(&handle).expect("a handle was released once too often");
        *references -= 1;
        if *references == 0 {
            handles.remove(&handle);
        }
        count("references to physical memory", -1);
        Ok(())
    }

    fn cuMemAddressReserve(address: *mut u64, len: usize, _alignment: usize, _hint: u64, flags: u64) {
        require(len > 0 && len.is_multiple_of(GRANULARITY) && flags == 0, CUDA_ERROR_INVALID_VALUE)?;
        address.write(memory::reserve(len) as u64);
        RESERVATIONS.lock().insert(*address, len);
        Ok(())
    }

    fn cuMemAddressFree(address: u64, len: usize) {
        require(memory::find(address as usize).is_none(), CUDA_ERROR_INVALID_VALUE)?;
        assert_eq!(RESERVATIONS.lock().remove(&address), Some(len), "that is no reservation");
        memory::unmap(address as usize, len);
        Ok(())
    }

    fn cuMemMap(address: u64, len: usize, offset: usize, handle: u64, flags: u64) {
        let physical = physical(handle)?;
        let is_whole = physical.file.metadata().is_ok_and(|it| it.len() == len as u64);
        let is_reserved = RESERVATIONS.lock().get(&address) == Some(&len);
        require(is_whole && is_reserved && offset == 0 && flags == 0, CUDA_ERROR_INVALID_VALUE)?;
        count("open handles", physical.is_imported.into());
        let (file, gpu) = (physical.file.try_clone().unwrap(), physical.gpu);
        memory::map(address as usize, len, file, gpu, RangeKind::Mapped(physical));
        Ok(())
    }

    fn cuMemSetAccess(address: u64, _len: usize, accesses: *const CUmemAccessDesc, number: usize) {
        let range = on_gpu(address as usize)?;
        for access in std::slice::from_raw_parts(accesses, number) {
            let is_imported = matches!(&range.kind, RangeKind::Mapped(physical) if physical.is_imported);
            require(!(is_imported && is_on("no peer access")), CUDA_ERROR_INVALID_DEVICE)?;
            range.access.fetch_or(1 << access.location.id, SeqCst);
        }
        Ok(())
    }

    fn cuMemUnmap(address: u64, len: usize) {
        let range = on_gpu(address as usize)?;
        let RangeKind::Mapped(physical) = &range.kind else { return Err(CUDA_ERROR_INVALID_VALUE) };
        count("open handles", -i64::from(physical.is_imported));
        memory::end(address as usize, |range| range.len == len);
        Ok(())
    }

    fn cuMemRetainAllocationHandle(handle: *mut u64, address: *mut c_void) {
        let range = on_gpu(address.addr())?;
        let RangeKind::Mapped(physical) = &range.kind else { return Err(CUDA_ERROR_INVALID_VALUE) };
        handle.write(retain(physical.clone()));
        Ok(())
    }

    fn cuMemExportToShareableHandle(descriptor: *mut c_int, handle: u64, kind: u32, flags: u64) {
        let physical = physical(handle)?;
        require(kind == BY_DESCRIPTOR && flags == 0 && physical.is_shareable, CUDA_ERROR_INVALID_VALUE)?;
        descriptor.write(physical.file.try_clone().unwrap().into_raw_fd());
        count("exports", 1);
        Ok(())
    }

    fn cuMemImportFromShareableHandle(handle: *mut u64, descriptor: usize, kind: u32) {
        count("attempts to open", 1);
        let name = fs::read_link(format!("/proc/self/fd/{descriptor}")).unwrap_or_default();
        let gpu = name.to_string_lossy().strip_prefix("/memfd:physical ").and_then(|it| it[..1].parse().ok());
        let gpu = gpu.filter(|_| kind == BY_DESCRIPTOR).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let file = BorrowedFd::borrow_raw(descriptor as c_int).try_clone_to_owned().unwrap().into();
        handle.write(create(file, gpu, false, true));
        Ok(())
    }
}
