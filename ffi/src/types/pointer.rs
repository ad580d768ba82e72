//! C's pointers, checked as far as they can be. Each error names the argument.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::slice;

use tfwire::{Code, Error, Result};

/// A run of bytes with no terminator.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct tfwire_bytes {
    /// May be null if `len` is zero.
    pub data: *const c_void,
    /// The length.
    pub len: usize,
}

impl tfwire_bytes {
    pub(crate) fn lend(bytes: &[u8]) -> Self {
        Self { data: bytes.as_ptr().cast(), len: bytes.len() }
    }

    /// # Safety
    /// Unless it is null, `data` points to `len` bytes that last for `'a`.
    pub(crate) unsafe fn get<'a>(self, name: &str) -> Result<&'a [u8]> {
        // SAFETY: by the caller.
        unsafe { array(self.data.cast(), self.len, name) }
    }

    pub(crate) fn check(self, name: &str) -> Result<()> {
        match isize::try_from(self.len) {
            Ok(1..) if self.data.is_null() => Err(null(name)),
            Ok(_) => Ok(()),
            Err(_) => Err(Code::InvalidArgument.because(format!("{name} cannot have {} bytes", self.len))),
        }
    }
}

/// A caller's own pointer, which it has agreed to get back on another thread.
#[derive(Clone, Copy)]
pub(crate) struct Context(*mut c_void);

// SAFETY: it is only handed back.
unsafe impl Send for Context {}
// SAFETY: likewise.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn new(pointer: *mut c_void) -> Self {
        Self(pointer)
    }

    pub(crate) fn get(self) -> *mut c_void {
        self.0
    }
}

pub(crate) fn null(name: &str) -> Error {
    Code::InvalidArgument.because(format!("{name} is null"))
}

pub(crate) fn into_handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// # Safety
/// `handle` is null, or from [`into_handle`] and not freed during `'a`.
pub(crate) unsafe fn borrow<'a, T>(handle: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: by the caller.
    unsafe { handle.as_ref() }.ok_or_else(|| null(name))
}

/// # Safety
/// `handle` is null, or from [`into_handle`] and not used again.
pub(crate) unsafe fn take<T>(handle: *mut T, name: &str) -> Result<T> {
    // SAFETY: by the caller.
    (!handle.is_null()).then(|| *unsafe { Box::from_raw(handle) }).ok_or_else(|| null(name))
}

/// The body of a `_free` function. Null is allowed.
///
/// # Safety
/// As for [`take`].
pub(crate) unsafe fn free<T>(handle: *mut T) {
    if !handle.is_null() {
        // SAFETY: by the caller.
        super::guard(|| unsafe { take(handle, "the handle") }.map(drop));
    }
}

/// # Safety
/// `pointer` is null, or a place for a `T` during `'a`.
pub(crate) unsafe fn output<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: by the caller.
    unsafe { pointer.cast::<MaybeUninit<T>>().as_mut() }.ok_or_else(|| null(name))
}

/// # Safety
/// `first` is null, or points to `len` elements that last for `'a`.
pub(crate) unsafe fn array<'a, T>(first: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    tfwire_bytes { data: first.cast(), len: len.saturating_mul(size_of::<T>()) }.check(name)?;
    // SAFETY: by the caller and the check.
    Ok(if len == 0 { &[] } else { unsafe { slice::from_raw_parts(first, len) } })
}

/// # Safety
/// `pointer` is null, or a C string that lasts for `'a`.
pub(crate) unsafe fn optional_text<'a>(pointer: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: by the caller.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_str());
    text.transpose().map_err(|_| Code::InvalidArgument.because(format!("{name} is not UTF-8")))
}

/// # Safety
/// As for [`optional_text`].
pub(crate) unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: by the caller.
    unsafe { optional_text(pointer, name) }?.ok_or_else(|| null(name))
}
