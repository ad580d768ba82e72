//! The Vector Engine of this process: memory, streams and events.

use std::ffi::c_void;
use std::ptr;

use tfwire::api::sync::Mutex;
use tfwire::api::{self, ErrorKind, MemoryKind, Segment};
use tfwire::{Code, Error, Result};
use tfwire_ve::{Device, Event, Settings, Stream};

use crate::runtime::runtime;
use crate::types::{Context, borrow, free, guard, into_handle, null, output, tfwire_bytes, tfwire_status};

/// Copies and callbacks that run in order, on a thread of their own.
///
/// After a fault of the card a stream still runs to its end, but copies nothing. So whoever has
/// waited for a copy asks `tfwire_ve_status` whether it was made.
pub struct tfwire_ve_stream(Stream);

/// A point in a stream. Until it is recorded, it counts as reached.
pub struct tfwire_ve_event(Mutex<Event>);

/// Starts the process on the Vector Engine, unless it runs. It lasts until this one exits.
#[unsafe(no_mangle)]
pub extern "C" fn tfwire_ve_open() -> tfwire_status {
    guard(|| {
        let variables = runtime()?.settings();
        let settings = Settings::read(|name| variables.variable(name).map(str::to_owned)).map_err(error)?;
        Device::open(&settings, |advice| tracing::warn!("{advice}")).map(drop).map_err(error)
    })
}

/// Fails if the Vector Engine is not open, or with the first cause if it has had a fault.
#[unsafe(no_mangle)]
pub extern "C" fn tfwire_ve_status() -> tfwire_status {
    guard(|| device()?.status().map_err(error))
}

/// Gives the address of `len` bytes on the VE, aligned to 256. The host cannot read them there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_ve_allocate(len: usize, data: *mut *mut c_void) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a place for the result, or null.
        let out = unsafe { output(data, "data")? };
        let full =
            || Code::ResourceExhausted.because(format!("the Vector Engine has no room for {len} bytes"));
        out.write(device()?.allocate(len).map_err(error)?.ok_or_else(full)?.data.cast());
        Ok(())
    })
}

/// Takes back what `tfwire_ve_allocate` gave, once no copy uses it. Null is allowed.
#[unsafe(no_mangle)]
pub extern "C" fn tfwire_ve_deallocate(data: *mut c_void) -> tfwire_status {
    guard(|| if data.is_null() { Ok(()) } else { device()?.free(data.cast()).map_err(error) })
}

/// Makes an empty stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_ve_stream_new(stream: *mut *mut tfwire_ve_stream) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a place for the result, or null.
        let out = unsafe { output(stream, "stream")? };
        out.write(into_handle(tfwire_ve_stream(Stream::new(device()?).map_err(error)?)));
        Ok(())
    })
}

/// Frees a stream. What it has queued still runs. Null is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_ve_stream_free(stream: *mut tfwire_ve_stream) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(stream) }
}

/// Queues a copy from the host, whose bytes must stay as they are until the stream has passed it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_ve_stream_write(
    stream: *const tfwire_ve_stream,
    to: *mut c_void,
    from: *const c_void,
    len: usize,
) -> tfwire_status {
    // SAFETY: the caller passes a handle or null, and lends its memory as above.
    guard(|| unsafe {
        borrow(stream, "stream")?.0.copy(host(from, len, "from")?, ve(to, len)).map_err(error)
    })
}

/// Queues a copy to the host, whose bytes must be left alone until the stream has passed it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_ve_stream_read(
    stream: *const tfwire_ve_stream,
    to: *mut c_void,
    from: *const c_void,
    len: usize,
) -> tfwire_status {
    // SAFETY: the caller passes a handle or null, and lends its memory as above.
    guard(|| unsafe { borrow(stream, "stream")?.0.copy(ve(from, len), host(to, len, "to")?).map_err(error) })
}

/// Queues a copy between two ranges of the VE's memory that do not overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_ve_stream_copy(
    stream: *const tfwire_ve_stream,
    to: *mut c_void,
    from: *const c_void,
    len: usize,
) -> tfwire_status {
    // SAFETY: the caller passes a handle or null, and no memory of the host's is involved.
    guard(|| unsafe { borrow(stream, "stream")?.0.copy(ve(from, len), ve(to, len)).map_err(error) })
}

