use std::ffi::c_void;

use tfwire::{Bytes, Request, Result, lend};

use crate::types::{ReleaseGuard, error, guard, take, tfwire_bytes, tfwire_release, tfwire_status};

/// A peer's request for a tensor.
pub struct tfwire_request(pub(crate) Request);

/// Sends a tensor, and frees the request. `meta` describes it and is copied; `data` is not.
///
/// Leave `data` alone until `release`, which may be null, is called. That happens exactly once,
/// whatever this returns: when the peer has the tensor, has cancelled or is lost, and perhaps inside
/// this call. A bad argument fails the peer's fetch too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_request_reply(
    request: *mut tfwire_request,
    meta: tfwire_bytes,
    data: tfwire_bytes,
    release: tfwire_release,
    context: *mut c_void,
) -> tfwire_status {
    guard(|| {
        let release_guard = ReleaseGuard::new(release, context);
        // SAFETY: the caller gives the handle up, and lends `data` until the guard is dropped.
        let (request, bytes) =
            unsafe { (take(request, "request")?.0, both(meta.get("meta"), data.get("data"))) };
        answer(request, bytes, |request, (meta, data)| {
            request.reply(Bytes::copy_from_slice(meta), lend(data, release_guard));
        })
    })
}

/// Fails the peer's fetch, and frees the request. A `status` outside 1 to 16 arrives as 2, unknown.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_request_fail(
    request: *mut tfwire_request,
    status: tfwire_status,
    message: tfwire_bytes,
    details: tfwire_bytes,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller gives the handle up, and lends the bytes.
        let (request, error) = unsafe { (take(request, "request")?.0, error(status, message, details)) };
        answer(request, error, Request::fail)
    })
}

fn both<T>(first: Result<T>, second: Result<T>) -> Result<(T, T)> {
    Ok((first?, second?))
}

/// Answers with good arguments, or tells both the peer and the caller what is wrong with them.
pub(crate) fn answer<T>(request: Request, arguments: Result<T>, send: impl FnOnce(Request, T)) -> Result<()> {
    match arguments {
        Ok(arguments) => {
            send(request, arguments);
            Ok(())
        }
        Err(error) => {
            request.fail(error.clone());
            Err(error)
        }
    }
}
