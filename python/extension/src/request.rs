//! Waiting for collectives without the GIL, and with Python's signal handlers running.

use std::ffi::c_void;
use std::ptr;

use pyo3::prelude::*;

use crate::abi::Handle;
use crate::bindings::{
    TFWIRE_CANCELLED, tfwire_bytes, tfwire_collective, tfwire_gpu_output, tfwire_group_request, tfwire_output,
};
use crate::group::Group;
use crate::outcome::Outcome;

/// How often Python's signal handlers are run during a wait.
const SIGNAL_INTERVAL_US: u64 = 50_000;
/// How long a collective may take to be cancelled, or to finish, once a handler has raised.
const CANCEL_TIMEOUT_US: u64 = 2_000_000;

/// Collectives that have completed.
pub(crate) struct Request<'a> {
    group: &'a Group,
    handle: Handle<tfwire_group_request>,
}

/// Where results go.
#[derive(Clone, Copy)]
pub(crate) enum Outputs {
    Host(*const tfwire_output),
    /// With the stream.
    Gpu(*const tfwire_gpu_output, *mut c_void),
}

/// Pointers that the thread takes along while it does not hold the GIL.
struct Submission(*const tfwire_collective, Outputs);

// SAFETY: they stay on their thread, and lead to no Python object.
unsafe impl Send for Submission {}

impl<'a> Request<'a> {
    /// # Safety
    /// `outputs` is null or has an entry for each collective, and all memory outlives this call.
    pub(crate) unsafe fn run(
        py: Python<'_>,
        group: &'a Group,
        collectives: &[tfwire_collective],
        outputs: Outputs,
    ) -> PyResult<Self> {
        let (submission, count) = (Submission(collectives.as_ptr(), outputs), collectives.len());
        let mut request = Self { group, handle: Handle::NULL };
        let status = py.detach(|| {
            // As a whole, since its fields alone are not `Send`.
            let submission = submission;
            let Submission(collectives, outputs) = submission;
            let (library, handle) = (group.library, request.handle.as_output());
            // SAFETY: by the caller. Dropping the request waits until its memory is let go.
            unsafe {
                match outputs {
                    Outputs::Host(outputs) => library.tfwire_group_submit(
                        group.handle.get(),
                        collectives,
                        outputs,
                        count,
                        SIGNAL_INTERVAL_US,
                        handle,
                    ),
                    Outputs::Gpu(outputs, stream) => library.tfwire_group_submit_on_gpu(
                        group.handle.get(),
                        collectives,
                        outputs,
                        count,
                        stream,
                        0,
                        handle,
                    ),
                }
            }
        });
        group.check_start(py, status)?;
        while !request.is_complete() {
            if let Err(interruption) = py.check_signals() {
                py.detach(|| request.cancel());
                return Err(interruption);
            }
            py.detach(|| request.wait(SIGNAL_INTERVAL_US));
        }
        Ok(request)
    }

    /// Raises a collective's error, if it has one.
    pub(crate) fn check(&self, py: Python<'_>, index: usize) -> PyResult<()> {
        // SAFETY: the handle is live, and no outcome is asked for.
        let status = unsafe {
            self.group.library.tfwire_group_request_take(self.handle.get(), index, ptr::null_mut())
        };
        self.group.check(py, status)
    }

    pub(crate) fn take(&self, py: Python<'_>, index: usize) -> PyResult<Outcome> {
        let (library, mut outcome) = (self.group.library, ptr::null());
        // SAFETY: the handle is live. After a success the outcome is valid until the next call on it.
        unsafe {
            self.group
                .check(py, library.tfwire_group_request_take(self.handle.get(), index, &mut outcome))?;
            Ok(Outcome::new(library, &*outcome))
        }
    }

    fn is_complete(&self) -> bool {
        // SAFETY: the handle is live.
        unsafe { self.group.library.tfwire_group_request_test(self.handle.get()) }
    }

    fn wait(&self, timeout_us: u64) {
        // SAFETY: the handle is live.
        unsafe { self.group.library.tfwire_group_request_wait(self.handle.get(), timeout_us) };
    }

    /// The caller may free its arrays next. So if a collective cannot be cancelled, its group is aborted.
    fn cancel(&self) {
        let library = self.group.library;
        // SAFETY: the handle is live.
        unsafe { library.tfwire_group_request_cancel(self.handle.get()) };
        self.wait(CANCEL_TIMEOUT_US);
        if !self.is_complete() {
            let cause = "a rank was interrupted in the middle of a collective";
            let cause = tfwire_bytes { data: cause.as_ptr().cast(), len: cause.len() };
            // SAFETY: the handle is live, and the message is only read.
            unsafe { library.tfwire_group_abort(self.group.handle.get(), TFWIRE_CANCELLED, cause) };
            self.wait(u64::MAX);
        }
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is this object's own, or null.
        unsafe { self.group.library.tfwire_group_request_free(self.handle.get()) }
    }
}
