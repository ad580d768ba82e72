//! Point-to-point calls, none of which blocks.

use std::mem::MaybeUninit;

use mpi::ffi;
use tfwire_api::{ErrorKind, Result, Segment};

use crate::runtime::{CallGuard, check};

/// MPI counts in 32 bits.
pub(crate) const MAX_LEN: usize = 1 << 30;

/// A communicator of two ranks, or of one that talks to itself. It is never freed.
#[derive(Clone, Copy)]
pub(crate) struct PairCommunicator {
    pub(crate) communicator: ffi::MPI_Comm,
    /// The peer's rank in the communicator.
    pub(crate) peer: i32,
}

// SAFETY: at `MPI_THREAD_MULTIPLE` any thread may use a communicator.
unsafe impl Send for PairCommunicator {}
// SAFETY: as for `Send`.
unsafe impl Sync for PairCommunicator {}

/// The messages of one tag between a pair.
#[derive(Clone, Copy)]
pub(crate) struct TaggedChannel {
    pub(crate) pair: PairCommunicator,
    pub(crate) tag: i32,
}

impl TaggedChannel {
    /// Starts a synchronous send, since an ordinary one may complete while MPI still has it queued.
    ///
    /// # Safety
    /// `from` is at most [`MAX_LEN`] long, and stays valid until the request is done.
    pub(crate) unsafe fn send(self, _: &CallGuard, from: Segment) -> Result<Request> {
        let Self { pair: PairCommunicator { communicator, peer }, tag } = self;
        // SAFETY: the caller's promise.
        Request::start("sending", |request| unsafe {
            ffi::MPI_Issend(
                from.data.cast(),
                from.len as _,
                ffi::RSMPI_UINT8_T,
                peer,
                tag,
                communicator,
                request,
            )
        })
    }

    /// The length of the next message, if it has begun to arrive. This also drives MPI on.
    pub(crate) fn probe(self, _: &CallGuard) -> Result<Option<usize>> {
        let Self { pair: PairCommunicator { communicator, peer }, tag } = self;
        let (mut status, mut found, mut len) = (MaybeUninit::uninit(), 0, 0);
        // SAFETY: the status is read only if a message was found, which fills it.
        unsafe {
            let code = ffi::MPI_Iprobe(peer, tag, communicator, &mut found, status.as_mut_ptr());
            check(code, ErrorKind::Broken, "probing")?;
            if found == 0 {
                return Ok(None);
            }
            check(
                ffi::MPI_Get_count(status.as_ptr(), ffi::RSMPI_UINT8_T, &mut len),
                ErrorKind::Broken,
                "probing",
            )?;
        }
        Ok(Some(len as usize))
    }

    /// Receives the message that was probed. Probing first means that nothing is ever truncated,
    /// which some MPIs report to the program's error handler, and that no receive needs cancelling.
    ///
    /// # Safety
    /// `into` is as long as the message, and stays valid until the request is done.
    pub(crate) unsafe fn receive(self, _: &CallGuard, into: Segment) -> Result<Request> {
        let Self { pair: PairCommunicator { communicator, peer }, tag } = self;
        // SAFETY: the caller's promise.
        Request::start("receiving", |request| unsafe {
            ffi::MPI_Irecv(
                into.data.cast(),
                into.len as _,
                ffi::RSMPI_UINT8_T,
                peer,
                tag,
                communicator,
                request,
            )
        })
    }
}

/// An operation in flight, perhaps on memory of its own.
pub(crate) struct Request {
    /// Gone once MPI is done.
    handle: Option<ffi::MPI_Request>,
    staging: Option<Vec<u8>>,
}

// SAFETY: at `MPI_THREAD_MULTIPLE` any one thread may test a request.
unsafe impl Send for Request {}

impl Request {
    fn start(doing: &str, call: impl FnOnce(*mut ffi::MPI_Request) -> i32) -> Result<Self> {
        let mut handle = MaybeUninit::uninit();
        check(call(handle.as_mut_ptr()), ErrorKind::Broken, doing)?;
        // SAFETY: a call that succeeds writes its request.
        Ok(Self { handle: Some(unsafe { handle.assume_init() }), staging: None })
    }

    pub(crate) fn send_staged(guard: &CallGuard, channel: TaggedChannel, bytes: Vec<u8>) -> Result<Self> {
        // SAFETY: the request holds the bytes until it is done.
        let request = unsafe { channel.send(guard, bytes.as_slice().into()) }?;
        Ok(request.holding(bytes))
    }

    /// Receives the next message, which was probed to be `len` long.
    pub(crate) fn receive_staged(guard: &CallGuard, channel: TaggedChannel, len: usize) -> Result<Self> {
        let mut bytes = vec![0; len];
        // SAFETY: as for a send.
        let request = unsafe { channel.receive(guard, bytes.as_mut_slice().into()) }?;
        Ok(request.holding(bytes))
    }

    fn holding(mut self, bytes: Vec<u8>) -> Self {
        self.staging = Some(bytes);
        self
    }

    /// Returns whether it is done. After a failure, the next call returns true.
    pub(crate) fn test(&mut self, _: &CallGuard) -> Result<bool> {
        let Some(handle) = &mut self.handle else { return Ok(true) };
        let mut done = 0;
        // SAFETY: the request is active.
        let code = unsafe { ffi::MPI_Test(handle, &mut done, ffi::RSMPI_STATUS_IGNORE) };
        // SAFETY: a constant of the library.
        if *handle == unsafe { ffi::RSMPI_REQUEST_NULL } {
            self.handle = None;
        }
        check(code, ErrorKind::Broken, "transferring").map(|()| self.handle.is_none())
    }

    /// Whether MPI is done with it, after success or failure.
    pub(crate) fn is_over(&mut self, guard: &CallGuard) -> bool {
        self.test(guard).unwrap_or(self.handle.is_none())
    }

    /// Whether MPI may still touch memory that is not the request's own.
    pub(crate) fn borrows(&self) -> bool {
        self.handle.is_some() && self.staging.is_none()
    }

    /// The request's own memory, once it is done.
    pub(crate) fn staged(&self) -> Option<&[u8]> {
        self.staging.as_deref().filter(|_| self.handle.is_none())
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if self.handle.is_some() {
            // MPI may use it to the end of the process.
            std::mem::forget(self.staging.take());
        }
    }
}
