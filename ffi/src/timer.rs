//! Deadlines that cost no thread each.

use std::ffi::c_void;
use std::time::Duration;

use tfwire::Timer;

use crate::types::{ReleaseGuard, free, guard, into_handle, null, output, tfwire_release, tfwire_status};

/// An action that runs after a delay.
pub struct tfwire_timer {
    _timer: Timer,
}

/// Has `expired` called after `delay_us`, on the thread of all timers, where it must not wait.
///
/// `release`, which may be null, is called exactly once, whatever this returns: after `expired`, or when
/// that can no longer happen.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_timer_start(
    delay_us: u64,
    expired: tfwire_release,
    release: tfwire_release,
    context: *mut c_void,
    timer: *mut *mut tfwire_timer,
) -> tfwire_status {
    guard(|| {
        let release_guard = ReleaseGuard::new(release, context);
        // SAFETY: the caller passes a place for the result, or null.
        let out = unsafe { output(timer, "timer")? };
        let expired = expired.ok_or_else(|| null("expired"))?;
        // SAFETY: the caller vouches for its callback.
        let action = move || unsafe { expired(release_guard.context()) };
        let timer = Timer::start(Duration::from_micros(delay_us), action)?;
        out.write(into_handle(tfwire_timer { _timer: timer }));
        Ok(())
    })
}

/// Cancels and frees a timer, which may be null. It does not wait for an `expired` that has begun.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_timer_free(timer: *mut tfwire_timer) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(timer) }
}
