use std::ffi::CStr;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{fmt, io};

use arrayvec::ArrayVec;
use tfwire_verbs_sys::*;

use super::device::Device;
use super::status::{checked, created};

/// The most completions that one poll takes.
const BATCH: usize = 32;

/// The completion of a work request.
#[derive(Clone, Copy)]
pub(crate) struct WorkCompletion {
    /// As it was posted.
    pub tag: u64,
    /// After a failed request, its queue pair carries nothing more.
    pub status: Result<(), Fault>,
    /// Of a receive: the bytes that arrived.
    pub len: usize,
    /// Of a receive: the immediate data.
    pub immediate: u32,
}

/// Why a work request failed.
#[derive(Clone, Copy)]
pub(crate) struct Fault(ibv_wc_status::Type);

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: it returns a static string for any number.
        f.write_str(&unsafe { CStr::from_ptr(ibv_wc_status_str(self.0)) }.to_string_lossy())
    }
}

/// A completion queue, with a descriptor of its own to sleep on.
pub(crate) struct CompletionQueue {
    pub(super) handle: Arc<RawQueue>,
    /// What `arm` found, for the next `poll`.
    found: ArrayVec<WorkCompletion, BATCH>,
    is_armed: bool,
}

impl CompletionQueue {
    pub(crate) fn new(device: &Arc<Device>, capacity: u32) -> io::Result<Self> {
        let channel = CompletionChannel::new(device)?;
        // SAFETY: the context is open, and the channel is one of its own.
        let raw = created(unsafe {
            ibv_create_cq(device.context(), capacity as i32, ptr::null_mut(), channel.raw.as_ptr(), 0)
        })?;
        Ok(Self { handle: Arc::new(RawQueue { raw, channel }), found: ArrayVec::new(), is_armed: false })
    }

    /// Takes the oldest completions, without a system call.
    pub(crate) fn poll(&mut self) -> io::Result<ArrayVec<WorkCompletion, BATCH>> {
        if !self.found.is_empty() {
            return Ok(mem::take(&mut self.found));
        }
        let mut entries = [const { MaybeUninit::<ibv_wc>::zeroed() }; BATCH];
        // SAFETY: there is room for `BATCH` entries.
        let count =
            unsafe { ibv_poll_cq(self.handle.raw.as_ptr(), BATCH as i32, entries.as_mut_ptr().cast()) };
        let count =
            usize::try_from(count).map_err(|_| io::Error::other("the completion queue has failed"))?;
        let describe = |entry: &MaybeUninit<ibv_wc>| {
            // SAFETY: every field is an integer, the union's too, and none is uninitialised.
            let (entry, immediate) = unsafe {
                let entry = entry.assume_init_ref();
                (entry, u32::from_be(entry.__bindgen_anon_1.imm_data))
            };
            let status =
                if entry.status == ibv_wc_status::IBV_WC_SUCCESS { Ok(()) } else { Err(Fault(entry.status)) };
            WorkCompletion { tag: entry.wr_id, status, len: entry.byte_len as usize, immediate }
        };
        Ok(entries[..count].iter().map(describe).collect())
    }

    /// Makes the next completion signal the descriptor. Returns whether a completion is already there.
    pub(crate) fn arm(&mut self) -> io::Result<bool> {
        if !self.is_armed || self.handle.channel.take_event()? {
            // SAFETY: the queue is alive.
            checked(unsafe { ibv_req_notify_cq(self.handle.raw.as_ptr(), 0) })?;
            self.is_armed = true;
        }
        // What completed before the request raises no event.
        self.found = self.poll()?;
        Ok(!self.found.is_empty())
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.channel.as_fd()
    }
}

/// The queue itself, which its queue pairs keep alive.
pub(super) struct RawQueue {
    pub(super) raw: NonNull<ibv_cq>,
    channel: CompletionChannel,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for RawQueue {}
// SAFETY: as for `Send`.
unsafe impl Sync for RawQueue {}

impl Drop for RawQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs are gone. This waits for unacknowledged events, and there are none.
        unsafe { ibv_destroy_cq(self.raw.as_ptr()) };
    }
}

struct CompletionChannel {
    raw: NonNull<ibv_comp_channel>,
    _device: Arc<Device>,
}

impl CompletionChannel {
    fn new(device: &Arc<Device>) -> io::Result<Self> {
        // SAFETY: the context is open.
        let raw = created(unsafe { ibv_create_comp_channel(device.context()) })?;
        let channel = Self { raw, _device: device.clone() };
        rustix::io::ioctl_fionbio(&channel, true)?;
        Ok(channel)
    }

    /// Takes and acknowledges an event, if there is one.
    fn take_event(&self) -> io::Result<bool> {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive.
        match checked(unsafe { ibv_get_cq_event(self.raw.as_ptr(), &mut queue, &mut context) }) {
            // SAFETY: the event names the one queue on this channel, which is alive too.
            Ok(()) => unsafe { ibv_ack_cq_events(queue, 1) },
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its descriptor open until `drop`.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) }
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: its queue is gone.
        unsafe { ibv_destroy_comp_channel(self.raw.as_ptr()) };
    }
}
