//! Devices, and each thread's stack of contexts.

use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_int};
use std::ptr;

use cudarc::driver::sys::CUresult::{self, *};
use cudarc::driver::sys::{CUcontext, CUdevice_attribute};

use crate::{Outcome, count, driver, is_on, require, tensorflow};

const GPUS: c_int = 2;

thread_local! {
    static STACK: RefCell<Vec<c_int>> = const { RefCell::new(Vec::new()) };
    pub(crate) static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn may_call(function: &str) -> Outcome {
    assert!(!IS_IN_CALLBACK.get(), "{function} was called inside a callback");
    require(
        matches!(function, "cuInit" | "cuDriverGetVersion") || is_on("initialised"),
        CUDA_ERROR_NOT_INITIALIZED,
    )
}

/// The GPU whose context is current.
pub(crate) fn current() -> Outcome<c_int> {
    STACK.with_borrow(|stack| stack.last().copied()).ok_or(CUDA_ERROR_INVALID_CONTEXT)
}

/// Replaces the top of the stack.
pub(crate) fn set_current(gpu: Option<c_int>) {
    STACK.with_borrow_mut(|stack| {
        stack.pop();
        stack.extend(gpu);
    });
}

fn retained(gpu: c_int) -> String {
    format!("retained {gpu}")
}

driver! {
    fn cuInit(flags: u32) {
        require(flags == 0, CUDA_ERROR_INVALID_VALUE)?;
        require(!is_on("no device"), CUDA_ERROR_NO_DEVICE)?;
        count("initialised", 1);
        Ok(())
    }

    fn cuDeviceGetCount(gpus: *mut c_int) {
        gpus.write(if is_on("one GPU") { 1 } else { GPUS });
        Ok(())
    }

    fn cuDeviceGet(gpu: *mut c_int, ordinal: c_int) {
        require((0..GPUS).contains(&ordinal), CUDA_ERROR_INVALID_DEVICE).map(|()| gpu.write(ordinal))
    }

    fn cuDeviceGetAttribute(value: *mut c_int, attribute: u32, _gpu: c_int) {
        let is_dma_buf = attribute == CUdevice_attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED as u32;
        value.write(if is_dma_buf { is_on("dma-buf").into() } else { tensorflow::attribute(attribute) });
        Ok(())
    }

    fn cuDriverGetVersion(version: *mut c_int) {
        version.write(12090);
        Ok(())
    }

    fn cuDeviceGetName(text: *mut c_char, room: c_int, _gpu: c_int) {
        let name = c"a stand-in GPU";
        require(room as usize > name.count_bytes(), CUDA_ERROR_INVALID_VALUE)?;
        text.copy_from(name.as_ptr(), name.count_bytes() + 1);
        Ok(())
    }

    fn cuDeviceGetPCIBusId(text: *mut c_char, room: c_int, gpu: c_int) {
        let address = format!("0000:A{gpu}:00.0\0");
        require(room as usize >= address.len(), CUDA_ERROR_INVALID_VALUE)?;
        text.copy_from(address.as_ptr().cast(), address.len());
        Ok(())
    }

    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, gpu: c_int) {
        count(&retained(gpu), 1);
        context.write(ptr::without_provenance_mut(gpu as usize + 1));
        Ok(())
    }

    fn cuDevicePrimaryCtxGetState(gpu: c_int, flags: *mut u32, is_active: *mut c_int) {
        flags.write(0);
        is_active.write(is_on(&retained(gpu)).into());
        Ok(())
    }

    fn cuCtxPushCurrent_v2(context: CUcontext) {
        let gpu = context.addr() as c_int - 1;
        require(is_on(&retained(gpu)), CUDA_ERROR_INVALID_CONTEXT)?;
        STACK.with_borrow_mut(|stack| stack.push(gpu));
        Ok(())
    }

    fn cuCtxPopCurrent_v2(_popped: *mut CUcontext) {
        STACK.with_borrow_mut(Vec::pop).expect("a context was popped that nobody had pushed");
        Ok(())
    }
}
