//! Sends frames from the caller's memory, and learns when ZeroMQ's I/O thread has released them.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::task::Waker;

use tfwire_api::Segment;
use zmq::Socket;

/// Counts the frames of one socket that ZeroMQ has released. While it is connected, it releases them in the
/// order of sending, each once it is written.
pub(crate) struct ZeroCopySender {
    sent: u64,
    releases: Arc<Releases>,
}

struct Releases {
    count: AtomicU64,
    is_awaited: AtomicBool,
    waker: Waker,
}

impl ZeroCopySender {
    pub(crate) fn new(waker: Waker) -> Self {
        Self { sent: 0, releases: Arc::new(Releases { count: 0.into(), is_awaited: false.into(), waker }) }
    }

    pub(crate) fn sent(&self) -> u64 {
        self.sent
    }

    pub(crate) fn released(&self) -> u64 {
        self.releases.count.load(SeqCst)
    }

    /// Makes the next release wake the core. Read [`released`](Self::released) after this.
    pub(crate) fn wake_on_release(&self) {
        self.releases.is_awaited.store(true, SeqCst);
    }

    /// Sends `frame` without copying it.
    ///
    /// # Safety
    /// It stays valid until it has been released.
    pub(crate) unsafe fn send(
        &mut self,
        socket: &mut Socket,
        frame: Segment,
        has_more: bool,
    ) -> zmq::Result<()> {
        let flags = zmq::DONTWAIT | if has_more { zmq::SNDMORE } else { 0 };
        let (mut message, releases) = (MaybeUninit::uninit(), Arc::into_raw(self.releases.clone()));
        // SAFETY: the caller vouches for the frame. Once the message exists, `release` runs once:
        // after a send in ZeroMQ's own time, and otherwise in `zmq_msg_close`.
        unsafe {
            let (message, hint) = (message.as_mut_ptr(), releases.cast_mut().cast());
            if zmq_sys::zmq_msg_init_data(message, frame.data.cast(), frame.len, Some(release), hint) != 0 {
                drop(Arc::from_raw(releases));
                return Err(zmq::Error::ENOMEM);
            }
            self.sent += 1;
            while zmq_sys::zmq_msg_send(message, socket.as_mut_ptr(), flags) < 0 {
                let error = zmq::Error::from_raw(zmq_sys::zmq_errno());
                if error != zmq::Error::EINTR {
                    zmq_sys::zmq_msg_close(message);
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}

unsafe extern "C" fn release(_data: *mut c_void, releases: *mut c_void) {
    // SAFETY: `send` leaked this reference for this call.
    let releases = unsafe { Arc::from_raw(releases.cast::<Releases>()) };
    releases.count.fetch_add(1, SeqCst);
    if releases.is_awaited.swap(false, SeqCst) {
        releases.waker.wake_by_ref();
    }
}
