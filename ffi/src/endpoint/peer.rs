use std::ffi::c_void;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tfwire::api::Segment;
use tfwire::{Bytes, Code, Fetch, FetchId, Peer, Result, Subscription};

use crate::types::{
    Context, ReleaseGuard, TFWIRE_MEMORY_HOST, borrow, free, guard, into_handle, null, output, tfwire_bytes,
    tfwire_done, tfwire_release, tfwire_segment, tfwire_status, with_result,
};

/// A reference to a connection.
pub struct tfwire_peer(pub(crate) Peer);

/// Asks for the tensor `key`, which need not exist yet, and gives an id to cancel it by.
///
/// If this succeeds, `done` is called exactly once, and never inside this call or a cancel.
/// With a `timeout_ms` of zero it waits for as long as the peer lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_peer_fetch(
    peer: *const tfwire_peer,
    key: tfwire_bytes,
    timeout_ms: u64,
    done: tfwire_done,
    context: *mut c_void,
    id: *mut u64,
) -> tfwire_status {
    // SAFETY: the caller's promises are the same.
    guard(|| unsafe { fetch(peer, key, |fetch| (fetch, None), timeout_ms, done, context, id) })
}

/// As `tfwire_peer_fetch`, but the tensor must have `len` bytes, and lands at `data`.
///
/// Leave that memory alone until `done` is called, even after a cancel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_peer_fetch_into(
    peer: *const tfwire_peer,
    key: tfwire_bytes,
    data: *mut c_void,
    len: usize,
    timeout_ms: u64,
    done: tfwire_done,
    context: *mut c_void,
    id: *mut u64,
) -> tfwire_status {
    let memory = tfwire_segment { data, len, kind: TFWIRE_MEMORY_HOST };
    // SAFETY: the caller's promises are the same.
    unsafe { tfwire_peer_fetch_to(peer, key, memory, timeout_ms, done, context, id) }
}

/// The caller's memory that a tensor lands in, once that is known.
pub(crate) type Destination = Arc<OnceLock<Segment>>;

/// `direct` says where the tensor lands.
pub(crate) unsafe fn fetch(
    peer: *const tfwire_peer,
    key: tfwire_bytes,
    direct: impl FnOnce(Fetch) -> (Fetch, Option<Destination>),
    timeout_ms: u64,
    done: tfwire_done,
    context: *mut c_void,
    id: *mut u64,
) -> Result<()> {
    // SAFETY: the caller passes a live handle, bytes and a place for the result, or null.
    let (peer, key, out) = unsafe { (borrow(peer, "peer")?, key.get("key")?, output(id, "id")?) };
    let (done, context) = (done.ok_or_else(|| null("done"))?, Context::new(context));
    let (mut fetch, destination) = direct(Fetch::new(Bytes::copy_from_slice(key)));
    if timeout_ms > 0 {
        fetch = fetch.timeout(Duration::from_millis(timeout_ms));
    }
    let complete = move |outcome| {
        let memory = destination.and_then(|destination| destination.get().copied());
        // SAFETY: the caller vouches for its callback.
        with_result(outcome, memory, |result| unsafe { done(context.get(), result) });
    };
    // A reference of our own, because `done` may free the handle before this returns.
    out.write(peer.0.clone().fetch(fetch, complete)?.0);
    Ok(())
}

/// Has a fetch complete soon with `TFWIRE_CANCELLED`, unless it has completed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_peer_cancel(peer: *const tfwire_peer, id: u64) -> tfwire_status {
    // SAFETY: the caller passes a live handle, or null. It is cloned as in `fetch`.
    guard(|| unsafe { borrow(peer, "peer") }.map(|peer| peer.0.clone().cancel(FetchId(id))))
}

/// Succeeds unless the connection has ended, and then says why.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_peer_check(peer: *const tfwire_peer) -> tfwire_status {
    // SAFETY: the caller passes a live handle, or null.
    guard(|| unsafe { borrow(peer, "peer") }?.0.failure().cloned().map_or(Ok(()), Err))
}

/// A callback that waits for the end of a connection.
pub struct tfwire_subscription {
    _subscription: Subscription,
}

/// Has `closed` called, as a fetch's callback is, with the reason why the connection has ended.
///
/// If it has ended already, this fails with that reason. `release`, which may be null, is called exactly
/// once, whatever this returns: after `closed`, or when that can no longer happen.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_peer_on_close(
    peer: *const tfwire_peer,
    closed: tfwire_done,
    release: tfwire_release,
    context: *mut c_void,
    subscription: *mut *mut tfwire_subscription,
) -> tfwire_status {
    guard(|| {
        let release_guard = ReleaseGuard::new(release, context);
        // SAFETY: the caller passes a live handle and a place for the result, or null.
        let (peer, out) = unsafe { (borrow(peer, "peer")?, output(subscription, "subscription")?) };
        let closed = closed.ok_or_else(|| null("closed"))?;
        let subscription = peer.0.clone().subscribe_to_close(move |peer| {
            let cause = peer.failure().cloned().unwrap_or_else(|| Code::Aborted.because("it was closed"));
            // SAFETY: the caller vouches for its callback.
            with_result(Err(cause), None, |result| unsafe { closed(release_guard.context(), result) });
        })?;
        out.write(into_handle(tfwire_subscription { _subscription: subscription }));
        Ok(())
    })
}

/// Ends and frees a subscription, which may be null. It does not wait for a callback that has begun.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_subscription_free(subscription: *mut tfwire_subscription) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(subscription) }
}

/// Frees a reference, which may be null. The connection and its fetches go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_peer_free(peer: *mut tfwire_peer) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(peer) }
}

/// As `tfwire_peer_fetch_into`, to memory of any kind.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_peer_fetch_to(
    peer: *const tfwire_peer,
    key: tfwire_bytes,
    memory: tfwire_segment,
    timeout_ms: u64,
    done: tfwire_done,
    context: *mut c_void,
    id: *mut u64,
) -> tfwire_status {
    guard(|| {
        let memory = memory.get()?;
        // SAFETY: the caller's promises are the same, and it leaves the memory alone until `done`.
        unsafe {
            let direct = |fetch: Fetch| (fetch.into_memory(memory), Some(Arc::new(memory.into())));
            fetch(peer, key, direct, timeout_ms, done, context, id)
        }
    })
}
