//! Lends memory to ZeroMQ's I/O thread, and learns when it is back.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::task::Waker;

use tfwire_api::Segment;
use zmq::Socket;

/// Counts the frames of one socket that ZeroMQ has let go of. While the connection stands, that
/// happens in the order of sending, once the frame is written.
pub(crate) struct Lender {
    lent: u64,
    returns: Arc<Returns>,
}

struct Returns {
    count: AtomicU64,
    is_awaited: AtomicBool,
    waker: Waker,
}

impl Lender {
    pub(crate) fn new(waker: Waker) -> Self {
        Self { lent: 0, returns: Arc::new(Returns { count: 0.into(), is_awaited: false.into(), waker }) }
    }

    pub(crate) fn lent(&self) -> u64 {
        self.lent
    }

    pub(crate) fn returned(&self) -> u64 {
        self.returns.count.load(SeqCst)
    }

    /// Has the next return wake the core. Read [`returned`](Self::returned) after this.
    pub(crate) fn await_return(&self) {
        self.returns.is_awaited.store(true, SeqCst);
    }

    /// Sends `frame` without copying it.
    ///
    /// # Safety
    /// It stays valid until it has been returned.
    pub(crate) unsafe fn send(
        &mut self,
        socket: &mut Socket,
        frame: Segment,
        has_more: bool,
    ) -> zmq::Result<()> {
        let flags = zmq::DONTWAIT | if has_more { zmq::SNDMORE } else { 0 };
        let (mut message, returns) = (MaybeUninit::uninit(), Arc::into_raw(self.returns.clone()));
        // SAFETY: the caller vouches for the frame. Once the message exists, `give_back` runs once:
        // after a send in ZeroMQ's own time, and otherwise in `zmq_msg_close`.
        unsafe {
            let (message, hint) = (message.as_mut_ptr(), returns.cast_mut().cast());
            if zmq_sys::zmq_msg_init_data(message, frame.data.cast(), frame.len, Some(give_back), hint) != 0 {
                drop(Arc::from_raw(returns));
                return Err(zmq::Error::ENOMEM);
            }
            self.lent += 1;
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

unsafe extern "C" fn give_back(_data: *mut c_void, returns: *mut c_void) {
    // SAFETY: `send` leaked this reference for this call.
    let returns = unsafe { Arc::from_raw(returns.cast::<Returns>()) };
    returns.count.fetch_add(1, SeqCst);
    if returns.is_awaited.swap(false, SeqCst) {
        returns.waker.wake_by_ref();
    }
}
