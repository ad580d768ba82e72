//! Encodes messages with postcard.

use postcard::ser_flavors::Size;
use serde::Serialize;
use tfwire::{Code, Error, Result};

pub(crate) fn encode(message: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_extend(message, Vec::with_capacity(encoded_len(message)?)).map_err(unencodable)
}

pub(crate) fn encoded_len(message: &impl Serialize) -> Result<usize> {
    postcard::serialize_with_flavor(message, Size::default()).map_err(unencodable)
}

pub(crate) fn encode_into(message: &impl Serialize, out: &mut [u8]) -> Result<()> {
    postcard::to_slice(message, out).map(drop).map_err(unencodable)
}

fn unencodable(cause: postcard::Error) -> Error {
    Code::Internal.because(cause.to_string())
}
