//! Collectives that their caller waits for or tests, as with MPI's requests.

use std::ffi::c_void;
use std::time::Duration;

use smallvec::SmallVec;
use tfwire::Result;
use tfwire::api::sync::Mutex;
use tfwire_collectives::{Collective, Request};

use super::{OwnedOutcome, tfwire_collective, tfwire_group, tfwire_outcome, tfwire_output};
use crate::types::{
    Context, array, borrow, free, guard, into_handle, null, output, tfwire_release, tfwire_status,
};

/// A `timeout_us` that never passes.
pub const TFWIRE_FOREVER: u64 = 0xFFFF_FFFF_FFFF_FFFF;

/// The collectives of one `tfwire_group_submit`.
pub struct tfwire_group_request {
    request: Request,
    /// Whether they work on memory that the caller will take back without being told.
    is_borrowing: bool,
    last_taken: Mutex<Option<OwnedOutcome>>,
}

impl Drop for tfwire_group_request {
    fn drop(&mut self) {
        if self.is_borrowing {
            self.request.cancel();
            self.request.wait(None);
        }
    }
}

fn timeout(microseconds: u64) -> Option<Duration> {
    (microseconds != TFWIRE_FOREVER).then(|| Duration::from_micros(microseconds))
}

/// Starts all of `collectives` or none, and waits for them for up to `timeout_us`, which may be zero.
///
/// This is the fastest way: if the ranks come at about the same time, no other thread is woken. `outputs` is
/// null, or has an entry for each. A timeout is no failure; `tfwire_group_request_test` tells of it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_group_submit(
    group: *const tfwire_group,
    collectives: *const tfwire_collective,
    outputs: *const tfwire_output,
    count: usize,
    timeout_us: u64,
    request: *mut *mut tfwire_group_request,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes that many collectives, and as many outputs or null.
        let (given, outputs) = unsafe {
            let output_count = if outputs.is_null() { 0 } else { count };
            (array(collectives, count, "collectives")?, array(outputs, output_count, "outputs")?)
        };
        let is_borrowing = !outputs.is_empty() || given.iter().any(|it| it.release.is_none());
        // SAFETY: their pointers are null or as their fields say, and the caller passes a live handle and a
        // place for the result, or null.
        unsafe {
            let all = given.iter().enumerate().map(|(index, it)| it.read_with_output(outputs.get(index)));
            submit(group, all, is_borrowing, timeout_us, request)
        }
    })
}

/// # Safety
/// `group` is a live handle and `request` a place for the result, or null.
pub(crate) unsafe fn submit(
    group: *const tfwire_group,
    all: impl Iterator<Item = Result<Collective>>,
    is_borrowing: bool,
    timeout_us: u64,
    request: *mut *mut tfwire_group_request,
) -> Result<()> {
    let (mut collectives, mut problem) = (SmallVec::<[_; 1]>::new(), None);
    // All are read before anything fails, so that each is released.
    for collective in all {
        match collective {
            Ok(collective) => collectives.push(collective),
            Err(error) => _ = problem.get_or_insert(error),
        }
    }
    problem.map_or(Ok(()), Err)?;
    // SAFETY: by the caller.
    let (group, out) = unsafe { (borrow(group, "group")?, output(request, "request")?) };
    // A reference of our own, because a callback may free the handle before this returns.
    let request = group.0.clone().submit(collectives.drain(..), timeout(timeout_us))?;
    out.write(into_handle(tfwire_group_request { request, is_borrowing, last_taken: Mutex::new(None) }));
    Ok(())
}

/// Says whether all have completed. They make progress without this. For null it says no.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_group_request_test(request: *const tfwire_group_request) -> bool {
    // SAFETY: the caller passes a live handle, or null.
    unsafe { request.as_ref() }.is_some_and(|it| it.request.is_complete())
}

/// Moves the group's data on this thread until all have completed, or for up to `timeout_us`.
///
/// It may run callbacks, so it must not be called from one. A timeout is no failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_group_request_wait(
    request: *const tfwire_group_request,
    timeout_us: u64,
) -> tfwire_status {
    // SAFETY: the caller passes a live handle, or null.
    guard(|| unsafe { share(request) }.map(|request| _ = request.wait(timeout(timeout_us))))
}

/// Has `completed` called once all have completed: inside this call if they have.
///
/// It must not wait, and may free the request. It replaces any earlier one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_group_request_notify(
    request: *const tfwire_group_request,
    completed: tfwire_release,
    context: *mut c_void,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle, or null.
        let request = unsafe { share(request) }?;
        let (completed, context) = (completed.ok_or_else(|| null("completed"))?, Context::new(context));
        // SAFETY: the caller vouches for its callback.
        request.on_complete(move || unsafe { completed(context.get()) });
        Ok(())
    })
}

/// Has each fail soon with `TFWIRE_CANCELLED`, unless every rank has started it. Any thread may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_group_request_cancel(request: *const tfwire_group_request) -> tfwire_status {
    // SAFETY: the caller passes a live handle, or null.
    guard(|| unsafe { share(request) }.map(|request| request.cancel()))
}

/// Returns the status of a collective that has completed, by its place in the submission, once.
///
/// After a success it gives the `outcome`, unless that is null. Its `buffer` is the caller's to free, and the
/// rest is valid until the next call of this, or until the request is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_group_request_take(
    request: *const tfwire_group_request,
    index: usize,
    outcome: *mut *const tfwire_outcome,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle and a place for the result, or null.
        let (request, out) = unsafe { (borrow(request, "request")?, outcome.as_mut()) };
        let taken = request.request.take(index)?;
        if let Some(out) = out {
            *out = &request.last_taken.lock().insert(OwnedOutcome::new(Ok(taken))).outcome;
        }
        Ok(())
    })
}

/// Frees a request, which may be null.
///
/// What has not completed goes on, unless it has `outputs` or no `release`. Then this cancels it and waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_group_request_free(request: *mut tfwire_group_request) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(request) }
}

/// A reference of our own, because a callback may free the handle.
unsafe fn share(handle: *const tfwire_group_request) -> Result<Request> {
    // SAFETY: by the caller.
    Ok(unsafe { borrow(handle, "request") }?.request.clone())
}
