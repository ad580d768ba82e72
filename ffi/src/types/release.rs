//! The callback that tells a caller that tfwire has finished with what it was lent.

use std::ffi::c_void;

use super::Context;

/// Says that tfwire has let go of data that it was lent.
pub type tfwire_release = Option<unsafe extern "C" fn(context: *mut c_void)>;

/// Tells the caller when dropped.
pub(crate) struct ReleaseGuard {
    release: tfwire_release,
    context: Context,
}

impl ReleaseGuard {
    pub(crate) fn new(release: tfwire_release, context: *mut c_void) -> Self {
        Self { release, context: Context::new(context) }
    }

    pub(crate) fn context(&self) -> *mut c_void {
        self.context.get()
    }
}

impl Drop for ReleaseGuard {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: the caller vouches for its callback.
            unsafe { release(self.context.get()) }
        }
    }
}
