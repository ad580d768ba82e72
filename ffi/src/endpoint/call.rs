//! Remote calls. The request (question) and the response (answer) are each a header (note) and tensors.

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use tfwire::{Bytes, Call, CallId, Fetched, Message, Part, Result, lend};

use super::tfwire_endpoint;
use super::tfwire_peer;
use crate::types::{
    Context, ReleaseGuard, array, arrived, borrow, error, guard, into_handle, null, output, take, text,
    tfwire_buffer, tfwire_bytes, tfwire_release, tfwire_result, tfwire_status, with_result,
};

/// A peer's call.
pub struct tfwire_call(Call);

/// A tensor to send.
#[repr(C)]
pub struct tfwire_part {
    /// Its description, which is copied.
    pub meta: tfwire_bytes,
    /// Its bytes, which are not.
    pub data: tfwire_bytes,
}

/// A question or an answer to send.
///
/// Leave the bytes of the note and the tensors alone until `release`, which may be null, is called.
/// That happens exactly once, whatever the function that takes this returns, and perhaps inside it.
#[repr(C)]
pub struct tfwire_message {
    /// Whatever is not a tensor, at any length.
    pub note: tfwire_bytes,
    /// The tensors.
    pub tensors: *const tfwire_part,
    /// Their number.
    pub count: usize,
    /// Says that the peer has it all, has hung up or is lost.
    pub release: tfwire_release,
    /// For `release`.
    pub context: *mut c_void,
}

/// A question or an answer that has arrived, or why it has not. It is valid only during the callback.
#[repr(C)]
pub struct tfwire_received {
    /// The failure or, as its `meta`, the note. It has no buffer.
    pub head: tfwire_result,
    /// The callee must free the buffer of each.
    pub tensors: *const tfwire_result,
    /// Their number.
    pub count: usize,
}

/// Takes the end of a call.
pub type tfwire_answered = Option<unsafe extern "C" fn(context: *mut c_void, answer: *const tfwire_received)>;

/// Takes a call. Answer it exactly once, now or later, with `tfwire_call_answer` or `tfwire_call_fail`.
///
/// In a lane it may run inside the answer to the call before.
pub type tfwire_asked = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        call: *mut tfwire_call,
        method: tfwire_bytes,
        lane: u64,
        question: *const tfwire_received,
    ),
>;

/// Calls the peer, and gives an id to hang up by.
///
/// If this succeeds, `done` is called exactly once, and never inside this call or a hang-up.
/// Calls with the same `lane`, unless it is 0, run one at a time and complete in the order in which they
/// were made. When one fails, the calls that were made before the caller learned of that fail too, without
/// reaching the handler.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_peer_call(
    peer: *const tfwire_peer,
    method: *const c_char,
    lane: u64,
    question: tfwire_message,
    done: tfwire_answered,
    context: *mut c_void,
    id: *mut u64,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller lends the question, and passes a live handle, a string and a place, or null.
        let (question, peer, method, out) =
            unsafe { (question.lend()?, borrow(peer, "peer")?, text(method, "method")?, output(id, "id")?) };
        let (done, context) = (done.ok_or_else(|| null("done"))?, Context::new(context));
        // SAFETY: the caller vouches for its callback.
        let complete = move |answer| with_received(answer, |answer| unsafe { done(context.get(), answer) });
        // A reference of our own, because `done` may free the handle before this returns.
        out.write(peer.0.clone().call(method, lane, question, complete)?.0);
        Ok(())
    })
}

/// Has a call complete soon with `TFWIRE_CANCELLED`, unless it has completed, and tells the peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_peer_hang_up(peer: *const tfwire_peer, id: u64) -> tfwire_status {
    // SAFETY: the caller passes a live handle, or null. It is cloned as in `tfwire_peer_call`.
    guard(|| unsafe { borrow(peer, "peer") }.map(|peer| peer.0.clone().hang_up(CallId(id))))
}

/// Tells the peer that a call is no longer wanted. Unlike after a hang-up, the call completes only once the
/// peer has ended it, so the caller may then free what the peer was working on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_peer_interrupt(peer: *const tfwire_peer, id: u64) -> tfwire_status {
    // SAFETY: the caller passes a live handle, or null. It is cloned as in `tfwire_peer_call`.
    guard(|| unsafe { borrow(peer, "peer") }.map(|peer| peer.0.clone().interrupt(CallId(id))))
}

/// Has `asked` take the peers' calls, which fail until this is done. It can be done once.
///
/// `context` must last until the endpoint is freed and every call is answered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_endpoint_take_calls(
    endpoint: *const tfwire_endpoint,
    asked: tfwire_asked,
    context: *mut c_void,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle, or null.
        let endpoint = unsafe { borrow(endpoint, "endpoint")? };
        endpoint.node.directory().endpoint().take_calls(handler(asked, context)?)
    })
}

