//! Owning wrappers of libibverbs' objects. Each keeps alive what it was made from.

mod completion;
mod device;
mod memory;
mod queue_pair;

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

pub(crate) use completion::{CompletionQueue, Done, Fault};
pub(crate) use device::{Device, Event, children_inherit_regions};
pub(crate) use memory::{Domain, Region, Rights};
pub(crate) use queue_pair::{QueuePair, Role, SETUP_TRIES, Work};

/// The result of a verb that returns an object, or null with `errno` set.
fn created<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// The result of a verb that returns an error number. Some drivers negate it, or give -1 and `errno`.
fn checked(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(status.abs())),
    }
}
