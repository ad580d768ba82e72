//! The end-to-end check of a tensor: from its owner's memory to the memory that it lands in.

use twox_hash::XxHash3_64;

use super::RequestId;
use crate::{Code, Result};

/// With the id in it, so that another request's tensor does not pass.
pub(super) fn of(id: RequestId, meta: &[u8], data: &[u8]) -> u64 {
    XxHash3_64::oneshot_with_seed(XxHash3_64::oneshot_with_seed(id, meta), data)
}

pub(super) fn verify(sent: Option<u64>, id: RequestId, meta: &[u8], data: &[u8]) -> Result<()> {
    let problem = match sent {
        Some(sent) if sent == of(id, meta, data) => return Ok(()),
        Some(_) => "it was damaged on its way, or changed while it was sent",
        None => "it came without a checksum",
    };
    Err(Code::DataLoss.because(format!("{problem} (TFWIRE_CHECKSUM)")))
}
