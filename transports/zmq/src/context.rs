//! The one ZeroMQ context of the process. It is never terminated, since that blocks.

use std::ffi::c_void;
use std::num::NonZeroU8;

use tfwire_api::fork::PerProcess;
use tfwire_api::sync::Mutex;
use tfwire_api::{Context as _, ErrorKind, Result};
use zmq::Socket;

use crate::auth;
use crate::queue::{DEPTH, MAX_LEN};

pub(crate) type Threads = NonZeroU8;

/// ZeroMQ's default of 1023 would limit the number of peers, each of which takes up to three sockets.
const MAX_SOCKETS: i32 = 3 << 14;

/// A raw context, since the zmq crate's own cannot be given `ZMQ_MAX_SOCKETS`.
pub(crate) struct Context(*mut c_void);

// SAFETY: a ZeroMQ context is thread-safe.
unsafe impl Sync for Context {}

impl Context {
    /// The first caller chooses the number of threads.
    pub(crate) fn get(threads: Option<Threads>) -> Result<&'static Self> {
        // A forked child has none of the I/O threads of its parent's context.
        static CONTEXT: PerProcess<Mutex<Option<&Context>>> = PerProcess::new();

        let mut shared = CONTEXT.get().lock();
        if let Some(context) = *shared {
            return Ok(context);
        }
        // SAFETY: the options are set on a live context, before its first socket.
        let context = unsafe {
            let context = created(zmq_sys::zmq_ctx_new(), "starting ZeroMQ")?;
            zmq_sys::zmq_ctx_set(
                context,
                zmq_sys::ZMQ_IO_THREADS as _,
                threads.map_or(1, Threads::get).into(),
            );
            zmq_sys::zmq_ctx_set(context, zmq_sys::ZMQ_MAX_SOCKETS as _, MAX_SOCKETS);
            Self(context)
        };
        keep_freed_pages();
        auth::start_handler(context.socket(zmq_sys::ZMQ_REP)?)?;
        Ok(shared.insert(Box::leak(Box::new(context))))
    }

    pub(crate) fn socket(&self, kind: u32) -> Result<Socket> {
        // SAFETY: the context lives for ever, and nothing else owns the new socket.
        unsafe {
            Ok(Socket::from_raw(created(zmq_sys::zmq_socket(self.0, kind as _), "making a ZeroMQ socket")?))
        }
    }
}

/// ZeroMQ mallocs each message that arrives, and glibc would return the pages to the kernel after every
/// burst, only to fault them in again. But glibc keeps twice the largest block that it has seen freed, so
/// this frees a large one. Unlike `mallopt`, that leaves the user's own tuning in force.
fn keep_freed_pages() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(DEPTH * MAX_LEN / 2)));
}

fn created(handle: *mut c_void, doing: &str) -> Result<*mut c_void> {
    let made = if handle.is_null() { Err(std::io::Error::last_os_error()) } else { Ok(handle) };
    made.context(ErrorKind::Unusable, doing)
}
