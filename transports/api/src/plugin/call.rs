//! How values, errors and panics cross the table, in either direction.

use std::ffi::c_void;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Wake;
use std::time::Duration;

use super::table::{Bytes, Closure, RawWait, Sink, Status};
use super::unchecked::{Unchecked, borrow, borrow_mut};
use crate::{Error, ErrorKind, Result, Wait};

impl Bytes {
    pub(super) fn lend(bytes: &(impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { data: bytes.as_ref().as_ptr(), len: bytes.as_ref().len() }
    }

    /// # Safety
    /// The call that was lent these bytes has not returned.
    pub(super) unsafe fn to_text(self, name: &str) -> Result<String> {
        // SAFETY: by the caller.
        Ok(String::from_utf8_lossy(unsafe { self.get(name) }?).into_owned())
    }
}

impl Sink {
    /// # Safety
    /// The call that was given this sink has not returned.
    pub(super) unsafe fn put(self, bytes: &(impl AsRef<[u8]> + ?Sized)) {
        // SAFETY: by the caller.
        unsafe { (self.write)(self.context, Bytes::lend(bytes)) }
    }
}

/// Runs `call` with a sink, and returns what was written to it too.
pub(super) fn collect<T>(call: impl FnOnce(Sink) -> T) -> (T, Result<Vec<u8>>) {
    unsafe extern "C" fn append(context: *mut c_void, bytes: Bytes) {
        contain("write", || {
            // SAFETY: the context is `written` below, which outlives the call, and the bytes are lent.
            let (written, bytes) = unsafe {
                (borrow_mut::<Result<Vec<u8>>>(context.cast(), "`context`")?, bytes.get("`bytes`"))
            };
            match (written.as_mut(), bytes) {
                (Ok(written), Ok(bytes)) => written.extend_from_slice(bytes),
                (Ok(_), Err(error)) => *written = Err(error),
                (Err(_), _) => {}
            }
            Ok(())
        });
    }
    let mut written = Ok(Vec::new());
    let value = call(Sink { context: (&raw mut written).cast(), write: append });
    (value, written)
}

/// The text that `call` writes to its sink.
pub(super) fn text(call: impl FnOnce(Sink)) -> Result<String> {
    Ok(String::from_utf8_lossy(&collect(call).1?).into_owned())
}

/// Calls a function of the other side that can fail, and turns its status and message into a result.
pub(super) fn checked(call: impl FnOnce(Sink) -> Status) -> Result<()> {
    let (status, message) = collect(call);
    decode(status, message)
}

/// If the message could not be read, the error says that in its place.
pub(super) fn decode(status: Status, message: Result<impl AsRef<[u8]>>) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    let message = match message {
        Ok(bytes) => String::from_utf8_lossy(bytes.as_ref()).into_owned(),
        Err(error) => error.message,
    };
    Err(match status {
        1 => ErrorKind::Unusable.because(message),
        2 => ErrorKind::Unreachable.because(message),
        3 => ErrorKind::Refused.because(message),
        4 => ErrorKind::Broken.because(message),
        _ => ErrorKind::Broken.because(format!("{message} (no status has the number {status})")),
    })
}

/// Runs the body of a function that can fail, and turns its result into a status and a message. A panic
/// becomes an error.
///
/// # Safety
/// `error` was given to the call in progress.
pub(super) unsafe fn report(error: Unchecked<Sink>, body: impl FnOnce() -> Result<()>) -> Status {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(ErrorKind::Broken.because(format!("panicked: {}", text.unwrap_or("no message"))))
    });
    let Err(Error { kind, message }) = outcome else { return 0 };
    match error.get() {
        // SAFETY: by the caller.
        Ok(error) => unsafe { error.put(&message) },
        Err(problem) => print(&format!("{message}; this cannot be returned, since {problem}")),
    }
    kind as Status
}

/// Runs the body of the function `entry`, which cannot fail. A panic or a bad argument is printed, and gives
/// the default.
pub(super) fn contain<T: Default>(entry: &str, body: impl FnOnce() -> Result<T>) -> T {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(value)) => return value,
        Ok(Err(error)) => print(&format!("a call of `{entry}` in a plug-in's tables is ignored: {error}")),
        // The panic hook has printed it.
        Err(_) => {}
    }
    T::default()
}

/// For when there is no log. `eprintln!` would panic if stderr is closed.
fn print(message: &str) {
    let _ = writeln!(io::stderr(), "tfwire: {message}");
}

/// Boxes a value for the other side, which ends it with [`free`].
pub(super) fn into_handle<T>(value: T) -> *mut c_void {
    Box::into_raw(Box::new(value)).cast()
}

/// # Safety
/// `handle` came from [`into_handle`] for this `T`, and is not used again.
pub(super) unsafe extern "C" fn free<T>(handle: *mut c_void) {
    contain("free", || {
        if !handle.is_null() {
            // SAFETY: by the caller.
            drop(unsafe { Box::from_raw(handle.cast::<T>()) });
        }
        Ok(())
    });
}

impl Closure {
    pub(super) fn new<F: Fn() + Send + Sync + 'static>(function: F) -> Self {
        unsafe extern "C" fn call<F: Fn()>(context: *mut c_void) {
            contain("call", || {
                // SAFETY: the context is the `F` boxed below, and is not released yet.
                let function = unsafe { borrow::<F>(context.cast(), "`context`") }?;
                function();
                Ok(())
            });
        }
        Self { context: into_handle(function), call: call::<F>, release: free::<F> }
    }
}

/// A [`Closure`] that the other side has handed over.
pub(super) struct ForeignClosure(Closure);

// SAFETY: the ABI lets any thread use a closure.
unsafe impl Send for ForeignClosure {}
// SAFETY: as for `Send`.
unsafe impl Sync for ForeignClosure {}

impl ForeignClosure {
    /// # Safety
    /// `closure` keeps the promises of its type.
    pub(super) unsafe fn new(closure: Closure) -> Self {
        Self(closure)
    }

    pub(super) fn call(&self) {
        // SAFETY: only `drop` releases the context.
        unsafe { (self.0.call)(self.0.context) }
    }
}

impl Drop for ForeignClosure {
    fn drop(&mut self) {
        // SAFETY: this is the one release.
        unsafe { (self.0.release)(self.0.context) }
    }
}

impl Wake for ForeignClosure {
    fn wake(self: Arc<Self>) {
        self.call();
    }
}

impl From<Wait> for RawWait {
    fn from(wait: Wait) -> Self {
        let timeout = |timeout_us| Self { fd: -1, readable: false, writable: false, timeout_us };
        match wait {
            Wait::Ready => timeout(0),
            Wait::Waker => timeout(-1),
            Wait::Descriptor { fd, readable, writable } => Self { fd, readable, writable, timeout_us: -1 },
            Wait::Interval(interval) => timeout(interval.as_micros().try_into().unwrap_or(i64::MAX)),
        }
    }
}

impl From<RawWait> for Wait {
    fn from(RawWait { fd, readable, writable, timeout_us }: RawWait) -> Self {
        match (fd, timeout_us) {
            (0.., _) => Self::Descriptor { fd, readable, writable },
            (_, 0) => Self::Ready,
            (_, ..0) => Self::Waker,
            (_, 1..) => Self::Interval(Duration::from_micros(timeout_us.unsigned_abs())),
        }
    }
}
