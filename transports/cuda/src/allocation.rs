//! Finds the GPU allocation that holds an address.

use std::ffi::c_void;
use std::os::fd::{FromRawFd, OwnedFd};

use cudarc::driver::sys::CUpointer_attribute::*;
use cudarc::driver::sys::{self, CUmemRangeHandleType, CUmemorytype};
use tfwire_api::{ErrorKind, MemoryKind, Result, Segment};

use crate::Gpu;
use crate::driver::{self, check};

/// One allocation of GPU memory. TensorFlow makes a few large ones, and cuts its tensors from them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Allocation {
    /// Unique in this process, even if a later allocation gets the same address.
    pub id: u64,
    /// The whole allocation.
    pub memory: Segment,
    /// The GPU that it is on.
    pub gpu: Gpu,
    is_managed: bool,
}

/// GPU memory as a file that another device's driver can import.
pub struct DmaBuf {
    /// The file. An importer keeps its own reference.
    pub fd: OwnedFd,
    /// Where the memory starts in it.
    pub offset: u64,
}

pub(crate) fn address(memory: Segment) -> sys::CUdeviceptr {
    memory.data.expose_provenance() as sys::CUdeviceptr
}

impl Allocation {
    /// The allocation that holds all of `memory`. Anything else is refused.
    pub fn of(memory: Segment) -> Result<Self> {
        driver::start().map_err(|error| ErrorKind::Refused.because(error.message))?;
        let (mut kind, mut ordinal, mut managed) = (0u32, 0i32, 0u32);
        let (mut id, mut start, mut len) = (0u64, 0u64, 0usize);
        let wanted: [(_, *mut c_void); 6] = [
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (&raw mut kind).cast()),
            (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (&raw mut ordinal).cast()),
            (CU_POINTER_ATTRIBUTE_IS_MANAGED, (&raw mut managed).cast()),
            (CU_POINTER_ATTRIBUTE_BUFFER_ID, (&raw mut id).cast()),
            (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, (&raw mut start).cast()),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, (&raw mut len).cast()),
        ];
        let (mut names, mut outputs) = (wanted.map(|it| it.0), wanted.map(|it| it.1));
        // SAFETY: each output has the type of its attribute. An unknown address gives zeros.
        let asked = unsafe {
            sys::cuPointerGetAttributes(
                names.len() as u32,
                names.as_mut_ptr(),
                outputs.as_mut_ptr(),
                address(memory),
            )
        };
        check(asked, ErrorKind::Refused, "asking about GPU memory")?;

        let room = address(memory).checked_sub(start).and_then(|offset| len.checked_sub(offset as usize));
        if kind != CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 || room.is_none_or(|room| room < memory.len) {
            let problem = format!("no allocation on a GPU has {} bytes at {:p}", memory.len, memory.data);
            return Err(ErrorKind::Refused.because(problem));
        }
        let memory = Segment { data: memory.data.with_addr(start as usize), len, kind: MemoryKind::Cuda };
        Ok(Self { id, memory, gpu: Gpu::numbered(ordinal)?, is_managed: managed != 0 })
    }

    /// Whether it has not been freed.
    pub fn is_alive(&self) -> bool {
        Self::of(self.memory).is_ok_and(|now| now.id == self.id)
    }

    /// Prepares it for a device that accesses it without the CUDA driver, as a network card does.
    pub fn open_to_other_devices(&self) -> Result<()> {
        if self.is_managed {
            return Err(
                ErrorKind::Refused.because("unified memory may move while another device works on it")
            );
        }
        // Without this, a small synchronous copy may return before such a device can see its bytes. Memory
        // from `cuMemCreate` has no such copies and refuses the attribute, so the result is ignored.
        let (_entered, on) = (self.gpu.enter()?, 1u32);
        // SAFETY: the attribute takes a boolean.
        unsafe {
            sys::cuPointerSetAttribute(
                (&raw const on).cast(),
                CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                address(self.memory),
            )
        };
        Ok(())
    }

    /// Exports the pages that hold `part`. That takes NVIDIA's open kernel module, and Linux 5.12.
    pub fn dma_buf(&self, part: Segment) -> Result<DmaBuf> {
        if !self.gpu.exports_dma_bufs() {
            return Err(ErrorKind::Refused.because("the GPU's driver cannot export a dma-buf"));
        }
        let page = rustix::param::page_size();
        let offset = part.data.addr() % page;
        let (start, len) = (address(part) - offset as u64, (offset + part.len).next_multiple_of(page));
        let (_entered, mut fd) = (self.gpu.enter()?, -1i32);
        let kind = CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: a handle of this kind is a descriptor, which is then ours.
        unsafe {
            let exported = sys::cuMemGetHandleForAddressRange((&raw mut fd).cast(), start, len, kind, 0);
            check(exported, ErrorKind::Refused, "exporting a dma-buf")?;
            Ok(DmaBuf { fd: OwnedFd::from_raw_fd(fd), offset: offset as u64 })
        }
    }
}
