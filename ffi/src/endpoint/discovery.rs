//! Finds the connection to a framework's task, and makes it if there is none.
//!
//! The framework's only part is to ask a task for its ticket, over a path of its own such as gRPC.

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::Arc;

use tfwire::{Code, Error, Peer, Result};
use tfwire_collectives::Node;

use super::{tfwire_answer, tfwire_endpoint, tfwire_peer};
use crate::types::{
    Context, borrow, guard, into_handle, null, text, tfwire_result, tfwire_status, with_result,
};

/// Asks a task for its ticket, with `timeout_ms` as the deadline unless that is 0. Do not wait: now or later,
/// give `answer` the ticket or the error, or free it if the task runs without tfwire.
pub type tfwire_ask_ticket =
    Option<unsafe extern "C" fn(context: *mut c_void, timeout_ms: u64, answer: *mut tfwire_answer)>;

/// Takes the end of a search for a task. The callee must free `peer`, which is null if no connection was
/// found or made. The status `TFWIRE_NO_ROUTE` says to reach the task by another path.
pub type tfwire_found =
    Option<unsafe extern "C" fn(context: *mut c_void, result: *const tfwire_result, peer: *mut tfwire_peer)>;

/// One life of a task, as one endpoint knows it.
pub(super) struct Task {
    node: Arc<Node>,
    name: String,
    alias: String,
}

impl Task {
    pub(super) fn new(endpoint: &tfwire_endpoint, name: &str, incarnation: u64) -> Self {
        Self { node: endpoint.node.clone(), name: name.into(), alias: format!("{name} ({incarnation:x})") }
    }

    /// Calls `done` at once if the task is known, and otherwise when `ask` has been answered.
    pub(super) fn resolve(
        self: &Arc<Self>,
        ask: impl FnOnce(u64, *mut tfwire_answer),
        done: impl FnOnce(Result<Peer>) + Send + 'static,
    ) {
        let directory = self.node.directory();
        match directory.find(&self.alias) {
            Err(error) if error.code == Code::NotFound => {}
            known => return done(known),
        }
        let timeout_ms = directory.patience(&self.alias).map_or(0, |timeout| timeout.as_millis() as u64);
        let task = self.clone();
        let connect = move |ticket: Result<String>| match ticket {
            Ok(ticket) => done(task.connect(&ticket)),
            Err(cause) if cause.code == Code::DeadlineExceeded && timeout_ms > 0 => {
                done(Err(task.timed_out(timeout_ms, &cause)))
            }
            Err(cause) => done(Err(cause)),
        };
        ask(timeout_ms, tfwire_answer::new_handle(connect));
    }

    /// An empty ticket says that the task runs without tfwire.
    fn connect(&self, ticket: &str) -> Result<Peer> {
        let ticket = (!ticket.is_empty()).then(|| ticket.parse()).transpose();
        let peer = ticket.and_then(|ticket| self.node.directory().introduce(&self.alias, ticket.as_ref()));
        peer.map_err(|cause| cause.code.because(format!("tfwire: cannot reach {}: {cause}", self.name)))
    }

    fn timed_out(&self, timeout_ms: u64, cause: &Error) -> Error {
        Code::Unavailable.because(format!(
            "tfwire: {} was lost, and has not answered for another {timeout_ms} ms (TFWIRE_PEER_TIMEOUT): \
             {cause}",
            self.name
        ))
    }
}

/// Finds the connection to `task`, or else has `ask` get its ticket and connects.
///
/// `incarnation` tells the lives of a task apart, and tasks of different clusters. If this succeeds, `found`
/// is called exactly once: inside this call if the task is known, and otherwise inside the call that gives
/// or frees the answer. `ask` is called at most once, inside this call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_endpoint_resolve(
    endpoint: *const tfwire_endpoint,
    task: *const c_char,
    incarnation: u64,
    ask: tfwire_ask_ticket,
    found: tfwire_found,
    context: *mut c_void,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle and a string, or null.
        let (endpoint, name) = unsafe { (borrow(endpoint, "endpoint")?, text(task, "task")?) };
        let (ask, found) = (ask_callback(ask, context)?, found_callback(found, context)?);
        Arc::new(Task::new(endpoint, name, incarnation)).resolve(ask, move |peer| match peer {
            Ok(peer) => found(&tfwire_result::empty(), Some(peer)),
            Err(cause) => with_result(Err(cause), None, |result| found(result, None)),
        });
        Ok(())
    })
}

pub(super) fn ask_callback(
    ask: tfwire_ask_ticket,
    context: *mut c_void,
) -> Result<impl FnOnce(u64, *mut tfwire_answer)> {
    let ask = ask.ok_or_else(|| null("ask"))?;
    // SAFETY: the caller vouches for its callback.
    Ok(move |timeout_ms, answer| unsafe { ask(context, timeout_ms, answer) })
}

pub(super) fn found_callback(
    found: tfwire_found,
    context: *mut c_void,
) -> Result<impl FnOnce(&tfwire_result, Option<Peer>) + Send + use<>> {
    let (found, context) = (found.ok_or_else(|| null("found"))?, Context::new(context));
    Ok(move |result: &tfwire_result, peer: Option<Peer>| {
        let peer = peer.map_or(ptr::null_mut(), |peer| into_handle(tfwire_peer(peer)));
        // SAFETY: the caller vouches for its callback.
        unsafe { found(context.get(), result, peer) }
    })
}
