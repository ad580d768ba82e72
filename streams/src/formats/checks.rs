//! The checks and errors that the formats share.

use std::fmt;

use bytes::Bytes;
use tfwire::{Code, Error, Result};

use crate::Array;

pub(super) fn malformed(why: impl Into<String>) -> Error {
    Code::DataLoss.because(why)
}

pub(super) fn pickle() -> Error {
    Code::InvalidArgument.because(
        "it is a pickle, which is never loaded because that can run any code. Send the arrays with \
         tfwire.Publisher instead; with tensorpack, pass format='zmq_ops' or set \
         TENSORPACK_SERIALIZE=msgpack",
    )
}

/// The one frame of a format that has no more.
pub(super) fn only_frame(frames: &[Bytes]) -> Result<&Bytes> {
    match frames {
        [frame] => Ok(frame),
        _ => Err(malformed(format!("the message has {} frames, not one", frames.len()))),
    }
}

/// Refuses an array that a format would not carry whole, and names the one that would.
pub(super) fn cannot_carry(array: &Array<'_>, what: impl fmt::Display) -> Error {
    array.refuse(format!("the format cannot carry {what}; format=\"wire\" can"))
}

/// The key of an array in a flat dict, or nothing in a flat list.
pub(super) fn flat_key<'a>(array: &'a Array<'_>) -> Result<Option<&'a str>> {
    match &array.path.0[..] {
        [] | [crate::Step::Index(_)] => Ok(None),
        [crate::Step::Key(key)] => Ok(Some(key)),
        _ => Err(cannot_carry(array, "nested lists and dicts")),
    }
}
