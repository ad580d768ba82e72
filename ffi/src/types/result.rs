//! A tensor that has arrived, or the error that came in its place.

use std::ffi::c_void;
use std::ptr;

use tfwire::api::Segment;
use tfwire::{Buffer, Bytes, Code, Error, Fetched, Result};

use super::{TFWIRE_OK, free, into_handle, tfwire_bytes, tfwire_status};

/// Memory from the pool.
pub struct tfwire_buffer {
    _memory: Buffer,
    /// Instead, a share in a buffer that holds several tensors.
    _share: Bytes,
}

impl tfwire_buffer {
    pub(crate) fn new(memory: Buffer) -> Self {
        Self { _memory: memory, _share: Bytes::new() }
    }

    pub(crate) fn sharing(share: Bytes) -> Self {
        Self { _memory: Buffer::default(), _share: share }
    }
}

/// How a fetch ended. All but `buffer` and its bytes is valid only during the callback.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct tfwire_result {
    /// `TFWIRE_OK` if the tensor has arrived whole.
    pub status: tfwire_status,
    /// After a failure: the peer, the tensor and the first cause, in UTF-8.
    pub message: tfwire_bytes,
    /// After a failure: what the peer passed to `tfwire_request_fail`.
    pub details: tfwire_bytes,
    /// The sender's description of the tensor.
    pub meta: tfwire_bytes,
    /// The tensor's bytes, which may be changed. In a buffer they are aligned to 64.
    pub data: *mut c_void,
    /// Their number.
    pub len: usize,
    /// Owns `data`; the callee must free it. Null after a failure, or if `data` is the caller's own.
    pub buffer: *mut tfwire_buffer,
}

/// Takes the end of a fetch.
pub type tfwire_done = Option<unsafe extern "C" fn(context: *mut c_void, result: *const tfwire_result)>;

impl tfwire_result {
    pub(crate) fn empty() -> Self {
        let (none, data, buffer) = (tfwire_bytes::lend(&[]), ptr::null_mut(), ptr::null_mut());
        Self { status: TFWIRE_OK, message: none, details: none, meta: none, data, len: 0, buffer }
    }

    fn at(meta: &[u8], memory: Segment) -> Self {
        Self { meta: tfwire_bytes::lend(meta), data: memory.data.cast(), len: memory.len, ..Self::empty() }
    }
}

/// Hands `data` over, and lends `meta`.
pub(crate) fn arrived(meta: &[u8], data: Buffer) -> tfwire_result {
    let result = tfwire_result::at(meta, data.segment());
    tfwire_result { buffer: into_handle(tfwire_buffer::new(data)), ..result }
}

pub(crate) fn with_result(
    outcome: Result<Fetched>,
    borrowed: Option<Segment>,
    call: impl FnOnce(&tfwire_result),
) {
    match (outcome, borrowed) {
        (Ok(Fetched { meta, data }), None) => call(&arrived(&meta, data)),
        (Ok(Fetched { meta, .. }), Some(memory)) => call(&tfwire_result::at(&meta, memory)),
        (Err(error), _) => call(&tfwire_result {
            status: error.code as tfwire_status,
            message: tfwire_bytes::lend(error.message.as_bytes()),
            details: tfwire_bytes::lend(&error.details),
            ..tfwire_result::empty()
        }),
    }
}

/// An error that the caller has given as its three fields.
///
/// # Safety
/// As for [`tfwire_bytes::get`].
pub(crate) unsafe fn error(
    status: tfwire_status,
    message: tfwire_bytes,
    details: tfwire_bytes,
) -> Result<Error> {
    // SAFETY: by the caller.
    let (message, details) = unsafe { (message.get("message")?, details.get("details")?) };
    let error = Code::from_grpc(status).because(String::from_utf8_lossy(message));
    Ok(Error { details: Bytes::copy_from_slice(details), ..error })
}

/// Gives a buffer, which may be null, back to the pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_buffer_free(buffer: *mut tfwire_buffer) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(buffer) }
}
