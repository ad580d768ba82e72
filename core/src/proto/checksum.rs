//! The end-to-end check of a tensor: from its owner's memory to the memory that it lands in.

use twox_hash::XxHash3_64;

use super::{RequestId, Tag};
use crate::{Code, Error, Result};

/// With the id in it, so that another request's tensor does not pass.
pub(super) fn of(id: RequestId, meta: &[u8], data: &[u8]) -> u64 {
    XxHash3_64::oneshot_with_seed(XxHash3_64::oneshot_with_seed(id, meta), data)
}

pub(super) fn of_message(tag: Tag, data: &[u8]) -> u64 {
    of(0, tag.map(u64::to_le_bytes).as_flattened(), data)
}

/// What a fetch's bytes are checked against.
#[derive(Clone, Copy)]
pub(super) enum Expected {
    Tensor(u64),
    Message(Tag, u64),
}

pub(super) fn verify(expected: Option<Expected>, id: RequestId, meta: &[u8], data: &[u8]) -> Result<()> {
    let is_intact = match expected {
        Some(Expected::Tensor(sum)) => sum == of(id, meta, data),
        Some(Expected::Message(tag, sum)) => sum == of_message(tag, data),
        None => return Err(Code::DataLoss.because("it came without a checksum (TFWIRE_CHECKSUM)")),
    };
    if is_intact { Ok(()) } else { Err(mismatch("it")) }
}

pub(super) fn mismatch(what: &str) -> Error {
    Code::DataLoss
        .because(format!("{what} was damaged on its way, or changed while it was sent (TFWIRE_CHECKSUM)"))
}
