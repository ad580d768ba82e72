//! Collectives on tensors in a GPU's memory.

use std::ffi::{c_char, c_void};

use serde_json::json;
use tfwire::api::{MemoryKind, Segment};
use tfwire::{Code, Result, Runtime};
use tfwire_collectives::{Collective, GpuOutput, GpuTensors, find_nccl};
use tfwire_cuda::ForeignStream;

use super::{submit, tfwire_collective, tfwire_group, tfwire_group_request};
use crate::report::report;
use crate::types::{
    Context, ReleaseGuard, array, guard, null, text, tfwire_bytes, tfwire_segment, tfwire_status,
};

/// GPU memory for a collective's result, which the caller leaves alone until that completes.
#[repr(C)]
pub struct tfwire_gpu_output {
    /// It may be the input. It is not used if there is `allocate`.
    pub data: *mut c_void,
    /// Any other than the result's is an error at this rank.
    pub len: usize,
    /// For a result whose shape depends on the other ranks. It is called at most once, on tfwire's thread,
    /// and gives memory for that shape, or null. Work that is on the stream by then ends before that is
    /// touched.
    pub allocate: Option<
        unsafe extern "C" fn(context: *mut c_void, shape: *const usize, shape_len: usize) -> *mut c_void,
    >,
    /// For `allocate`.
    pub context: *mut c_void,
}

/// As `tfwire_group_submit`, but the `data` of each collective and its output are on one NVIDIA GPU.
///
/// `stream` is a `CUstream` of that GPU's primary context, or null for the legacy default stream. The work
/// that is on it now ends before the memory is touched. When the request completes, the results are there for
/// every stream. With `allocate`, the stream must last until then. Other ranks may have their tensors in host
/// memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_group_submit_on_gpu(
    group: *const tfwire_group,
    collectives: *const tfwire_collective,
    outputs: *const tfwire_gpu_output,
    count: usize,
    stream: *mut c_void,
    timeout_us: u64,
    request: *mut *mut tfwire_group_request,
) -> tfwire_status {
    // SAFETY: the caller passes that many collectives and outputs, a stream, a live handle and a place for
    // the result, or null.
    guard(|| unsafe {
        let (given, stream) = (array(collectives, count, "collectives")?, ForeignStream::new(stream));
        let outputs = array(outputs, count, "outputs").unwrap_or_default();
        let all = given.iter().enumerate().map(|(index, it)| read(it, outputs.get(index), stream));
        submit(group, all, true, timeout_us, request)
    })
}

/// # Safety
/// The pointers of both are null or as their fields say.
unsafe fn read(
    given: &tfwire_collective,
    output: Option<&tfwire_gpu_output>,
    stream: ForeignStream,
) -> Result<Collective> {
    let owner = Box::new(ReleaseGuard::new(given.release, given.release_context));
    let on_gpu = |bytes: tfwire_bytes, name| {
        bytes.check(name)?;
        Result::Ok(Segment { data: bytes.data.cast_mut().cast(), len: bytes.len, kind: MemoryKind::Cuda })
    };
    given.refuse_callback()?;
    let output = match *output.ok_or_else(|| null("outputs"))? {
        tfwire_gpu_output { allocate: Some(allocate), context, .. } => {
            let context = Context::new(context);
            // SAFETY: the caller vouches for its callback.
            let call =
                move |shape: &[usize]| unsafe { allocate(context.get(), shape.as_ptr(), shape.len()) }.cast();
            GpuOutput::Allocated(Box::new(call))
        }
        tfwire_gpu_output { data, len, .. } => {
            GpuOutput::Memory(on_gpu(tfwire_bytes { data, len }, "output")?)
        }
    };
    let tensors = GpuTensors { input: on_gpu(given.data, "data")?, output, stream, owner: Some(owner) };
    // SAFETY: by the caller, who leaves the memory alone until the request completes.
    unsafe {
        let (dtype, shape) =
            (text(given.dtype, "dtype")?.parse()?, array(given.shape, given.shape_len, "shape")?);
        given.without_tensor()?.gpu_tensor(dtype, shape, tensors)
    }
}

/// Copies between host memory and a GPU's, after the work on that GPU's `stream`, and waits for the copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_gpu_copy(
    from: tfwire_segment,
    to: tfwire_segment,
    stream: *mut c_void,
) -> tfwire_status {
    guard(|| {
        let (from, to) = (from.get()?, to.get()?);
        if !matches!(
            (from.kind, to.kind),
            (MemoryKind::Host, MemoryKind::Cuda) | (MemoryKind::Cuda, MemoryKind::Host)
        ) {
            return Err(Code::InvalidArgument.because("one side must be host memory, and the other a GPU's"));
        }
        // SAFETY: the caller passes that memory, and a stream or null.
        unsafe { ForeignStream::new(stream).copy_and_wait(from, to) }
            .map_err(|cause| Code::InvalidArgument.because(cause.message))
    })
}

/// Reports the NCCL that groups will try: `{"usable": …, "reason": …, "version": …, "library": …}`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_report_nccl(json: *mut *mut c_char) -> tfwire_status {
    let describe = |runtime: &Runtime| match find_nccl(runtime.settings()) {
        Ok(nccl) => {
            let library = nccl.path().map(|path| path.display().to_string());
            json!({"usable": true, "reason": null, "version": nccl.version(), "library": library})
        }
        Err(cause) => json!({"usable": false, "reason": cause.message, "version": null, "library": null}),
    };
    // SAFETY: the caller passes a place for the result, or null.
    unsafe { report(json, describe) }
}
