//! Streams and events, for a caller that orders its own work on a GPU.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys::{self, CUevent_flags, CUresult, CUstream_flags};
use tfwire_api::{ErrorKind, MemoryKind, Result, Segment};

use crate::allocation::address;
use crate::driver::check;
use crate::{Allocation, Gpu};

/// The driver clamps this to its highest priority. Other ranks wait for this stream's work, so it goes first.
const URGENT: i32 = -100;

/// A `CUstream` of the application's. Null is the legacy default stream.
#[derive(Clone, Copy, Debug)]
pub struct ForeignStream(sys::CUstream);

// SAFETY: the driver's handles belong to no thread.
unsafe impl Send for ForeignStream {}

impl ForeignStream {
    /// # Safety
    /// `handle` is null, or a stream of a primary context that lasts for as long as this is used.
    pub unsafe fn new(handle: *mut c_void) -> Self {
        Self(handle.cast())
    }

    /// Records an event after the work that is on the stream now. The stream must be `gpu`'s.
    pub fn mark(self, gpu: Gpu) -> Result<GpuEvent> {
        let (_entered, mut raw) = (gpu.enter()?, ptr::null_mut());
        // SAFETY: the output pointer is valid.
        let made = unsafe { sys::cuEventCreate(&mut raw, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32) };
        check(made, ErrorKind::Broken, "creating an event")?;
        let event = GpuEvent { gpu, raw };
        // SAFETY: both are live. The driver refuses a stream of another context.
        let recorded = unsafe { sys::cuEventRecord(raw, self.0) };
        check(recorded, ErrorKind::Refused, "recording an event on a stream of the tensor's GPU")?;
        Ok(event)
    }

    /// Copies between the host and the stream's GPU after the stream's work, and waits for that.
    ///
    /// # Safety
    /// `from` is readable and `to` is writable.
    pub unsafe fn copy_and_wait(self, from: Segment, to: Segment) -> Result<()> {
        if from.len != to.len {
            return Err(ErrorKind::Refused.because(format!("cannot copy {} bytes to {}", from.len, to.len)));
        }
        if from.len == 0 {
            return Ok(());
        }
        let gpu = Allocation::of(if to.kind == MemoryKind::Cuda { to } else { from })?.gpu;
        let _entered = gpu.enter()?;
        // SAFETY: by the caller, and the copy has ended when this returns.
        unsafe {
            let started = sys::cuMemcpyAsync(address(to), address(from), to.len, self.0);
            check(started, ErrorKind::Refused, "starting a copy")?;
            check(sys::cuStreamSynchronize(self.0), ErrorKind::Broken, "the GPU has failed")
        }
    }
}

/// A stream of our own, which waits for no other. Dropping it waits for its work.
pub struct GpuStream {
    gpu: Gpu,
    handle: ForeignStream,
}

impl GpuStream {
    /// A new one.
    pub fn new(gpu: Gpu) -> Result<Self> {
        let (_entered, mut raw) = (gpu.enter()?, ptr::null_mut());
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the output pointer is valid.
        let made = unsafe { sys::cuStreamCreateWithPriority(&mut raw, flags, URGENT) };
        check(made, ErrorKind::Broken, "creating a stream")?;
        Ok(Self { gpu, handle: ForeignStream(raw) })
    }

    /// The GPU that it runs on.
    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    /// Its `CUstream`.
    pub fn handle(&self) -> *mut c_void {
        self.handle.0.cast()
    }

    /// Starts a copy of `to.len` bytes.
    ///
    /// # Safety
    /// Both segments are that long, and valid until the copy has ended.
    pub unsafe fn copy(&self, from: Segment, to: Segment) -> Result<()> {
        let _entered = self.gpu.enter()?;
        // SAFETY: by the caller. With unified addressing, the driver tells the direction.
        let started = unsafe { sys::cuMemcpyAsync(address(to), address(from), to.len, self.handle.0) };
        check(started, ErrorKind::Broken, "starting a copy")
    }

    /// As [`ForeignStream::copy_and_wait`].
    ///
    /// # Safety
    /// `from` is readable and `to` is writable.
    pub unsafe fn copy_and_wait(&self, from: Segment, to: Segment) -> Result<()> {
        // SAFETY: by the caller.
        unsafe { self.handle.copy_and_wait(from, to) }
    }

    /// Records an event after the work that is on the stream now.
    pub fn mark(&self) -> Result<GpuEvent> {
        self.handle.mark(self.gpu)
    }
}

impl Drop for GpuStream {
    fn drop(&mut self) {
        let Ok(_entered) = self.gpu.enter() else { return };
        // SAFETY: the stream is this one's own.
        unsafe {
            sys::cuStreamSynchronize(self.handle.0);
            sys::cuStreamDestroy_v2(self.handle.0);
        }
    }
}

/// A point in a stream's work.
#[derive(Debug)]
pub struct GpuEvent {
    gpu: Gpu,
    raw: sys::CUevent,
}

// SAFETY: the driver's handles belong to no thread.
unsafe impl Send for GpuEvent {}

impl GpuEvent {
    /// Whether the work before it has ended. An error is the context's, and stays until the process ends.
    pub fn is_reached(&self) -> Result<bool> {
        let _entered = self.gpu.enter()?;
        // SAFETY: the event lives until `drop`.
        match unsafe { sys::cuEventQuery(self.raw) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check(result, ErrorKind::Broken, "the GPU has failed").map(|()| true),
        }
    }
}

impl Drop for GpuEvent {
    fn drop(&mut self) {
        if let Ok(_entered) = self.gpu.enter() {
            // SAFETY: the event is this one's own. The driver frees it once it is reached.
            unsafe { sys::cuEventDestroy_v2(self.raw) };
        }
    }
}
