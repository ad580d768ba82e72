use tfwire_api::{Error, ErrorKind, Result};

/// Checks the result of a call that returns 0 for success.
pub(super) fn check(call: &str, code: i32) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(failed(call, format!("it returned {code}"))) }
}

pub(super) fn failed(call: &str, cause: impl std::fmt::Display) -> Error {
    ErrorKind::Broken.because(format!("{call} failed: {cause}"))
}
