//! Counts from a caller with a path of its own, and transfers and collectives for its profiler.

use std::ffi::{c_char, c_void};
use std::time::Duration;

use tfwire::{Counters, Result};

use crate::runtime::runtime;
use crate::types::{Context, guard, null, optional_text, text, tfwire_bytes, tfwire_status};

/// A tensor or an answer that has arrived. It is valid only during the callback.
#[repr(C)]
pub struct tfwire_transfer {
    /// The tensor's key, or the call's method.
    pub name: tfwire_bytes,
    /// Whether it is the answer to a call.
    pub is_call: bool,
    /// Who sent it.
    pub peer: tfwire_bytes,
    /// What carried it.
    pub transport: tfwire_bytes,
    /// The size of the tensor, or of the answer's tensors.
    pub bytes: u64,
    /// Since it was asked for.
    pub nanoseconds: u64,
}

/// Takes note of a transfer.
pub type tfwire_observer =
    Option<unsafe extern "C" fn(context: *mut c_void, transfer: *const tfwire_transfer)>;

/// Shows `observer` each tensor and answer that arrives in this process from now on. There is one at most.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_observe(observer: tfwire_observer, context: *mut c_void) -> tfwire_status {
    guard(|| {
        let (observer, context) = (observer.ok_or_else(|| null("observer"))?, Context::new(context));
        runtime()?.observe(move |it| {
            let transfer = tfwire_transfer {
                name: tfwire_bytes::lend(it.name),
                is_call: it.is_call,
                peer: tfwire_bytes::lend(it.peer.as_bytes()),
                transport: tfwire_bytes::lend(it.transport.as_bytes()),
                bytes: it.bytes as u64,
                nanoseconds: it.took.as_nanos() as u64,
            };
            // SAFETY: the caller vouches for its callback.
            unsafe { observer(context.get(), &transfer) }
        })
    })
}

/// A collective that has ended. It is valid only during the callback.
#[repr(C)]
pub struct tfwire_span {
    /// What it was matched by.
    pub name: tfwire_bytes,
    /// Such as `allreduce`.
    pub operation: tfwire_bytes,
    /// The size of this rank's tensor.
    pub bytes: u64,
    /// Since it was started.
    pub nanoseconds: u64,
    /// The part of that which passed before the last rank had started it.
    pub waited_nanoseconds: u64,
    /// The name of that rank.
    pub last_rank: tfwire_bytes,
}

/// Takes note of a collective. It must neither wait nor call into a group.
pub type tfwire_span_observer = Option<unsafe extern "C" fn(context: *mut c_void, span: *const tfwire_span)>;

/// Shows `observer` each collective that ends in this process from now on. There is one at most.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_observe_collectives(
    observer: tfwire_span_observer,
    context: *mut c_void,
) -> tfwire_status {
    guard(|| {
        let (observer, context) = (observer.ok_or_else(|| null("observer"))?, Context::new(context));
        tfwire_collectives::observe(move |it| {
            let span = tfwire_span {
                name: tfwire_bytes::lend(it.name.as_bytes()),
                operation: tfwire_bytes::lend(it.operation.name().as_bytes()),
                bytes: it.bytes as u64,
                nanoseconds: it.took.as_nanos() as u64,
                waited_nanoseconds: it.waited.as_nanos() as u64,
                last_rank: tfwire_bytes::lend(it.last_rank.as_bytes()),
            };
            // SAFETY: the caller vouches for its callback.
            unsafe { observer(context.get(), &span) }
        })
    })
}

/// Counts a tensor that bypassed tfwire, under the name of the caller's own `path`. `peer` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_count(
    path: *const c_char,
    peer: *const c_char,
    was_sent: bool,
    bytes: u64,
) -> tfwire_status {
    let count = if was_sent { Counters::sent } else { Counters::received };
    // SAFETY: the caller passes strings, or null.
    guard(|| unsafe { counters(path, peer) }.map(|counters| count(&counters, bytes)))
}

/// Counts a call that bypassed tfwire, likewise.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_count_call(
    path: *const c_char,
    peer: *const c_char,
    nanoseconds: u64,
) -> tfwire_status {
    // SAFETY: the caller passes strings, or null.
    guard(|| unsafe { counters(path, peer) }.map(|it| it.called(Duration::from_nanos(nanoseconds))))
}

unsafe fn counters(path: *const c_char, peer: *const c_char) -> Result<Counters> {
    // SAFETY: by the caller.
    let (path, peer) = unsafe { (text(path, "path")?, optional_text(peer, "peer")?) };
    let counters = runtime()?.counters(path);
    Ok(peer.map_or_else(|| counters.clone(), |peer| counters.of_peer(peer)))
}
