//! Waiting for collectives without the GIL, and with Python's signal handlers running.

use std::ffi::c_void;
use std::ptr;

use pyo3::prelude::*;

use crate::abi::{self, GpuOutput, Handle, Memory};
use crate::group::Group;
use crate::outcome::Outcome;

/// How often signal handlers get their turn, in microseconds.
const SIGNAL_CHECKS: u64 = 50_000;
/// How long a collective may take to be withdrawn, or to finish, once a handler has raised.
const CANCEL_TIMEOUT: u64 = 2_000_000;

/// Collectives that have completed.
pub(crate) struct Request<'a> {
    group: &'a Group,
    handle: Handle,
}

/// Where results go.
#[derive(Clone, Copy)]
pub(crate) enum Outputs {
    Host(*const Memory),
    /// With the stream.
    Gpu(*const GpuOutput, *mut c_void),
}

/// Pointers that the thread takes along while it does not hold the GIL.
struct Submission(*const abi::Collective, Outputs);

// SAFETY: they stay on their thread, and lead to no Python object.
unsafe impl Send for Submission {}

impl<'a> Request<'a> {
    /// # Safety
    /// `outputs` is null or has an entry for each collective, and all memory outlives this call.
    pub(crate) unsafe fn run(
        py: Python<'_>,
        group: &'a Group,
        collectives: &[abi::Collective],
        outputs: Outputs,
    ) -> PyResult<Self> {
        let (submission, count) = (Submission(collectives.as_ptr(), outputs), collectives.len());
        let mut request = Self { group, handle: Handle::NULL };
        let status = py.detach(|| {
            // As a whole, since its fields alone are not `Send`.
            let submission = submission;
            let Submission(collectives, outputs) = submission;
            let (library, handle) = (group.library, &mut request.handle);
            // SAFETY: by the caller. Dropping the request waits until its memory is let go.
            unsafe {
                match outputs {
                    Outputs::Host(outputs) => (library.group_submit)(
                        group.handle,
                        collectives,
                        outputs,
                        count,
                        SIGNAL_CHECKS,
                        handle,
                    ),
                    Outputs::Gpu(outputs, stream) => (library.group_submit_on_gpu)(
                        group.handle,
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
                py.detach(|| request.withdraw());
                return Err(interruption);
            }
            py.detach(|| request.wait(SIGNAL_CHECKS));
        }
        Ok(request)
    }

    /// Raises a collective's error, if it has one.
    pub(crate) fn check(&self, py: Python<'_>, index: usize) -> PyResult<()> {
        // SAFETY: the handle is live, and no outcome is asked for.
        let status = unsafe { (self.group.library.group_request_take)(self.handle, index, ptr::null_mut()) };
        self.group.check(py, status)
    }

    pub(crate) fn take(&self, py: Python<'_>, index: usize) -> PyResult<Outcome> {
        let (library, mut outcome) = (self.group.library, ptr::null());
        // SAFETY: the handle is live. After a success the outcome is valid until the next call on it.
        unsafe {
            self.group.check(py, (library.group_request_take)(self.handle, index, &mut outcome))?;
            Ok(Outcome::new(library, &*outcome))
        }
    }

    fn is_complete(&self) -> bool {
        // SAFETY: the handle is live.
        unsafe { (self.group.library.group_request_test)(self.handle) }
    }

    fn wait(&self, timeout_us: u64) {
        // SAFETY: the handle is live.
        unsafe { (self.group.library.group_request_wait)(self.handle, timeout_us) };
    }

    /// The arrays are about to be the caller's again, so what cannot be withdrawn must be ended with its group.
    fn withdraw(&self) {
        let library = self.group.library;
        // SAFETY: the handle is live.
        unsafe { (library.group_request_cancel)(self.handle) };
        self.wait(CANCEL_TIMEOUT);
        if !self.is_complete() {
            let cause = "a rank was interrupted in the middle of a collective";
            let cause = Memory { data: cause.as_ptr().cast_mut().cast(), len: cause.len() };
            // SAFETY: the handle is live, and the message is only read.
            unsafe { (library.group_abort)(self.group.handle, abi::CANCELLED, cause) };
            self.wait(abi::FOREVER);
        }
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is this object's own, or null.
        unsafe { (self.group.library.group_request_free)(self.handle) }
    }
}
