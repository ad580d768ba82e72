use std::ffi::c_char;
use std::ptr;

use serde_json::json;
use tfwire_streams::{Signature, Subscriber};

use super::wait::attempt;
use super::{tfwire_element, tfwire_wait};
use crate::runtime::runtime;
use crate::types::{borrow, c_string, free, guard, into_handle, output, text, tfwire_status};

/// Reads a stream up to its end.
pub struct tfwire_subscriber(Subscriber);

/// The tensors that a reader expects of each element.
pub struct tfwire_signature(Signature);

/// Checks the options of a stream. No socket is opened until it starts.
///
/// `options` is `{"urls": […]}` with any of `bind`, `format`, `on_error`, `on_lost`, `buffer_bytes`,
/// `max_message_bytes` and `producers`, which mean what they do in Python, and of `buffer_elements`,
/// `socket_buffer_bytes` and `shared_as`. Subscribers of a process that have the same URLs and the same
/// `shared_as` share one stream; if it listens, any name will do.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_subscriber_new(
    options: *const c_char,
    subscriber: *mut *mut tfwire_subscriber,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a string and a place for the result, or null.
        let (options, out) = unsafe { (text(options, "options")?, output(subscriber, "subscriber")?) };
        out.write(into_handle(tfwire_subscriber(Subscriber::new(runtime()?, options.parse()?)?)));
        Ok(())
    })
}

/// Listens and connects, unless this or a subscriber that shares its stream has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_subscriber_start(subscriber: *const tfwire_subscriber) -> tfwire_status {
    // SAFETY: the caller passes a live handle, or null.
    guard(|| unsafe { borrow(subscriber, "subscriber") }?.0.start())
}

/// Waits for the next element. It is null while the wait is pending, and from the end of the stream or the
/// epoch on.
///
/// With a `signature`, which may be null, it has exactly those tensors. After an error the stream goes
/// on: a bad message is `TFWIRE_DATA_LOSS`, `TFWIRE_INVALID_ARGUMENT` or `TFWIRE_RESOURCE_EXHAUSTED`,
/// and a publisher that has gone without closing is `TFWIRE_ABORTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_subscriber_recv(
    subscriber: *const tfwire_subscriber,
    signature: *const tfwire_signature,
    wait: *mut tfwire_wait,
    element: *mut *mut tfwire_element,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes live handles, its wait and a place for the result, or null.
        let (out, next) = unsafe {
            let (subscriber, signature) =
                (borrow(subscriber, "subscriber")?, signature.as_ref().map(|it| &it.0));
            (output(element, "element")?, attempt(wait, |wait| subscriber.0.recv(signature, wait))?)
        };
        out.write(next.flatten().map_or(ptr::null_mut(), |it| tfwire_element::handle(it.components)));
        Ok(())
    })
}

/// Has the next element be the first of an epoch. What is left of one that has been begun is dropped.
///
/// In a stream without epochs it changes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_subscriber_next_epoch(subscriber: *const tfwire_subscriber) -> tfwire_status {
    // SAFETY: the caller passes a live handle, or null.
    guard(|| unsafe { borrow(subscriber, "subscriber") }.map(|subscriber| subscriber.0.next_epoch()))
}

/// Reports `{"urls": […], "skipped": …, "has_ended": …, "stats": {…}}`. Free it with `tfwire_report_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_subscriber_report(
    subscriber: *const tfwire_subscriber,
    json: *mut *mut c_char,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle and a place for the result, or null.
        let (tfwire_subscriber(it), out) =
            unsafe { (borrow(subscriber, "subscriber")?, output(json, "json")?) };
        let report = json!({"urls": it.urls(), "skipped": it.skipped(), "has_ended": it.has_ended(), "stats": it.stats()});
        out.write(c_string(&report.to_string()).into_raw());
        Ok(())
    })
}

/// Frees the addresses, drops what has not been read, and fails every read of the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_subscriber_close(subscriber: *const tfwire_subscriber) -> tfwire_status {
    // SAFETY: the caller passes a live handle, or null.
    guard(|| unsafe { borrow(subscriber, "subscriber") }.map(|subscriber| subscriber.0.close()))
}

/// Frees a subscriber, which may be null. The last of a stream closes it. Elements stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_subscriber_free(subscriber: *mut tfwire_subscriber) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(subscriber) }
}

/// Reads a signature: a JSON list of `{"path": [0], "position": 0, "dtype": "uint8", "shape": [null, 3]}`.
///
/// `position` is the tensor's place in a message without keys. With `"kind": "sparse"` it is three
/// components: indices, values and dense shape. With `"kind": {"ragged": {"rank": 1, "splits": "int64"}}`
/// it is its values and then its row splits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_signature_new(
    json: *const c_char,
    signature: *mut *mut tfwire_signature,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a string and a place for the result, or null.
        let (json, out) = unsafe { (text(json, "json")?, output(signature, "signature")?) };
        out.write(into_handle(tfwire_signature(json.parse()?)));
        Ok(())
    })
}

/// Frees a signature, which may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_signature_free(signature: *mut tfwire_signature) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(signature) }
}
