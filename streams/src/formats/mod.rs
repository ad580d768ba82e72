//! The formats that encode an element as the frames of a message. Nothing here touches a socket.

mod builder;
mod checks;
mod encoder;
mod frame_reader;
mod json;
mod msgpack;
mod tenbin;
mod wire;
mod zmq_ops;

use std::fmt;
use std::str::FromStr;

use bytes::Bytes;
use serde::Deserialize;
use tfwire::{Code, Error, Pool, Result};

use self::builder::Builder;
use self::checks::{malformed, pickle};
pub(crate) use self::encoder::Encoder;
use crate::element::MAX_COMPONENTS;
use crate::errors::within;
use crate::{Array, Element, Signature};

/// An encoding of elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Format {
    /// tensorcom's: a frame for each header and for each array. To a reader it means either framing.
    Tenbin,
    /// The same in one frame, as in `.ten` files.
    TenbinSingle,
    /// nvda-zmq-op's: msgpack, with maps of `_shape`, `_dtype` and `_data` or `_part`.
    Nvzmq,
    /// tensorpack's `zmq_ops`: one frame of integers and bytes.
    ZmqOps,
    /// msgpack, with arrays as msgpack-numpy packs them.
    MsgpackNumpy,
    /// pyzmq's recipe: a frame of JSON, and then a frame for each array.
    Json,
    /// tfwire's own, which carries every element as it is.
    Wire,
}

impl Format {
    /// Every format.
    pub const ALL: [Self; 7] = [
        Self::Tenbin,
        Self::TenbinSingle,
        Self::Nvzmq,
        Self::ZmqOps,
        Self::MsgpackNumpy,
        Self::Json,
        Self::Wire,
    ];

    /// What [`from_str`](Self::from_str) reads.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tenbin => "tenbin",
            Self::TenbinSingle => "tenbin-single",
            Self::Nvzmq => "nvzmq",
            Self::ZmqOps => "zmq-ops",
            Self::MsgpackNumpy => "msgpack-numpy",
            Self::Json => "json",
            Self::Wire => "wire",
        }
    }

    /// Writes the frames of a message.
    pub fn encode(self, arrays: &[Array<'_>], pool: &Pool) -> Result<Vec<Bytes>> {
        let encoder = self.lay_out(arrays)?;
        let mut buffer = pool.take(encoder.len())?;
        encoder.write(&mut buffer);
        let whole = Bytes::from_owner(buffer);
        Ok(encoder.frames().into_iter().map(|range| whole.slice(range)).collect())
    }

    pub(crate) fn lay_out<'a>(self, arrays: &'a [Array<'a>]) -> Result<Encoder<'a>> {
        if !(1..=MAX_COMPONENTS).contains(&arrays.len()) {
            let problem = format!("an element has 1 to {MAX_COMPONENTS} arrays, not {}", arrays.len());
            return Err(Code::InvalidArgument.because(problem));
        }
        if let Some(array) = arrays.iter().find(|array| self != Self::Wire && array.is_unsendable()) {
            return Err(array.refuse(String::from_utf8_lossy(array.strings().next().unwrap_or_default())));
        }
        let mut encoder = Encoder::default();
        let written = match self {
            Self::Tenbin => tenbin::write_multipart(arrays, &mut encoder),
            Self::TenbinSingle => tenbin::write_single(arrays, &mut encoder),
            Self::Nvzmq => msgpack::write_nvzmq(arrays, &mut encoder),
            Self::ZmqOps => zmq_ops::write(arrays, &mut encoder),
            Self::MsgpackNumpy => msgpack::write_numpy(arrays, &mut encoder),
            Self::Json => json::write(arrays, &mut encoder),
            Self::Wire => wire::write(arrays, &mut encoder),
        };
        written.map(|()| encoder).map_err(|cause| within(self, cause))
    }

    /// Guesses the format from the start of a message, which may still turn out to be malformed.
    fn recognise(frames: &[Bytes]) -> Option<Self> {
        let first = frames.first()?;
        // zmq_ops has no magic number, and its leading count can look like another format's, so it is tried
        // first.
        let zmq_ops = zmq_ops::resemblance(frames);
        Some(match first[..] {
            _ if zmq_ops == Some(true) => Self::ZmqOps,
            _ if first.starts_with(wire::MAGIC) => Self::Wire,
            _ if first.starts_with(tenbin::MAGIC) => Self::TenbinSingle,
            _ if tenbin::is_header(first) => Self::Tenbin,
            _ if json::is_header(first) => Self::Json,
            [0x81..=0x9f | 0xdc..=0xdf, ..] if msgpack::is_nvzmq(first) => Self::Nvzmq,
            [0x81..=0x9f | 0xdc..=0xdf, ..] => Self::MsgpackNumpy,
            _ => zmq_ops.map(|_| Self::ZmqOps)?,
        })
    }

    fn read(self, frames: &[Bytes], mut builder: Builder<'_>) -> Result<Element> {
        let read = match self {
            Self::Tenbin | Self::TenbinSingle => tenbin::read(frames, &mut builder),
            Self::Nvzmq => msgpack::read_nvzmq(frames, &mut builder),
            Self::ZmqOps => zmq_ops::read(frames, &mut builder),
            Self::MsgpackNumpy => msgpack::read_numpy(frames, &mut builder),
            Self::Json => json::read(frames, &mut builder),
            Self::Wire => wire::read(frames, &mut builder),
        };
        read.and_then(|()| builder.finish()).map_err(|cause| within(self, cause))
    }
}

/// Reads a message, in the format that is given or else in the one that it is recognised as.
///
/// Its tensors may have `limit` bytes in all. Large ones share the frames' memory where it is aligned.
pub fn decode(
    frames: &[Bytes],
    format: Option<Format>,
    limit: usize,
    pool: &Pool,
) -> Result<(Format, Element)> {
    decode_for(None, frames, format, limit, pool)
}

/// As [`decode`]. What is under a key that the signature ignores need not be a tensor.
pub(crate) fn decode_for(
    signature: Option<&Signature>,
    frames: &[Bytes],
    format: Option<Format>,
    limit: usize,
    pool: &Pool,
) -> Result<(Format, Element)> {
    // A first frame that matches no format is taken for a PUB/SUB topic.
    let recognise = |skip| frames.get(skip..).and_then(|it| Some((it, Some(Format::recognise(it)?))));
    let (frames, recognised) = recognise(0).or_else(|| recognise(1)).unwrap_or((frames, None));
    let Some(first) = frames.first() else { return Err(malformed("a message has no frames")) };
    if recognised.is_none() && frames.iter().take(2).any(|frame| matches!(frame[..], [0x80, 2..=5, ..])) {
        return Err(pickle());
    }
    let Some(format) = format.or(recognised) else {
        let start = first[..first.len().min(16)].escape_ascii();
        let count = frames.len();
        return Err(malformed(format!(
            "unknown format: the message has {count} frame(s) and starts b\"{start}\""
        )));
    };
    Ok((format, format.read(frames, Builder::new(signature, pool, limit))?))
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let spelled = name.trim().to_lowercase().replace('_', "-");
        Self::ALL.into_iter().find(|format| format.name() == spelled).ok_or_else(|| {
            let known = Self::ALL.map(Self::name).join(", ");
            Code::InvalidArgument.because(format!("no format is named {name:?}; there are {known}"))
        })
    }
}

impl TryFrom<String> for Format {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        name.parse()
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} format", self.name())
    }
}
