//! The frames that a batch is made of: a kind byte, the request's id, and then the fields in order.

use bytes::BufMut;

use super::Tag;
use crate::codec::{COUNT, Reader, put_counted};
use crate::{Error, MAX_KEY, MAX_META, Result};

/// Chosen by the side that asks, and never used again on that connection.
pub(crate) type RequestId = u64;

/// `B` is owned bytes on the way out, and a slice of the batch on the way in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Frame<B> {
    /// Asks for a tensor, which need not exist yet. With `may_push`, its chunks need no `Pull`.
    Request { key: B, may_push: bool },
    /// The requester wants no more of it, and no read of it is under way.
    Cancel,
    /// Asks for some of a tensor's bytes, in as many chunks as the sender likes.
    Pull { offset: u64, len: u64 },
    /// The requester has all of it, some by reading: did the sender hold it throughout?
    Confirm,
    /// The requester wants a `Checksum` ahead of every tensor. Its id means nothing.
    Verify,

    /// Of the tensor that follows.
    Checksum { sum: u64 },
    /// A whole tensor.
    Inline { meta: B, data: B },
    /// A tensor whose chunks follow, or else is to be pulled or, if `remote_key` is not empty, read.
    Describe { meta: B, len: u64, is_pushed: bool, remote_key: B },
    /// There will be no tensor, because of this encoded [`Error`].
    Fail { error: B },
    /// Ends a batch: the link's next message has these bytes of a tensor or a message.
    Chunk { offset: u64, len: u64 },
    /// The answer to `Confirm`. A sender that has let go has no connection left to say so on.
    Confirmed,

    /// The other side may send this many more bytes of messages unasked. Like the next, it has no id.
    Credit { bytes: u64 },
    /// A whole message. Its checksum is zero unless the receiver has said `Verify`.
    Message { tag: Tag, checksum: u64, data: B },
    /// A message whose chunks follow.
    Push { tag: Tag, checksum: u64, len: u64 },
    /// A message that is to be pulled or read, as after a `Describe`, or else cancelled.
    Offer { tag: Tag, checksum: u64, len: u64, lacks_credit: bool, remote_key: B },

    /// The listener wants this many streams to be open. It has no id.
    Streams { count: u8 },
    /// This many chunks have arrived on the stream with this id.
    Ack { chunks: u64 },
    /// As `Ack`, and no more will, since this side has closed the stream.
    Reset { chunks: u64 },
}

/// The size of a frame without fields.
const HEADER: usize = size_of::<u8>() + size_of::<RequestId>();
/// The size of a `Chunk`.
pub(super) const CHUNK_FRAME: usize = HEADER + 16;
/// A message's tag and checksum.
const MESSAGE_HEADER: usize = size_of::<Tag>() + size_of::<u64>();

impl<B: AsRef<[u8]>> Frame<B> {
    /// Whether it is the one answer that each request gets.
    pub(super) fn is_answer(&self) -> bool {
        matches!(self, Self::Inline { .. } | Self::Describe { .. } | Self::Fail { .. })
    }

    pub(super) fn encoded_len(&self) -> usize {
        let counted = |bytes: &B| COUNT + bytes.as_ref().len();
        HEADER
            + match self {
                Self::Request { key, .. } => counted(key) + 1,
                Self::Pull { .. } | Self::Chunk { .. } => 16,
                Self::Checksum { .. } | Self::Credit { .. } | Self::Ack { .. } | Self::Reset { .. } => 8,
                Self::Streams { .. } => 1,
                Self::Message { data, .. } => MESSAGE_HEADER + counted(data),
                Self::Push { .. } => MESSAGE_HEADER + 8,
                Self::Offer { remote_key, .. } => MESSAGE_HEADER + 9 + counted(remote_key),
                Self::Inline { meta, data } => counted(meta) + counted(data),
                Self::Describe { meta, remote_key, .. } => counted(meta) + 9 + counted(remote_key),
                Self::Fail { error } => counted(error),
                Self::Cancel | Self::Confirm | Self::Verify | Self::Confirmed => 0,
            }
    }

