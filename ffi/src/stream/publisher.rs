use std::ffi::c_char;

use serde_json::json;
use tfwire_streams::Publisher;

use super::element::arrays;
use super::wait::attempt;
use super::{tfwire_component, tfwire_wait};
use crate::runtime::runtime;
use crate::types::{borrow, c_string, free, guard, into_handle, output, text, tfwire_status};

/// Sends elements to the readers of a stream.
pub struct tfwire_publisher(pub(super) Publisher);

/// Listens, or starts to connect. The readers may come later.
///
/// `options` is `{"urls": […]}` with any of `bind`, `format`, `buffer_bytes`, `readers`, `equal_shares` and
/// `epochs`, which mean what they do in Python.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_publisher_open(
    options: *const c_char,
    publisher: *mut *mut tfwire_publisher,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a string and a place for the result, or null.
        let (options, out) = unsafe { (text(options, "options")?, output(publisher, "publisher")?) };
        out.write(into_handle(tfwire_publisher(Publisher::open(runtime()?, options.parse()?)?)));
        Ok(())
    })
}

/// Reports the URLs as a JSON list, with the ports that were picked. Free it with `tfwire_report_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_publisher_urls(
    publisher: *const tfwire_publisher,
    json: *mut *mut c_char,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle and a place for the result, or null.
        let (publisher, out) = unsafe { (borrow(publisher, "publisher")?, output(json, "json")?) };
        out.write(c_string(&serde_json::Value::from(publisher.0.urls()).to_string()).into_raw());
        Ok(())
    })
}

/// Reports `{"elements": …, "blocked_seconds": …, …}`, as in Python. Free it with `tfwire_report_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_publisher_stats(
    publisher: *const tfwire_publisher,
    json: *mut *mut c_char,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle and a place for the result, or null.
        let (publisher, out) = unsafe { (borrow(publisher, "publisher")?, output(json, "json")?) };
        out.write(c_string(&json!(publisher.0.stats()).to_string()).into_raw());
        Ok(())
    })
}

/// Waits for room, and queues a copy of the components as one element.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_publisher_send(
    publisher: *const tfwire_publisher,
    components: *const tfwire_component,
    count: usize,
    wait: *mut tfwire_wait,
) -> tfwire_status {
    // SAFETY: the caller passes a live handle, tensors and its wait, or null.
    guard(|| unsafe {
        let (publisher, arrays) = (borrow(publisher, "publisher")?, arrays(components, count, false)?);
        attempt(wait, |wait| publisher.0.send(&arrays, wait)).map(drop)
    })
}

/// Ends this publisher's part in an epoch, without waiting. It is for `wire://`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_publisher_end_epoch(publisher: *const tfwire_publisher) -> tfwire_status {
    // SAFETY: the caller passes a live handle, or null.
    guard(|| unsafe { borrow(publisher, "publisher") }?.0.end_epoch())
}

/// Waits until every element has left.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_publisher_flush(
    publisher: *const tfwire_publisher,
    wait: *mut tfwire_wait,
) -> tfwire_status {
    // SAFETY: the caller passes a live handle and its wait, or null.
    guard(|| unsafe { attempt(wait, |wait| borrow(publisher, "publisher")?.0.flush(wait)) }.map(drop))
}

/// Refuses further elements, waits until the readers have the last, and ends the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_publisher_close(
    publisher: *const tfwire_publisher,
    wait: *mut tfwire_wait,
) -> tfwire_status {
    // SAFETY: the caller passes a live handle and its wait, or null.
    guard(|| unsafe { attempt(wait, |wait| borrow(publisher, "publisher")?.0.close(wait)) }.map(drop))
}

/// Leaves at once, unless it is closed, and gives how many elements had not left.
///
/// Its readers on `wire://` get `TFWIRE_ABORTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_publisher_abort(
    publisher: *const tfwire_publisher,
    unsent: *mut usize,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle and a place for the result, or null.
        let (publisher, out) = unsafe { (borrow(publisher, "publisher")?, output(unsent, "unsent")?) };
        out.write(publisher.0.abort());
        Ok(())
    })
}

/// Aborts and frees a publisher, which may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_publisher_free(publisher: *mut tfwire_publisher) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(publisher) }
}
