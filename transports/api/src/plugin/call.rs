//! How values, errors and panics cross the table, in either direction.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice;
use std::sync::Arc;
use std::task::Wake;
use std::time::Duration;

use super::table::{ABI_VERSION, Bytes, Closure, Header, RawWait, Sink, Status};
use crate::{Error, ErrorKind, Result, Wait};

impl Header {
    pub(super) const fn of<Table>() -> Self {
        Self { version: ABI_VERSION, size: size_of::<Table>() as u32 }
    }

    /// Checks that the rest of a `Table` can be read behind this header.
    pub(super) fn check<Table>(self, whose: &str) -> Result<()> {
        let (Self { version, size }, needed) = (self, size_of::<Table>());
        let problem = if version != ABI_VERSION {
            format!("has plug-in ABI version {version}, not {ABI_VERSION}")
        } else if (size as usize) < needed {
            format!("has a table of {size} bytes, not {needed}")
        } else {
            return Ok(());
        };
        Err(ErrorKind::Unusable.because(format!("{whose} {problem}; build both from one release of tfwire")))
    }
}

impl Bytes {
    pub(super) fn lend(bytes: &(impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { data: bytes.as_ref().as_ptr(), len: bytes.as_ref().len() }
    }

    /// # Safety
    /// The call that was lent these bytes lasts for `'a`.
    pub(super) unsafe fn get<'a>(self) -> &'a [u8] {
        // SAFETY: by the caller; only an empty run may have a null pointer.
        if self.len == 0 { &[] } else { unsafe { slice::from_raw_parts(self.data, self.len) } }
    }

    /// # Safety
    /// The call that was lent these bytes has not returned.
    pub(super) unsafe fn to_text(self) -> String {
        // SAFETY: by the caller.
        String::from_utf8_lossy(unsafe { self.get() }).into_owned()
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
pub(super) fn collect<T>(call: impl FnOnce(Sink) -> T) -> (T, Vec<u8>) {
    unsafe extern "C" fn append(context: *mut c_void, bytes: Bytes) {
        // SAFETY: the context is `written` below, which outlives the call.
        unsafe { (*context.cast::<Vec<u8>>()).extend_from_slice(bytes.get()) }
    }
    let mut written = Vec::new();
    let value = call(Sink { context: (&raw mut written).cast(), write: append });
    (value, written)
}

/// The text that `call` writes to its sink.
pub(super) fn text(call: impl FnOnce(Sink)) -> String {
    String::from_utf8_lossy(&collect(call).1).into_owned()
}

/// The caller's half of a function that can fail.
pub(super) fn checked(call: impl FnOnce(Sink) -> Status) -> Result<()> {
    let (status, message) = collect(call);
    decode(status, &message)
}

pub(super) fn decode(status: Status, message: &[u8]) -> Result<()> {
    let kind = match status {
        0 => return Ok(()),
        1 => ErrorKind::Unusable,
        2 => ErrorKind::Unreachable,
        3 => ErrorKind::Refused,
        _ => ErrorKind::Broken,
    };
    Err(kind.because(String::from_utf8_lossy(message)))
}

/// The callee's half of a function that can fail. A panic becomes an error.
///
/// # Safety
/// `error` was given to the call in progress.
pub(super) unsafe fn report(error: Sink, body: impl FnOnce() -> Result<()>) -> Status {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(ErrorKind::Broken.because(format!("panicked: {}", text.unwrap_or("no message"))))
    });
    let Err(Error { kind, message }) = outcome else { return 0 };
    // SAFETY: by the caller.
    unsafe { error.put(&message) };
    kind as Status
}

/// The callee's half of a function that cannot fail. A panic, already printed, gives the default.
pub(super) fn contain<T: Default>(body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_default()
}

/// Boxes a value for the other side, which ends it with [`free`].
pub(super) fn into_handle<T>(value: T) -> *mut c_void {
    Box::into_raw(Box::new(value)).cast()
}

/// # Safety
/// `handle` came from [`into_handle`] for this `T`, and is not used again.
pub(super) unsafe extern "C" fn free<T>(handle: *mut c_void) {
    // SAFETY: by the caller.
    contain(|| drop(unsafe { Box::from_raw(handle.cast::<T>()) }));
}

impl Closure {
    pub(super) fn new<F: Fn() + Send + Sync + 'static>(function: F) -> Self {
        unsafe extern "C" fn call<F: Fn()>(context: *mut c_void) {
            // SAFETY: the context is the `F` boxed below, and is not released yet.
            contain(unsafe { &*context.cast::<F>() });
        }
        Self { context: into_handle(function), call: call::<F>, release: free::<F> }
    }
}

/// A [`Closure`] that the other side has handed over.
pub(super) struct Foreign(Closure);

// SAFETY: the ABI lets any thread use a closure.
unsafe impl Send for Foreign {}
// SAFETY: as for `Send`.
unsafe impl Sync for Foreign {}

impl Foreign {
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

impl Drop for Foreign {
    fn drop(&mut self) {
        // SAFETY: this is the one release.
        unsafe { (self.0.release)(self.0.context) }
    }
}

impl Wake for Foreign {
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