/// Queues filling `len` bytes of the VE's memory with the four of `pattern`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_ve_stream_fill(
    stream: *const tfwire_ve_stream,
    to: *mut c_void,
    pattern: u32,
    len: usize,
) -> tfwire_status {
    // SAFETY: the caller passes a handle, or null.
    guard(|| unsafe { borrow(stream, "stream")? }.0.fill(ve(to, len), pattern.to_le_bytes()).map_err(error))
}

/// Queues a call of `callback` with `context`. It may wait, but not for its own stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_ve_stream_then(
    stream: *const tfwire_ve_stream,
    callback: Option<unsafe extern "C" fn(context: *mut c_void)>,
    context: *mut c_void,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a handle, or null.
        let stream = unsafe { borrow(stream, "stream")? };
        let (callback, context) = (callback.ok_or_else(|| null("callback"))?, Context::new(context));
        // SAFETY: the caller gave both for this call.
        stream.0.then(move || unsafe { callback(context.get()) });
        Ok(())
    })
}

/// Has what `stream` queues from now on wait for all that `other` has queued so far.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_ve_stream_follow(
    stream: *const tfwire_ve_stream,
    other: *const tfwire_ve_stream,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes handles, or null.
        let (stream, other) = unsafe { (borrow(stream, "stream")?, borrow(other, "other")?) };
        stream.0.wait_for(other.0.record());
        Ok(())
    })
}

/// Has what `stream` queues from now on wait for `event`, as it is recorded now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_ve_stream_wait_for(
    stream: *const tfwire_ve_stream,
    event: *const tfwire_ve_event,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes handles, or null.
        let (stream, event) = unsafe { (borrow(stream, "stream")?, borrow(event, "event")?) };
        stream.0.wait_for(event.0.lock().clone());
        Ok(())
    })
}

/// Waits for all that `stream` has queued, or every stream if it is null. It ends as `tfwire_ve_status`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_ve_synchronize(stream: *const tfwire_ve_stream) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a handle, or null.
        match unsafe { stream.as_ref() } {
            Some(stream) => stream.0.record().wait(),
            None => Stream::wait_for_all(),
        }
        device()?.status().map_err(error)
    })
}

/// Makes an event.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_ve_event_new(event: *mut *mut tfwire_ve_event) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a place for the result, or null.
        unsafe { output(event, "event")? }.write(into_handle(tfwire_ve_event(Mutex::default())));
        Ok(())
    })
}

/// Frees an event. Streams that wait for it still do. Null is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_ve_event_free(event: *mut tfwire_ve_event) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(event) }
}

/// Moves `event` to the end of what `stream` has queued so far.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_ve_event_record(
    event: *mut tfwire_ve_event,
    stream: *const tfwire_ve_stream,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes handles, or null.
        let (event, stream) = unsafe { (borrow(event, "event")?, borrow(stream, "stream")?) };
        *event.0.lock() = stream.0.record();
        Ok(())
    })
}

/// Gives whether its stream has reached `event`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_ve_event_is_reached(
    event: *const tfwire_ve_event,
    is_reached: *mut bool,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a handle and a place for the result, or null.
        let (event, out) = unsafe { (borrow(event, "event")?, output(is_reached, "is_reached")?) };
        out.write(event.0.lock().is_reached());
        Ok(())
    })
}

/// Waits until its stream has reached `event`. It ends as `tfwire_ve_status`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_ve_event_wait(event: *const tfwire_ve_event) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a handle, or null.
        let recorded = unsafe { borrow(event, "event")? }.0.lock().clone();
        recorded.wait();
        device()?.status().map_err(error)
    })
}

fn device() -> Result<&'static Device> {
    Device::get().ok_or_else(|| Code::FailedPrecondition.because("the Vector Engine has not been opened"))
}

fn host(data: *const c_void, len: usize, name: &str) -> Result<Segment> {
    tfwire_bytes { data, len }.check(name).map(|()| Segment::host(data.cast_mut().cast(), len))
}

fn ve(data: *const c_void, len: usize) -> Segment {
    Segment { data: ptr::without_provenance_mut(data.addr()), len, kind: MemoryKind::Ve }
}

/// A broken card is not `Unavailable`, which TensorFlow would take for a lost peer and try again.
fn error(error: api::Error) -> Error {
    let code = match error.kind {
        ErrorKind::Unusable | ErrorKind::Unreachable => Code::FailedPrecondition,
        ErrorKind::Refused => Code::InvalidArgument,
        ErrorKind::Broken => Code::Internal,
    };
    code.because(error.message)
}
