//! The types of items, and the ways in which NumPy and TensorFlow spell them.

use std::fmt;

use serde::Deserialize;
use tfwire::dtype::TABLE;
use tfwire::{Code, Error, Result};

/// The type of a tensor's items.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
#[expect(missing_docs, reason = "they are named as in NumPy")]
pub enum Dtype {
    Bool,
    Int8,
    Int16,
    Int32,
    Int64,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    Float16,
    Bfloat16,
    Float32,
    Float64,
    Complex64,
    Complex128,
    /// Bytes of any length. A tensor of them is each one's length as a `u64`, and then all the bytes.
    String,
}

impl Dtype {
    /// Every one.
    pub fn all() -> impl Iterator<Item = Self> {
        use Dtype::*;
        #[rustfmt::skip]
let all = [
            Bool, Int8, Int16, Int32, Int64, Uint8, Uint16, Uint32, Uint64,
            Float16, Bfloat16, Float32, Float64, Complex64, Complex128, String,
        ];
        all.into_iter()
    }

    /// As in NumPy and in TensorFlow's Python.
    pub fn name(self) -> &'static str {
        TABLE[self as usize].name
    }

    /// Its number in TensorFlow's `DataType`.
    pub fn number(self) -> u32 {
        TABLE[self as usize].tensorflow_number
    }

    /// The bytes of one item, or of one string's length.
    pub fn size(self) -> usize {
        TABLE[self as usize].size
    }

    /// NumPy's type string without the byte order, such as `f4`.
    pub(crate) fn code(self) -> Option<&'static str> {
        TABLE[self as usize].numpy_code
    }

    pub(crate) fn from_number(number: u64) -> Result<Self> {
        let found = Self::all().find(|dtype| u64::from(dtype.number()) == number);
        found.ok_or_else(|| Code::InvalidArgument.because(format!("dtype number {number} is not supported")))
    }

    /// Turns items from one byte order to the other.
    pub(crate) fn swap(self, items: &mut [u8]) {
        let halves = if matches!(self, Self::Complex64 | Self::Complex128) { 2 } else { 1 };
        items.chunks_exact_mut(self.size() / halves).for_each(<[u8]>::reverse);
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl TryFrom<String> for Dtype {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        Self::all().find(|dtype| dtype.name() == name).ok_or_else(|| unsupported(&name))
    }
}

/// How a sender has laid its items out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    Native(Dtype),
    BigEndian(Dtype),
    /// NumPy's `S`: strings of this many bytes, padded with zeros.
    Padded(usize),
    /// NumPy's `U`: strings of this many code points, padded with zeros.
    Utf32 {
        width: usize,
        is_big_endian: bool,
    },
}

impl Layout {
    /// Reads a name such as `float32` or a type string such as `>f4`.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let (is_big_endian, bare) = (text.starts_with('>'), text.strip_prefix(['<', '>', '=', '|']));
        let name = match bare.unwrap_or(text) {
            // TensorFlow's names in C++. Its `float` is not NumPy's, but only the length would tell.
            "half" => "float16",
            "float" | "single" => "float32",
            "double" => "float64",
            "?" | "bool_" => "bool",
            name => name,
        };
        let width = |kind: char| name.strip_prefix(kind)?.parse::<u32>().ok().map(|width| width as usize);
        if let Some(dtype) = Dtype::all().find(|it| it.name() == name || it.code() == Some(name)) {
            Ok(if is_big_endian && dtype != Dtype::String {
                Self::BigEndian(dtype)
            } else {
                Self::Native(dtype)
            })
        } else if let Some(width) = width('S') {
            Ok(Self::Padded(width))
        } else if let Some(width) = width('U') {
            Ok(Self::Utf32 { width, is_big_endian })
        } else {
            Err(unsupported(text))
        }
    }

    pub(crate) fn item_size(self) -> usize {
        match self {
            Self::Native(dtype) | Self::BigEndian(dtype) => dtype.size(),
            Self::Padded(width) => width,
            Self::Utf32 { width, .. } => 4 * width,
        }
    }
}

fn unsupported(name: &str) -> Error {
    Code::InvalidArgument
        .because(format!("the dtype \"{:.40}\" is not supported", name.escape_debug().to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_in_the_order_of_the_enum() {
        assert!(Dtype::all().enumerate().all(|(index, dtype)| dtype as usize == index));
    }

    #[test]
    fn types_are_read_by_name_and_by_type_string() {
        for (text, layout) in [
            ("float32", Layout::Native(Dtype::Float32)),
            ("float", Layout::Native(Dtype::Float32)),
            ("<f4", Layout::Native(Dtype::Float32)),
            (">c16", Layout::BigEndian(Dtype::Complex128)),
            ("|b1", Layout::Native(Dtype::Bool)),
            ("u4", Layout::Native(Dtype::Uint32)),
            ("|S5", Layout::Padded(5)),
            (">U3", Layout::Utf32 { width: 3, is_big_endian: true }),
        ] {
            assert_eq!(Layout::parse(text), Ok(layout));
        }
        for text in ["", "object", "|O", "<M8[s]", "f16", "S", "S-1", "<<f4"] {
            assert_eq!(Layout::parse(text).unwrap_err().code, Code::InvalidArgument, "{text}");
        }
    }
}
