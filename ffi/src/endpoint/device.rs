//! Tensors in an accelerator's memory.

use std::ffi::c_void;

use tfwire::api::{MemoryKind, Segment};
use tfwire::{Bytes, Placement};

use super::{Destination, answer, fetch, tfwire_peer, tfwire_request};
use crate::runtime::runtime;
use crate::types::{
    Context, ReleaseGuard, free, guard, into_handle, null, output, take, tfwire_bytes, tfwire_done,
    tfwire_release, tfwire_segment, tfwire_status,
};

/// A large tensor that waits to be told where to land.
pub struct tfwire_placement {
    placement: Placement,
    destination: Destination,
}

/// Takes a placement, to give memory to or to free, at any time and on any thread. `meta` describes the
/// tensor during this call, and `len` is its size.
pub type tfwire_placer = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        placement: *mut tfwire_placement,
        meta: tfwire_bytes,
        len: usize,
    ),
>;

/// Succeeds if tfwire can move `memory`, and otherwise says why not.
#[unsafe(no_mangle)]
pub extern "C" fn tfwire_segment_check(memory: tfwire_segment) -> tfwire_status {
    guard(|| runtime()?.reaches(memory.get()?))
}

/// Pins `data` for copies to a GPU, if it lies in a large buffer of the pool and the process uses a GPU,
/// and gives whether it has. It stays pinned for as long as the buffer lasts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_pin(data: tfwire_bytes, is_pinned: *mut bool) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a place for the result, or null.
        let (out, runtime) = (unsafe { output(is_pinned, "is_pinned")? }, runtime()?);
        data.check("data")?;
        out.write(runtime.pin(Segment::host(data.data.cast_mut().cast(), data.len), MemoryKind::Cuda));
        Ok(())
    })
}

/// As `tfwire_request_reply`, from memory of any kind. A transport that takes the kind moves it
/// directly; for any other it is staged in chunks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_request_reply_from(
    request: *mut tfwire_request,
    meta: tfwire_bytes,
    memory: tfwire_segment,
    release: tfwire_release,
    context: *mut c_void,
) -> tfwire_status {
    guard(|| {
        let release_guard = ReleaseGuard::new(release, context);
        // SAFETY: the caller gives the handle up, and lends `memory` until the guard is dropped.
        unsafe {
            let (request, meta) = (take(request, "request")?.0, meta.get("meta"));
            answer(request, meta.and_then(|meta| Ok((meta, memory.get()?))), |request, (meta, memory)| {
                request.reply_from(Bytes::copy_from_slice(meta), memory, release_guard);
            })
        }
    })
}

/// As `tfwire_peer_fetch`, but a tensor over `TFWIRE_INLINE` waits until `place` has found it memory.
///
/// `place` is called at most once, before `done` and with the same context. The result has a buffer
/// unless the tensor has landed in memory that was given.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_peer_fetch_placed(
    peer: *const tfwire_peer,
    key: tfwire_bytes,
    place: tfwire_placer,
    timeout_ms: u64,
    done: tfwire_done,
    context: *mut c_void,
    id: *mut u64,
) -> tfwire_status {
    guard(|| {
        let (place, callers) = (place.ok_or_else(|| null("place"))?, Context::new(context));
        let destination = Destination::default();
        let given = destination.clone();
        let ask = move |placement: Placement| {
            let (meta, len) = (placement.meta().clone(), placement.size());
            let handle = into_handle(tfwire_placement { placement, destination: given });
            // SAFETY: the caller vouches for its callback.
            unsafe { place(callers.get(), handle, tfwire_bytes::lend(&meta), len) }
        };
        // SAFETY: the caller's promises are the same.
        unsafe {
            fetch(peer, key, |fetch| (fetch.placed_by(ask), Some(destination)), timeout_ms, done, context, id)
        }
    })
}

/// Has the tensor land in `memory`, and frees the placement. Leave that memory alone until the fetch's
/// `done` is called, which may have happened already. After a bad argument it lands in a buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_placement_give(
    placement: *mut tfwire_placement,
    memory: tfwire_segment,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller gives the handle up.
        let (tfwire_placement { placement, destination }, memory) =
            (unsafe { take(placement, "placement")? }, memory.get()?);
        // SAFETY: the caller leaves the memory alone until `done`.
        unsafe { placement.into_memory(*destination.get_or_init(|| memory)) };
        Ok(())
    })
}

/// Frees a placement, which may be null. Its tensor lands in a buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_placement_free(placement: *mut tfwire_placement) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(placement) }
}
