//! The UCP worker of one link, and the requests that run on it.

use std::ffi::c_void;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use tfwire_api::{Context as _, ErrorKind, Result};
use tfwire_ucx_sys::*;

use crate::context::{Context, check, error};

pub(crate) struct Worker {
    handle: ucp_worker_h,
    _context: Arc<Context>,
}

// SAFETY: it is made in serialized mode: any thread may use it, one at a time.
unsafe impl Send for Worker {}

impl Worker {
    /// `client_id` is what its connection requests carry.
    pub(crate) fn new(context: Arc<Context>, client_id: u64) -> Result<Self> {
        let params = ucp_worker_params_t {
            field_mask: (UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_CLIENT_ID).into(),
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
            client_id,
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the context is live, and the parameters match their mask.
        let created = unsafe { ucp_worker_create(context.handle(), &params, &mut handle) };
        check(created, ErrorKind::Unusable, "creating a UCX worker")?;
        Ok(Self { handle, _context: context })
    }

    pub(crate) fn handle(&self) -> ucp_worker_h {
        self.handle
    }

    /// A descriptor for the events of the armed worker. It may outlive the worker.
    pub(crate) fn events(&self) -> Result<OwnedFd> {
        const DOING: &str = "getting UCX's event descriptor";
        let mut fd = -1;
        // SAFETY: the worker is live.
        check(unsafe { ucp_worker_get_efd(self.handle, &mut fd) }, ErrorKind::Unusable, DOING)?;
        // SAFETY: the worker keeps it open.
        unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned().context(ErrorKind::Unusable, DOING)
    }

    /// Says whether anything moved.
    pub(crate) fn progress(&self) -> bool {
        // SAFETY: the worker is live, and not `Sync`.
        unsafe { ucp_worker_progress(self.handle) > 0 }
    }

    /// Receives and throws away the messages that no receive took: those with `tag`, or else all.
    pub(crate) fn discard_unexpected(&self, tag: Option<u64>) {
        let (tag, mask) = tag.map_or((0, 0), |tag| (tag, u64::MAX));
        let (remove, mut info) = (1, ucp_tag_recv_info_t::default());
        // SAFETY: the worker is live, and a receive of no bytes touches no memory.
        unsafe {
            while let Some(message) =
                NonNull::new(ucp_tag_probe_nb(self.handle, tag, mask, remove, &mut info))
            {
                let returned = ucp_tag_msg_recv_nbx(
                    self.handle,
                    ptr::null_mut(),
                    0,
                    message.as_ptr(),
                    &Default::default(),
                );
                drop(Request::new(returned, ErrorKind::Broken, "discarding"));
            }
        }
    }

    /// Returns whether the descriptor will signal the next event. If not, there is work already.
    pub(crate) fn arm(&self) -> Result<bool> {
        // SAFETY: as in `progress`.
        match unsafe { ucp_worker_arm(self.handle) } {
            UCS_ERR_BUSY => Ok(false),
            // Verbs raises no event for a completion that came before the arming, and UCX does not check for
            // one.
            status => {
                check(status, ErrorKind::Broken, "arming the UCX worker")?;
                let has_moved = self.progress();
                Ok(!has_moved)
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // SAFETY: its owner drops the requests first.
        unsafe { ucp_worker_destroy(self.handle) }
    }
}

/// An operation in flight. It is polled, and must be dropped before its worker.
pub(crate) struct Request(NonNull<c_void>);

// SAFETY: it moves between threads together with its worker.
unsafe impl Send for Request {}

impl Request {
    /// Reads what a `ucp_*_nbx` function returned. `None` says that it is done already.
    ///
    /// # Safety
    /// `returned` is such a value, and is not used again.
    pub(crate) unsafe fn new(
        returned: ucs_status_ptr_t,
        kind: ErrorKind,
        doing: &str,
    ) -> Result<Option<Self>> {
        let status = returned.addr() as isize;
        if (isize::from(UCS_ERR_LAST)..0).contains(&status) {
            return Err(error(status as ucs_status_t, kind, doing));
        }
        Ok(NonNull::new(returned).map(Self))
    }

    pub(crate) fn is_pending(&self) -> bool {
        self.status() == UCS_INPROGRESS
    }

    pub(crate) fn has_succeeded(&self) -> bool {
        self.status() == UCS_OK
    }

    /// Says whether it has succeeded, or why it has failed.
    pub(crate) fn poll(&self, kind: ErrorKind, doing: &str) -> Result<bool> {
        match self.status() {
            UCS_INPROGRESS => Ok(false),
            status => check(status, kind, doing).map(|()| true),
        }
    }

    /// The length of the message, once this receive has it.
    pub(crate) fn poll_receive(&self) -> Result<Option<usize>> {
        let mut info = ucp_tag_recv_info_t::default();
        // SAFETY: the request is live.
        match unsafe { ucp_tag_recv_request_test(self.0.as_ptr(), &mut info) } {
            UCS_INPROGRESS => Ok(None),
            status => check(status, ErrorKind::Broken, "receiving").map(|()| Some(info.length)),
        }
    }

    /// Ends a receive that no message has matched yet.
    pub(crate) fn cancel(&self, worker: &Worker) {
        // SAFETY: both are live.
        unsafe { ucp_request_cancel(worker.handle, self.0.as_ptr()) }
    }

    fn status(&self) -> ucs_status_t {
        // SAFETY: the request is live.
        unsafe { ucp_request_check_status(self.0.as_ptr()) }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // SAFETY: it is live; if it is still in flight, UCX frees it afterwards.
        unsafe { ucp_request_free(self.0.as_ptr()) }
    }
}
