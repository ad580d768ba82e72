//! Elements that are filled in place.

use std::ffi::c_void;
use std::ptr;

use tfwire::Code;
use tfwire_streams::Reserved;

use super::element::arrays;
use super::wait::attempt;
use super::{tfwire_component, tfwire_publisher, tfwire_wait};
use crate::types::{borrow, free, guard, into_handle, null, output, tfwire_status};

/// An element that has room in a publisher's buffer, and has yet to be sent. It is for one thread at a time.
pub struct tfwire_reserved(Reserved);

/// As `tfwire_publisher_send`, but components of numbers whose `data` is null are left to be filled in place.
///
/// `reserved` is null while the wait is pending. If the reader is on this host, nothing copies those
/// components.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_publisher_reserve(
    publisher: *const tfwire_publisher,
    components: *const tfwire_component,
    count: usize,
    wait: *mut tfwire_wait,
    reserved: *mut *mut tfwire_reserved,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle, tensors, its wait and a place for the result, or null.
        let (out, reserved) = unsafe {
            let (publisher, arrays) = (borrow(publisher, "publisher")?, arrays(components, count, true)?);
            (output(reserved, "reserved")?, attempt(wait, |wait| publisher.0.reserve(&arrays, wait))?)
        };
        out.write(reserved.map_or(ptr::null_mut(), |it| into_handle(tfwire_reserved(it))));
        Ok(())
    })
}

/// Gives the items of one component, row by row. They hold whatever they held last.
///
/// They may be written until the commit, and read until `reserved` is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_reserved_items(
    reserved: *mut tfwire_reserved,
    index: usize,
    data: *mut *mut c_void,
    len: *mut usize,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle and places for the results, or null.
        let (reserved, data, len) =
            unsafe { (reserved.as_mut(), output(data, "data")?, output(len, "len")?) };
        let absent = || Code::InvalidArgument.because(format!("there is no component {index} to fill"));
        let items = reserved.ok_or_else(|| null("reserved"))?.0.items(index).ok_or_else(absent)?;
        len.write(items.len());
        data.write(items.as_mut_ptr().cast());
        Ok(())
    })
}

/// Queues a reserved element, without waiting. It must still be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_publisher_commit(
    publisher: *const tfwire_publisher,
    reserved: *mut tfwire_reserved,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes live handles, or null.
        let (publisher, reserved) = unsafe { (borrow(publisher, "publisher")?, reserved.as_mut()) };
        publisher.0.commit(&mut reserved.ok_or_else(|| null("reserved"))?.0)
    })
}

/// Gives back the room of an element that has not been committed. Its items stay until it is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_reserved_abandon(reserved: *mut tfwire_reserved) -> tfwire_status {
    // SAFETY: the caller passes a live handle, or null.
    guard(|| unsafe { reserved.as_mut() }.map(|it| it.0.abandon()).ok_or_else(|| null("reserved")))
}

/// Frees a reserved element, which may be null. If it has not been committed, it is never sent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_reserved_free(reserved: *mut tfwire_reserved) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(reserved) }
}
