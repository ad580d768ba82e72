use std::task::Poll;
use std::time::Duration;

use tfwire::Result;
use tfwire_streams::Wait;

use crate::types::null;

/// One wait, over as many calls as it takes. Set `timeout` and zero the rest.
///
/// A call that takes it blocks for at most 50 ms. If it returns `TFWIRE_OK` with `is_pending` set, it
/// has done nothing: see to signals and cancellation, and then call it again, or do not.
#[repr(C)]
pub struct tfwire_wait {
    /// The seconds after which the call fails with `TFWIRE_DEADLINE_EXCEEDED`. Negative is never.
    pub timeout: f64,
    /// The seconds so far.
    pub waited: f64,
    /// Whether the last call is still to do.
    pub is_pending: bool,
}

/// Makes one call of a wait, and returns its result unless it is pending.
///
/// # Safety
/// `wait` is null, or valid and this thread's alone.
pub(super) unsafe fn attempt<T>(
    wait: *mut tfwire_wait,
    call: impl FnOnce(&mut Wait) -> Result<Poll<T>>,
) -> Result<Option<T>> {
    // SAFETY: by the caller.
    let wait = unsafe { wait.as_mut() }.ok_or_else(|| null("wait"))?;
    let seconds = |seconds| Duration::try_from_secs_f64(seconds).ok();
    let mut progress =
        Wait { timeout: seconds(wait.timeout), waited: seconds(wait.waited).unwrap_or_default() };
    let outcome = call(&mut progress)?;
    (wait.waited, wait.is_pending) = (progress.waited.as_secs_f64(), outcome.is_pending());
    Ok(if let Poll::Ready(value) = outcome { Some(value) } else { None })
}
