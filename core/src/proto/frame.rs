//! The frames that a batch is made of: a kind byte, the request's id, and then the fields in order.

use bytes::BufMut;

use crate::codec::{COUNT, Reader, put_counted};
use crate::{Error, Result};

/// Chosen by the side that asks, and never used again on that connection.
pub(crate) type RequestId = u64;

/// `B` is owned bytes on the way out, and a slice of the batch on the way in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Frame<B> {
    /// Asks for a tensor, which need not exist yet.
    Request { key: B },
    /// The asker wants no more of it, and no read of it is under way.
    Cancel,
    /// Grants the credit for one chunk.
    Pull { offset: u64, len: u64 },
    /// The asker has all of it, some by reading: did the sender hold it throughout?
    Confirm,

    /// A whole tensor.
    Inline { meta: B, data: B },
    /// A tensor that is to be pulled or, if `remote_key` is not empty, read.
    Describe { meta: B, len: u64, remote_key: B },
    /// There will be no tensor.
    Fail { code: u8, message: B, details: B },
    /// Ends a batch: the next message answers the oldest `Pull`.
    Chunk,
    /// The answer to `Confirm`. A sender that has let go has no connection left to say so on.
    Confirmed,
}

/// The size of a frame without fields.
pub(super) const HEADER: usize = size_of::<u8>() + size_of::<RequestId>();

impl<B: AsRef<[u8]>> Frame<B> {
    pub(super) fn encoded_len(&self) -> usize {
        let counted = |bytes: &B| COUNT + bytes.as_ref().len();
        HEADER
            + match self {
                Self::Request { key } => counted(key),
                Self::Pull { .. } => 16,
                Self::Inline { meta, data } => counted(meta) + counted(data),
                Self::Describe { meta, remote_key, .. } => counted(meta) + 8 + counted(remote_key),
                Self::Fail { message, details, .. } => 1 + counted(message) + counted(details),
                Self::Cancel | Self::Confirm | Self::Chunk | Self::Confirmed => 0,
            }
    }

    pub(super) fn encode(&self, id: RequestId, out: &mut impl BufMut) {
        let mut start = |kind: u8| {
            out.put_u8(kind);
            out.put_u64_le(id);
        };
        match self {
            Self::Request { key } => {
                start(1);
                put_counted(out, key.as_ref());
            }
            Self::Cancel => start(2),
            Self::Pull { offset, len } => {
                start(3);
                out.put_u64_le(*offset);
                out.put_u64_le(*len);
            }
            Self::Confirm => start(4),
            Self::Inline { meta, data } => {
                start(5);
                put_counted(out, meta.as_ref());
                put_counted(out, data.as_ref());
            }
            Self::Describe { meta, len, remote_key } => {
                start(6);
                put_counted(out, meta.as_ref());
                out.put_u64_le(*len);
                put_counted(out, remote_key.as_ref());
            }
            Self::Fail { code, message, details } => {
                start(7);
                out.put_u8(*code);
                put_counted(out, message.as_ref());
                put_counted(out, details.as_ref());
            }
            Self::Chunk => start(8),
            Self::Confirmed => start(9),
        }
    }
}

impl<'a> Frame<&'a [u8]> {
    pub(super) fn decode(batch: &mut Reader<'a>) -> Result<(RequestId, Self)> {
        let (kind, id) = (batch.u8()?, batch.u64()?);
        let frame = match kind {
            1 => Self::Request { key: batch.counted()? },
            2 => Self::Cancel,
            3 => Self::Pull { offset: batch.u64()?, len: batch.u64()? },
            4 => Self::Confirm,
            5 => Self::Inline { meta: batch.counted()?, data: batch.counted()? },
            6 => Self::Describe { meta: batch.counted()?, len: batch.u64()?, remote_key: batch.counted()? },
            7 => Self::Fail { code: batch.u8()?, message: batch.counted()?, details: batch.counted()? },
            8 => Self::Chunk,
            9 => Self::Confirmed,
            _ => return Err(Error::violation(format!("a frame of kind {kind}"))),
        };
        Ok((id, frame))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn frames_survive_the_wire_and_no_prefix_passes(id: u64, number: u64, first: Vec<u8>, second: Vec<u8>) {
            let (first, second) = (&first[..], &second[..]);
            for frame in [
                Frame::Request { key: first },
                Frame::Cancel,
                Frame::Pull { offset: number, len: !number },
                Frame::Confirm,
                Frame::Inline { meta: first, data: second },
                Frame::Describe { meta: first, len: number, remote_key: second },
                Frame::Fail { code: number as u8, message: first, details: second },
                Frame::Chunk,
                Frame::Confirmed,
            ] {
                let mut wire = Vec::new();
                frame.encode(id, &mut wire);
                prop_assert_eq!(wire.len(), frame.encoded_len());
                prop_assert_eq!(Frame::decode(&mut Reader(&wire)), Ok((id, frame)));
                prop_assert!((0..wire.len()).all(|len| Frame::decode(&mut Reader(&wire[..len])).is_err()));
            }
        }
    }
}
