//! What TensorFlow's GPU wheel needs beyond tfwire, to make its device, allocate and copy. It runs no
//! kernel.
//!
//! The library then also stands for CUDA's runtime, and for the others that TensorFlow only opens.

use std::alloc::{self, Layout};
use std::ffi::{c_char, c_int, c_void};
use std::{ptr, slice};

use cudarc::driver::sys::CUresult::{self, *};
use cudarc::driver::sys::{CUcontext, CUpointer_attribute};

use crate::context::{self, current};
use crate::memory::{self, on_gpu};
use crate::stream::{self, Stream};
use crate::{driver, outcome, require};

const MEMORY: usize = 1 << 30;

/// Those of a small GPU, by the number of their `CUdevice_attribute`. Any other is zero.
pub(crate) fn attribute(name: u32) -> c_int {
    match name {
        1..=3 => 1024,
        4 => 64,
        5 => c_int::MAX,
        6 | 7 => 65535,
        8 => 48 << 10,
        10 => 32,
        12 | 82 => 65536,
        13 | 36 => 1_000_000,
        16 => 16,
        37 => 256,
        38 => 4 << 20,
        39 => 2048,
        75 => 8,
        81 | 97 => 96 << 10,
        41 | 102 | 103 => 1,
        _ => 0,
    }
}

driver! {
    fn cuGetErrorName(_error: u32, text: *mut *const c_char) {
        text.write(c"an error of the stand-in".as_ptr());
        Ok(())
    }

    fn cuGetErrorString(error: u32, text: *mut *const c_char) {
        outcome(cuGetErrorName(error, text))
    }

    fn cuDeviceTotalMem_v2(total: *mut usize, _gpu: c_int) {
        total.write(MEMORY);
        Ok(())
    }

    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) {
        free.write(MEMORY);
        total.write(MEMORY);
        Ok(())
    }

    fn cuDeviceCanAccessPeer(can: *mut c_int, _gpu: c_int, _peer: c_int) {
        can.write(0);
        Ok(())
    }

    fn cuDevicePrimaryCtxSetFlags_v2(_gpu: c_int, _flags: u32) {
        Ok(())
    }

    fn cuCtxSetCurrent(context: CUcontext) {
        context::set_current((!context.is_null()).then(|| context.addr() as c_int - 1));
        Ok(())
    }

    fn cuCtxGetCurrent(context: *mut CUcontext) {
        context.write(ptr::without_provenance_mut(current().map_or(0, |gpu| gpu as usize + 1)));
        Ok(())
    }

    fn cuCtxGetDevice(gpu: *mut c_int) {
        current().map(|it| gpu.write(it))
    }

    fn cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int) {
        least.write(0);
        greatest.write(-5);
        Ok(())
    }

    fn cuPointerGetAttribute(value: *mut c_void, name: CUpointer_attribute, address: u64) {
        // Memory from `cuMemCreate` belongs to no context.
        if name == CUpointer_attribute::CU_POINTER_ATTRIBUTE_CONTEXT {
            return on_gpu(address as usize).map(|_| value.cast::<usize>().write(0));
        }
        memory::find(address as usize).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        outcome(memory::cuPointerGetAttributes(1, &name, &value, address))
    }

    fn cuMemHostAlloc(data: *mut *mut c_void, len: usize, flags: u32) {
        data.write(alloc::alloc(Layout::from_size_align(len.max(1), 4096).unwrap()).cast());
        outcome(memory::cuMemHostRegister_v2(*data, len.max(1), flags | 1))
    }

    fn cuMemFreeHost(data: *mut c_void) {
        let len = memory::find(data.addr()).ok_or(CUDA_ERROR_INVALID_VALUE)?.len;
        outcome(memory::cuMemHostUnregister(data))?;
        alloc::dealloc(data.cast(), Layout::from_size_align(len, 4096).unwrap());
        Ok(())
    }

    fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, len: usize, handle: *const Stream) {
        outcome(stream::cuMemcpyAsync(to, from, len, handle))
    }

    fn cuMemcpyDtoHAsync_v2(to: u64, from: u64, len: usize, handle: *const Stream) {
        outcome(stream::cuMemcpyAsync(to, from, len, handle))
    }

    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, handle: *const Stream) {
        outcome(stream::cuMemcpyAsync(to, from, len, handle))
    }

    fn cuMemsetD32Async(to: u64, value: u32, count: usize, handle: *const Stream) {
        let to = on_gpu(to as usize)?.backing(to as usize, 4 * count)?.expose_provenance();
        let fill = move || slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(to), count).fill(value);
        Stream::get(handle)?.push(fill)
    }

    fn cuLaunchHostFunc(handle: *const Stream, function: unsafe extern "C" fn(usize), data: usize) {
        Stream::get(handle)?.push(move || function(data))
    }

    fn cuStreamIsCapturing(_handle: *const Stream, status: *mut u32) {
        status.write(0);
        Ok(())
    }

    fn cudaGetDevice(gpu: *mut c_int) {
        gpu.write(current().unwrap_or(0));
        Ok(())
    }

    fn cudaSetDevice(gpu: c_int) {
        context::set_current(Some(gpu));
        Ok(())
    }

    fn cudaFree(data: usize) {
        require(data == 0, CUDA_ERROR_INVALID_VALUE)
    }

    fn cudaGetDeviceCount(gpus: *mut c_int) {
        outcome(context::cuDeviceGetCount(gpus))
    }

    fn cudaRuntimeGetVersion(version: *mut c_int) {
        outcome(context::cuDriverGetVersion(version))
    }

    // Those by which a launch is sized, as their offsets in a `cudaDeviceProp` and their attributes.
    fn cudaGetDeviceProperties_v2(properties: *mut c_int, _gpu: c_int) {
        for (offset, name) in [(308, 10), (320, 1), (360, 75), (388, 16), (624, 39)] {
            properties.byte_add(offset).write(attribute(name));
        }
        Ok(())
    }

    fn cudaDeviceGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int) {
        outcome(cuCtxGetStreamPriorityRange(least, greatest))
    }

    fn cudaDeviceGetAttribute(value: *mut c_int, name: u32, gpu: c_int) {
        outcome(context::cuDeviceGetAttribute(value, name, gpu))
    }

    fn cudaPeekAtLastError() {
        Ok(())
    }

    fn cudaGetLastError() {
        Ok(())
    }
}

/// TensorFlow counts no GPU unless NVIDIA's management library starts. It does without the rest of that.
#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> c_int {
    0
}
