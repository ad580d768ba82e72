//! The two ways in which verbs report failure.

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

/// The result of a verb that returns an object, or null with `errno` set.
pub(super) fn created<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// The result of a verb that returns an error number. Some drivers negate it, or give -1 and `errno`.
pub(super) fn checked(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(status.abs())),
    }
}
