//! The header of SparseOperationKit's files, and the encoding of the numbers after it.

use std::ops::Range;

pub(super) const LEN: usize = 296;
const TABLE: Range<usize> = 0..256;
const KIND: Range<usize> = 256..260;
const SLOT: Range<usize> = 260..292;
const NUMBER: Range<usize> = 292..296;

/// What a file holds.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Contents<'a> {
    Keys,
    Weights,
    Slot(&'a str),
}

/// The type of a file's numbers, which are little-endian. The order gives the header's codes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum NumberType {
    Int32,
    Int64,
    Uint32,
    Uint64,
    Float16,
    Float32,
    Float64,
}

impl NumberType {
    const ALL: [Self; 7] =
        [Self::Int32, Self::Int64, Self::Uint32, Self::Uint64, Self::Float16, Self::Float32, Self::Float64];

    pub(super) fn size(self) -> usize {
        match self {
            Self::Float16 => 2,
            Self::Int32 | Self::Uint32 | Self::Float32 => 4,
            Self::Int64 | Self::Uint64 | Self::Float64 => 8,
        }
    }

    fn is_float(self) -> bool {
        matches!(self, Self::Float16 | Self::Float32 | Self::Float64)
    }

    /// Appends the numbers in `bytes` to `out`, which has room for them.
    pub(super) fn decode_keys(self, bytes: &[u8], out: &mut Vec<i64>) {
        match self {
            Self::Int32 => decode(bytes, out, |it| i32::from_le_bytes(it).into()),
            Self::Uint32 => decode(bytes, out, |it| u32::from_le_bytes(it).into()),
            _ => decode(bytes, out, i64::from_le_bytes),
        }
    }

    /// As [`decode_keys`](Self::decode_keys), for the values of rows.
    pub(super) fn decode_values(self, bytes: &[u8], out: &mut Vec<f32>) {
        match self {
            Self::Float16 => decode(bytes, out, |it| half::f16::from_le_bytes(it).into()),
            Self::Float64 => decode(bytes, out, |it| f64::from_le_bytes(it) as f32),
            _ => decode(bytes, out, f32::from_le_bytes),
        }
    }
}

fn decode<const N: usize, T>(bytes: &[u8], out: &mut Vec<T>, convert: impl Fn([u8; N]) -> T) {
    out.extend(bytes.as_chunks().0.iter().copied().map(convert));
}

impl Contents<'_> {
    pub(super) fn header(self, number: NumberType) -> [u8; LEN] {
        let (kind, slot) = match self {
            Self::Keys => (0u32, ""),
            Self::Weights => (1, ""),
            Self::Slot(name) => (2, name),
        };
        let (mut header, slot) = ([b' '; LEN], &slot.as_bytes()[..slot.len().min(SLOT.len())]);
        header[KIND].copy_from_slice(&kind.to_be_bytes());
        header[SLOT.end - slot.len()..SLOT.end].copy_from_slice(slot);
        header[NUMBER].copy_from_slice(&(number as u32).to_be_bytes());
        header
    }

    /// The type that a header gives, if it is one for these contents.
    pub(super) fn number_in(self, header: &[u8; LEN]) -> Option<NumberType> {
        let fits = |number: &NumberType| {
            number.is_float() != (self == Self::Keys)
                && self.header(*number)[TABLE.end..] == header[TABLE.end..]
        };
        NumberType::ALL.into_iter().find(fits).filter(|_| !header[TABLE].iter().any(u8::is_ascii_control))
    }
}
