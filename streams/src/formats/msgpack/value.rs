//! A msgpack document as a tree of bounded size, which borrows its strings from the frame.

use bytes::Bytes;
use rmp::Marker;
use tfwire::{Code, Result};

use crate::formats::checks::malformed;
use crate::formats::frame_reader::FrameReader;
use crate::path::MAX_DEPTH;

/// One byte of a message can encode a value that takes 32 bytes here, so their number is limited.
const MAX_VALUES: usize = 1 << 20;

pub(super) enum Value<'a> {
    Nil,
    Bool(bool),
    Integer(i128),
    Float(f64),
    /// Both str and bin: old senders pack any bytes as str.
    Bytes(&'a [u8]),
    List(Vec<Self>),
    Map(Vec<(Self, Self)>),
    Extension,
}

impl<'a> Value<'a> {
    pub(super) fn parse(frame: &'a Bytes) -> Result<Self> {
        let mut parser = Parser { frame: FrameReader::new(frame), values_left: MAX_VALUES };
        let value = parser.value(0)?;
        parser.frame.finish().map(|()| value)
    }

    pub(super) fn get(&self, wanted: &str) -> Option<&Self> {
        let Self::Map(entries) = self else { return None };
        entries.iter().find(|(key, _)| key.bytes() == Some(wanted.as_bytes())).map(|(_, value)| value)
    }

    pub(super) fn bytes(&self) -> Option<&'a [u8]> {
        if let Self::Bytes(bytes) = self { Some(bytes) } else { None }
    }

    pub(super) fn text(&self) -> Option<&'a str> {
        str::from_utf8(self.bytes()?).ok()
    }

    pub(super) fn size(&self) -> Option<usize> {
        if let Self::Integer(number) = *self { number.try_into().ok() } else { None }
    }

    pub(super) fn shape(&self) -> Option<Vec<usize>> {
        if let Self::List(sizes) = self { sizes.iter().map(Self::size).collect() } else { None }
    }
}

struct Parser<'a> {
    frame: FrameReader<'a>,
    values_left: usize,
}

impl<'a> Parser<'a> {
    fn value(&mut self, depth: usize) -> Result<Value<'a>> {
        // An array's map and shape are two levels more.
        if depth > MAX_DEPTH + 2 {
            return Err(malformed(format!("it nests over {MAX_DEPTH} deep")));
        }
        let too_many = || Code::ResourceExhausted.because(format!("it has over {MAX_VALUES} values"));
        self.values_left = self.values_left.checked_sub(1).ok_or_else(too_many)?;
        let marker = Marker::from_u8(self.frame.take(1)?[0]);
        let number = self.number(marker)?;
        let len = number as usize;
        use Marker::*;
        Ok(match marker {
            Null => Value::Nil,
            True | False => Value::Bool(marker == True),
            FixPos(_) | U8 | U16 | U32 | U64 => Value::Integer(number.into()),
            FixNeg(number) => Value::Integer(number.into()),
            I8 => Value::Integer((number as i8).into()),
            I16 => Value::Integer((number as i16).into()),
            I32 => Value::Integer((number as i32).into()),
            I64 => Value::Integer((number as i64).into()),
            F32 => Value::Float(f32::from_bits(number as u32).into()),
            F64 => Value::Float(f64::from_bits(number)),
            FixStr(_) | Str8 | Str16 | Str32 | Bin8 | Bin16 | Bin32 => Value::Bytes(self.frame.take(len)?),
            FixArray(_) | Array16 | Array32 => {
                Value::List((0..len).map(|_| self.value(depth + 1)).collect::<Result<_>>()?)
            }
            FixMap(_) | Map16 | Map32 => {
                let entry = |_| Ok((self.value(depth + 1)?, self.value(depth + 1)?));
                Value::Map((0..len).map(entry).collect::<Result<_>>()?)
            }
            FixExt1 | FixExt2 | FixExt4 | FixExt8 | FixExt16 | Ext8 | Ext16 | Ext32 => {
                self.frame.take(1 + len).map(|_| Value::Extension)?
            }
            Reserved => return Err(malformed(format!("byte {} is not msgpack", self.frame.position() - 1))),
        })
    }

    /// The length or the bits that are in a marker, or follow it.
    fn number(&mut self, marker: Marker) -> Result<u64> {
        use Marker::*;
        let width = match marker {
            FixPos(number) | FixStr(number) | FixArray(number) | FixMap(number) => return Ok(number.into()),
            FixExt1 | FixExt2 | FixExt4 | FixExt8 | FixExt16 => {
                return Ok(1 << (marker.to_u8() - FixExt1.to_u8()));
            }
            Null | True | False | FixNeg(_) | Reserved => 0,
            U8 | I8 | Str8 | Bin8 | Ext8 => 1,
            U16 | I16 | Str16 | Bin16 | Ext16 | Array16 | Map16 => 2,
            U32 | I32 | F32 | Str32 | Bin32 | Ext32 | Array32 | Map32 => 4,
            U64 | I64 | F64 => 8,
        };
        Ok(self.frame.take(width)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }
}
