//! Groups for a framework that knows their ranks by names of its own.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use tfwire::Result;
use tfwire_collectives::{Answer, Decision, Rosters};

use super::tfwire_group;
use crate::endpoint::{answer, tfwire_answer, tfwire_endpoint, tfwire_request};
use crate::types::{
    Context, borrow, error, free, guard, into_handle, null, output, take, tfwire_bytes, tfwire_done,
    tfwire_result, tfwire_status, with_result,
};

/// Decides for each of a framework's groups, alike at every rank, whether tfwire reaches all of it.
/// A group is known by a key that all its ranks use.
pub struct tfwire_rosters(Arc<Rosters>);

/// Has `question`, which is valid during the call, fetched from `rank`, where the request goes to
/// `tfwire_rosters_serve`. Do not wait: give or free `answer`, now or later.
pub type tfwire_ask = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        rank: usize,
        question: tfwire_bytes,
        answer: *mut tfwire_answer,
    ),
>;

/// Makes rosters with no group yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_rosters_new(
    endpoint: *const tfwire_endpoint,
    rosters: *mut *mut tfwire_rosters,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle and a place for the result, or null.
        let (endpoint, out) = unsafe { (borrow(endpoint, "endpoint")?, output(rosters, "rosters")?) };
        out.write(into_handle(tfwire_rosters(Rosters::new(endpoint.node.clone()))));
        Ok(())
    })
}

/// Gives whether `key` is decided, and a reference to its group: null unless tfwire runs it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_rosters_find(
    rosters: *const tfwire_rosters,
    key: i64,
    is_decided: *mut bool,
    group: *mut *mut tfwire_group,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle and places for the results, or null.
        let (rosters, is_decided, out) = unsafe {
            (borrow(rosters, "rosters")?, output(is_decided, "is_decided")?, output(group, "group")?)
        };
        let decision = rosters.0.find(key);
        is_decided.write(decision.is_some());
        out.write(match decision {
            Some(Decision::Ours(group)) => into_handle(tfwire_group(group)),
            _ => ptr::null_mut(),
        });
        Ok(())
    })
}

/// Makes sure that `key` is decided, a group of `size` in which the endpoint has `rank`. A group of one
/// is left to the framework.
///
/// `ask` is called only inside this call. If this succeeds, `done` is called exactly once, perhaps inside
/// it, and never before each answer is given or freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_rosters_decide(
    rosters: *const tfwire_rosters,
    key: i64,
    rank: usize,
    size: usize,
    ask: tfwire_ask,
    done: tfwire_done,
    context: *mut c_void,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle, or null. It is cloned because `done` may free it.
        let rosters = unsafe { borrow(rosters, "rosters")?.0.clone() };
        let (done, context) = (done.ok_or_else(|| null("done"))?, Context::new(context));
        // SAFETY: the caller vouches for its callback.
        let report = move |result: &tfwire_result| unsafe { done(context.get(), result) };
        rosters.decide(key, (rank, size), asker(ask, context)?, move |decided| match decided {
            Ok(()) => report(&tfwire_result::empty()),
            Err(cause) => with_result(Err(cause), None, report),
        });
        Ok(())
    })
}

/// Answers another rank's `question`, and frees the request. Inside this call, `ask` may be given a question
/// for that rank, with a `rank` of 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_rosters_serve(
    rosters: *const tfwire_rosters,
    request: *mut tfwire_request,
    question: tfwire_bytes,
    ask: tfwire_ask,
    context: *mut c_void,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller gives the request up, and passes a live handle and bytes, or null.
        let (request, rosters, question) =
            unsafe { (take(request, "request")?.0, borrow(rosters, "rosters"), question.get("question")) };
        let arguments =
            rosters.and_then(|it| Ok((it.0.clone(), question?, asker(ask, Context::new(context))?)));
        answer(request, arguments, |request, (rosters, question, ask)| {
            rosters.serve(request, &String::from_utf8_lossy(question), |question, it| ask(0, question, it));
        })
    })
}

/// Fails every group and every decision with this cause, now and from now on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_rosters_abort(
    rosters: *const tfwire_rosters,
    status: tfwire_status,
    message: tfwire_bytes,
    details: tfwire_bytes,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle and bytes, or null.
        let (rosters, cause) =
            unsafe { (borrow(rosters, "rosters")?.0.clone(), error(status, message, details)?) };
        rosters.abort(cause);
        Ok(())
    })
}

/// Frees rosters, which may be null, with their references to their groups.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_rosters_free(rosters: *mut tfwire_rosters) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(rosters) }
}

fn asker(ask: tfwire_ask, context: Context) -> Result<impl Fn(usize, &str, Answer)> {
    let ask = ask.ok_or_else(|| null("ask"))?;
    Ok(move |rank, question: &str, answer: Answer| {
        let (question, answer) =
            (tfwire_bytes::lend(question.as_bytes()), tfwire_answer::new_handle(|text| answer.give(text)));
        // SAFETY: the caller vouches for its callback.
        unsafe { ask(context.get(), rank, question, answer) }
    })
}