/// Has `hung_up` called if the caller hangs up or is lost before the answer: inside this call, if it has.
///
/// `release`, which may be null, is called exactly once, whatever this returns: after `hung_up`, or when
/// that can no longer happen.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_call_watch(
    call: *const tfwire_call,
    hung_up: tfwire_release,
    release: tfwire_release,
    context: *mut c_void,
) -> tfwire_status {
    guard(|| {
        let release_guard = ReleaseGuard::new(release, context);
        // SAFETY: the caller passes a live handle, or null.
        unsafe { borrow(call, "call")? }.0.on_hang_up(move || {
            drop(ReleaseGuard::new(hung_up, release_guard.context()));
            drop(release_guard);
        });
        Ok(())
    })
}

/// Sends the answer, and frees the call. A bad answer fails the call too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_call_answer(call: *mut tfwire_call, answer: tfwire_message) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller lends the answer, and gives the handle up.
        let (answer, call) = unsafe { (answer.lend(), take(call, "call")?.0) };
        match answer {
            Ok(answer) => tfwire_streams::service::answer(call, answer),
            Err(error) => {
                call.fail(error.clone());
                return Err(error);
            }
        }
        Ok(())
    })
}

/// Fails a call, and frees it. A `status` outside 1 to 16 arrives as 2, unknown.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_call_fail(
    call: *mut tfwire_call,
    status: tfwire_status,
    message: tfwire_bytes,
    details: tfwire_bytes,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller gives the handle up, and lends the bytes.
        let (call, error) = unsafe { (take(call, "call")?.0, error(status, message, details)) };
        call.fail(error.clone().unwrap_or_else(|bad_argument| bad_argument));
        error.map(drop)
    })
}

impl tfwire_message {
    /// # Safety
    /// Its pointers are null or good, and the bytes last until `release`.
    unsafe fn lend(self) -> Result<Message<Part>> {
        let release_guard = Arc::new(ReleaseGuard::new(self.release, self.context));
        // SAFETY: by the caller.
        unsafe {
            let part = |part: &tfwire_part| {
                let meta = Bytes::copy_from_slice(part.meta.get("meta")?);
                Ok(Part { meta, data: lend(part.data.get("data")?, release_guard.clone()) })
            };
            let tensors =
                array(self.tensors, self.count, "tensors")?.iter().map(part).collect::<Result<_>>()?;
            Ok(Message { note: lend(self.note.get("note")?, release_guard), tensors })
        }
    }
}

pub(crate) fn handler(
    asked: tfwire_asked,
    context: *mut c_void,
) -> Result<impl Fn(Call) + Send + Sync + use<>> {
    let (asked, context) = (asked.ok_or_else(|| null("asked"))?, Context::new(context));
    Ok(move |mut call: Call| {
        // The callee may answer, and so free the call, before it is done with these.
        let (method, lane, question) = (call.method().to_owned(), call.lane(), call.take_question());
        let (call, method) = (into_handle(tfwire_call(call)), tfwire_bytes::lend(method.as_bytes()));
        // SAFETY: the caller vouches for its callback.
        with_received(Ok(question), |question| unsafe { asked(context.get(), call, method, lane, question) });
    })
}

/// A tensor that has arrived.
pub(crate) trait Received {
    /// Hands its bytes over, and gives the description that the result borrows.
    fn hand_over(self) -> (tfwire_result, Bytes);
}

impl Received for Fetched {
    fn hand_over(self) -> (tfwire_result, Bytes) {
        (arrived(&self.meta, self.data), self.meta)
    }
}

impl Received for Part {
    fn hand_over(self) -> (tfwire_result, Bytes) {
        let result = tfwire_result {
            meta: tfwire_bytes::lend(&self.meta),
            data: self.data.as_ptr().cast_mut().cast(),
            len: self.data.len(),
            buffer: into_handle(tfwire_buffer::sharing(self.data)),
            ..tfwire_result::empty()
        };
        (result, self.meta)
    }
}

pub(crate) fn with_received(outcome: Result<Message<impl Received>>, take: impl FnOnce(&tfwire_received)) {
    let Message { note, tensors } = match outcome {
        Ok(message) => message,
        Err(error) => {
            let failed = |&head: &_| take(&tfwire_received { head, tensors: std::ptr::null(), count: 0 });
            return with_result(Err(error), None, failed);
        }
    };
    let (tensors, _metas): (Vec<_>, Vec<_>) = tensors.into_iter().map(Received::hand_over).unzip();
    let head = tfwire_result { meta: tfwire_bytes::lend(&note), ..tfwire_result::empty() };
    take(&tfwire_received { head, tensors: tensors.as_ptr(), count: tensors.len() });
}