    pub(super) fn encode(&self, id: RequestId, out: &mut impl BufMut) {
        let mut start = |kind: u8| {
            out.put_u8(kind);
            out.put_u64_le(id);
        };
        match self {
            Self::Request { key, may_push } => {
                start(1);
                put_counted(out, key.as_ref());
                out.put_u8(u8::from(*may_push));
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
            Self::Describe { meta, len, is_pushed, remote_key } => {
                start(6);
                put_counted(out, meta.as_ref());
                out.put_u64_le(*len);
                out.put_u8(u8::from(*is_pushed));
                put_counted(out, remote_key.as_ref());
            }
            Self::Fail { error } => {
                start(7);
                put_counted(out, error.as_ref());
            }
            Self::Chunk { offset, len } => {
                start(8);
                out.put_u64_le(*offset);
                out.put_u64_le(*len);
            }
            Self::Confirmed => start(9),
            Self::Verify => start(10),
            Self::Checksum { sum } => {
                start(11);
                out.put_u64_le(*sum);
            }
            Self::Credit { bytes } => {
                start(12);
                out.put_u64_le(*bytes);
            }
            Self::Message { tag, checksum, data } => {
                start(13);
                put_message_header(out, tag, *checksum);
                put_counted(out, data.as_ref());
            }
            Self::Push { tag, checksum, len } => {
                start(14);
                put_message_header(out, tag, *checksum);
                out.put_u64_le(*len);
            }
            Self::Offer { tag, checksum, len, lacks_credit, remote_key } => {
                start(15);
                put_message_header(out, tag, *checksum);
                out.put_u64_le(*len);
                out.put_u8(u8::from(*lacks_credit));
                put_counted(out, remote_key.as_ref());
            }
            Self::Streams { count } => {
                start(16);
                out.put_u8(*count);
            }
            Self::Ack { chunks } => {
                start(17);
                out.put_u64_le(*chunks);
            }
            Self::Reset { chunks } => {
                start(18);
                out.put_u64_le(*chunks);
            }
        }
    }
}

impl<'a> Frame<&'a [u8]> {
    pub(super) fn decode(batch: &mut Reader<'a>) -> Result<(RequestId, Self)> {
        let (kind, id) = (batch.u8()?, batch.u64()?);
        let frame = match kind {
            1 => Self::Request { key: at_most(MAX_KEY, "key", batch)?, may_push: batch.u8()? != 0 },
            2 => Self::Cancel,
            3 => Self::Pull { offset: batch.u64()?, len: batch.u64()? },
            4 => Self::Confirm,
            5 => Self::Inline { meta: at_most(MAX_META, "description", batch)?, data: batch.counted()? },
            6 => Self::Describe {
                meta: at_most(MAX_META, "description", batch)?,
                len: batch.u64()?,
                is_pushed: batch.u8()? != 0,
                remote_key: at_most(tfwire_api::MAX_KEY, "remote key", batch)?,
            },
            7 => Self::Fail { error: batch.counted()? },
            8 => Self::Chunk { offset: batch.u64()?, len: batch.u64()? },
            9 => Self::Confirmed,
            10 => Self::Verify,
            11 => Self::Checksum { sum: batch.u64()? },
            12 => Self::Credit { bytes: batch.u64()? },
            13 => Self::Message { tag: tag(batch)?, checksum: batch.u64()?, data: batch.counted()? },
            14 => Self::Push { tag: tag(batch)?, checksum: batch.u64()?, len: batch.u64()? },
            15 => Self::Offer {
                tag: tag(batch)?,
                checksum: batch.u64()?,
                len: batch.u64()?,
                lacks_credit: batch.u8()? != 0,
                remote_key: at_most(tfwire_api::MAX_KEY, "remote key", batch)?,
            },
            16 => Self::Streams { count: batch.u8()? },
            17 => Self::Ack { chunks: batch.u64()? },
            18 => Self::Reset { chunks: batch.u64()? },
            _ => return Err(Error::violation(format!("a frame of kind {kind}"))),
        };
        Ok((id, frame))
    }
}

fn put_message_header(out: &mut impl BufMut, tag: &Tag, checksum: u64) {
    tag.iter().for_each(|&word| out.put_u64_le(word));
    out.put_u64_le(checksum);
}

fn tag(batch: &mut Reader<'_>) -> Result<Tag> {
    Ok([batch.u64()?, batch.u64()?, batch.u64()?, batch.u64()?, batch.u64()?])
}

fn at_most<'a>(limit: usize, what: &str, batch: &mut Reader<'a>) -> Result<&'a [u8]> {
    match batch.counted()? {
        field if field.len() <= limit => Ok(field),
        field => {
            Err(Error::violation(format!("a {what} has {} bytes, and the limit is {limit}", field.len())))
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn frames_survive_the_wire_and_no_prefix_passes(id: u64, number: u64, tag: Tag, first: Vec<u8>, second: Vec<u8>) {
            let (first, second) = (&first[..], &second[..]);
            for frame in [
                Frame::Request { key: first, may_push: true },
                Frame::Cancel,
                Frame::Pull { offset: number, len: !number },
                Frame::Confirm,
                Frame::Inline { meta: first, data: second },
                Frame::Describe { meta: first, len: number, is_pushed: true, remote_key: second },
                Frame::Fail { error: first },
                Frame::Chunk { offset: number, len: !number },
                Frame::Streams { count: number as u8 },
                Frame::Ack { chunks: number },
                Frame::Reset { chunks: number },
                Frame::Confirmed,
                Frame::Verify,
                Frame::Checksum { sum: number },
                Frame::Credit { bytes: number },
                Frame::Message { tag, checksum: number, data: first },
                Frame::Push { tag, checksum: number, len: !number },
                Frame::Offer { tag, checksum: number, len: !number, lacks_credit: true, remote_key: second },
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
