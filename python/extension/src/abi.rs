//! The part of tfwire.h that is used here.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::OnceLock;

use libloading::Library;
use pyo3::PyResult;
use pyo3::exceptions::PyImportError;

/// Python has loaded it, by its path, and so this finds the same copy.
const SONAME: &str = concat!("libtfwire.so.", env!("CARGO_PKG_VERSION_MAJOR"));

pub(crate) type Status = u32;
pub(crate) const OK: Status = 0;
pub(crate) const CANCELLED: Status = 1;
pub(crate) const FOREVER: u64 = u64::MAX;

/// A `tfwire_bytes` or a `tfwire_output`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Memory {
    pub(crate) data: *mut c_void,
    pub(crate) len: usize,
}

#[repr(C)]
pub(crate) struct Collective {
    pub(crate) name: *const c_char,
    pub(crate) operation: *const c_char,
    pub(crate) reduction: *const c_char,
    pub(crate) arguments: *const i64,
    pub(crate) arguments_len: usize,
    pub(crate) dtype: *const c_char,
    pub(crate) shape: *const usize,
    pub(crate) shape_len: usize,
    pub(crate) data: Memory,
    pub(crate) is_blocking: bool,
    /// `release`, `done` and their contexts.
    pub(crate) callbacks: [*mut c_void; 4],
}

#[repr(C)]
pub(crate) struct GpuOutput {
    pub(crate) memory: Memory,
    /// `allocate` and its context.
    pub(crate) callback: [*mut c_void; 2],
}

pub(crate) const NO_CALLBACKS: [*mut c_void; 4] = [ptr::null_mut(); 4];

#[repr(C)]
pub(crate) struct Outcome {
    status: Status,
    message: Memory,
    pub(crate) result: Memory,
    pub(crate) buffer: Handle,
    pub(crate) shape: *const usize,
    pub(crate) shape_len: usize,
    pub(crate) counts: *const usize,
    pub(crate) counts_len: usize,
}

#[repr(C)]
pub(crate) struct Exchange {
    pub(crate) group: Handle,
    pub(crate) name: *const c_char,
    pub(crate) is_blocking: bool,
    pub(crate) is_cancelled: unsafe extern "C" fn(*mut c_void) -> bool,
    pub(crate) context: *mut c_void,
}

/// A group, a request or a buffer.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Handle(*mut c_void);

// SAFETY: libtfwire's handles may be used from any thread.
unsafe impl Send for Handle {}
// SAFETY: likewise.
unsafe impl Sync for Handle {}

impl Handle {
    pub(crate) const NULL: Self = Self(ptr::null_mut());
}

macro_rules! functions {
    ($($name:ident: fn($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// Each is the function of that name with `tfwire_` in front.
        pub(crate) struct Functions {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        fn find_functions() -> Result<Functions, libloading::Error> {
            // SAFETY: the library is loaded already and stays so, and the types are those of its header.
            unsafe {
                let library = Box::leak(Box::new(Library::new(SONAME)?));
                Ok(Functions { $($name: *library.get(concat!("tfwire_", stringify!($name)).as_bytes())?,)* })
            }
        }
    };
}

functions! {
    last_error: fn() -> *const c_char;
    buffer_free: fn(Handle);
    world_group: fn(*const usize, usize, *mut Handle) -> Status;
    group_abort: fn(Handle, Status, Memory) -> Status;
    group_compare: fn(*const Exchange, *const c_char, *const c_char, *const c_char) -> Status;
    group_free: fn(Handle);
    group_submit: fn(Handle, *const Collective, *const Memory, usize, u64, *mut Handle) -> Status;
    group_submit_on_gpu:
        fn(Handle, *const Collective, *const GpuOutput, usize, *mut c_void, u64, *mut Handle) -> Status;
    group_request_test: fn(Handle) -> bool;
    group_request_wait: fn(Handle, u64) -> Status;
    group_request_cancel: fn(Handle) -> Status;
    group_request_take: fn(Handle, usize, *mut *const Outcome) -> Status;
    group_request_free: fn(Handle);
}

impl Functions {
    pub(crate) fn get() -> PyResult<&'static Self> {
        static FUNCTIONS: OnceLock<Result<Functions, libloading::Error>> = OnceLock::new();
        FUNCTIONS.get_or_init(find_functions).as_ref().map_err(|it| PyImportError::new_err(it.to_string()))
    }

    /// Why the call that this thread has just made failed.
    pub(crate) fn error_message(&self) -> String {
        // SAFETY: it is a C string, and lasts until the thread's next call.
        unsafe { CStr::from_ptr((self.last_error)()) }.to_string_lossy().into_owned()
    }
}
