//! Keeps a panic in a transport, or in the application's code, from ending one of tfwire's threads.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Code, Error};

/// What `action` returns, or nothing if it panics.
pub(crate) fn contain<T>(action: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(action)).ok()
}

/// The failure of a connection after a panic.
pub(crate) fn panicked() -> Error {
    Code::Internal.because("tfwire or its transport panicked")
}

/// The application's value, whose destructor cannot unwind.
///
/// Catching further out would not do: the second of two that panic in one queue aborts the process.
pub(crate) struct Contained<T>(Option<T>);

impl<T> Contained<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for Contained<T> {
    fn as_ref(&self) -> &[u8] {
        self.0.as_ref().map_or(&[], T::as_ref)
    }
}

impl<T> Drop for Contained<T> {
    fn drop(&mut self) {
        contain(|| self.0 = None);
    }
}
