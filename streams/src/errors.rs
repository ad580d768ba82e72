//! Helpers that word errors.

use std::fmt::Display;

use tfwire::{Code, Error};

/// Prefixes an error's message with the place where it happened.
pub(crate) fn within(place: impl Display, cause: Error) -> Error {
    Error { message: format!("{place}: {}", cause.message), ..cause }
}

/// Leaves out the line and column, which mean nothing to a caller that wrote no JSON itself.
pub(crate) fn bad_json(what: &str, cause: &serde_json::Error) -> Error {
    let cause = cause.to_string();
    let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
    Code::InvalidArgument.because(format!("bad {what}: {cause}"))
}
