//! The fields of frames, which are little-endian integers and counted bytes, and serde values for the rest.

use bytes::{Buf, BufMut};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// What counted bytes cost beyond themselves.
pub(crate) const COUNT: usize = size_of::<u32>();

pub(crate) fn put_counted(out: &mut impl BufMut, bytes: &[u8]) {
    out.put_u32_le(bytes.len() as u32);
    out.put_slice(bytes);
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("it is plain data")
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(Error::violation)
}

/// As much of the start of `text` as fits in `len` bytes.
pub(crate) fn truncated(text: &str, len: usize) -> &str {
    let end = (0..=len.min(text.len())).rfind(|&end| text.is_char_boundary(end));
    &text[..end.unwrap_or(0)]
}

/// Takes fields off the front of what a peer has sent.
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

fn cut_short<E>(_: E) -> Error {
    Error::violation("a message is cut short")
}

impl<'a> Reader<'a> {
    pub(crate) fn u8(&mut self) -> Result<u8> {
        self.0.try_get_u8().map_err(cut_short)
    }

    pub(crate) fn u64(&mut self) -> Result<u64> {
        self.0.try_get_u64_le().map_err(cut_short)
    }

    pub(crate) fn counted(&mut self) -> Result<&'a [u8]> {
        let len = self.0.try_get_u32_le().map_err(cut_short)?;
        self.0.split_off(..len as usize).ok_or(()).map_err(cut_short)
    }
}
