use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use tfwire::{Code, Result};

/// `TFWIRE_OK`, or why not. From 1 to 16 these are the codes of gRPC and TensorFlow, and a peer may
/// fail a request with any of those.
pub type tfwire_status = u32;

/// Success.
pub const TFWIRE_OK: tfwire_status = 0;
/// The caller cancelled.
pub const TFWIRE_CANCELLED: tfwire_status = 1;
/// An argument or a setting is wrong, or a pointer is null.
pub const TFWIRE_INVALID_ARGUMENT: tfwire_status = 3;
/// A fetch's timeout passed.
pub const TFWIRE_DEADLINE_EXCEEDED: tfwire_status = 4;
/// No living peer is known by that alias.
pub const TFWIRE_NOT_FOUND: tfwire_status = 5;
/// Memory or a stated limit ran out.
pub const TFWIRE_RESOURCE_EXHAUSTED: tfwire_status = 8;
/// A transport cannot be used, here or towards that peer.
pub const TFWIRE_FAILED_PRECONDITION: tfwire_status = 9;
/// The endpoint was closed.
pub const TFWIRE_ABORTED: tfwire_status = 10;
/// A fault in tfwire, such as a panic.
pub const TFWIRE_INTERNAL: tfwire_status = 13;
/// The peer is lost.
pub const TFWIRE_UNAVAILABLE: tfwire_status = 14;
/// tfwire does not carry this, and has sent nothing of it. Take your own path, if you have one.
pub const TFWIRE_NO_ROUTE: tfwire_status = 100;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Why the last call that failed on this thread did. It is valid until the next one fails.
#[unsafe(no_mangle)]
pub extern "C" fn tfwire_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs the body of an export.
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> tfwire_status {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(Code::Internal.because(format!("tfwire panicked: {}", text.unwrap_or("no message"))))
    });
    let Err(error) = outcome else { return TFWIRE_OK };
    // A thread that is exiting has nowhere to keep it.
    let _ = LAST_ERROR.try_with(|message| message.replace(c_string(&error.message)));
    error.code as tfwire_status
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn a_panic_becomes_a_status_with_its_message() {
        assert_eq!(guard(|| panic!("index {}", 7)), TFWIRE_INTERNAL);
        // SAFETY: nothing has failed since.
        assert_eq!(unsafe { CStr::from_ptr(tfwire_last_error()) }, c"tfwire panicked: index 7");
    }

    #[test]
    fn the_constants_are_the_cores_codes() {
        for (status, code) in [
            (TFWIRE_CANCELLED, Code::Cancelled),
            (TFWIRE_INVALID_ARGUMENT, Code::InvalidArgument),
            (TFWIRE_DEADLINE_EXCEEDED, Code::DeadlineExceeded),
            (TFWIRE_NOT_FOUND, Code::NotFound),
            (TFWIRE_RESOURCE_EXHAUSTED, Code::ResourceExhausted),
            (TFWIRE_FAILED_PRECONDITION, Code::FailedPrecondition),
            (TFWIRE_ABORTED, Code::Aborted),
            (TFWIRE_INTERNAL, Code::Internal),
            (TFWIRE_UNAVAILABLE, Code::Unavailable),
            (TFWIRE_NO_ROUTE, Code::NoRoute),
        ] {
            assert_eq!(status, code as tfwire_status);
        }
    }
}
