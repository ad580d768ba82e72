//! Opens libtfwire. Its types and functions are in [`bindings`](crate::bindings).

use std::ffi::CStr;
use std::ptr;
use std::sync::OnceLock;

use pyo3::PyResult;
use pyo3::exceptions::PyImportError;

use crate::bindings::Library;

/// Python has already loaded the library by its path, so this name finds the same copy.
const SONAME: &str = concat!("libtfwire.so.", env!("CARGO_PKG_VERSION_MAJOR"));

/// A group, a request or a buffer.
pub(crate) struct Handle<T>(pub(crate) *mut T);

// SAFETY: libtfwire's handles may be used from any thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: likewise.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    pub(crate) const NULL: Self = Self(ptr::null_mut());

    /// A closure that used the field would capture only the pointer, which is not `Send`.
    pub(crate) fn get(&self) -> *mut T {
        self.0
    }

    /// Where a function of libtfwire stores a new handle.
    pub(crate) fn as_output(&mut self) -> *mut *mut T {
        &raw mut self.0
    }
}

impl Library {
    pub(crate) fn get() -> PyResult<&'static Self> {
        static LIBRARY: OnceLock<Result<Library, libloading::Error>> = OnceLock::new();
        // SAFETY: the library is loaded already, so none of its initialisers runs.
        let library = LIBRARY.get_or_init(|| unsafe { Library::new(SONAME) });
        library.as_ref().map_err(|error| PyImportError::new_err(error.to_string()))
    }

    /// Why the call that this thread has just made failed.
    pub(crate) fn error_message(&self) -> String {
        // SAFETY: it is a C string, and lasts until the thread's next call.
        unsafe { CStr::from_ptr(self.tfwire_last_error()) }.to_string_lossy().into_owned()
    }
}
