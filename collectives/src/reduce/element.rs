//! What tensors are made of, and how their elements combine.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tfwire::dtype::TABLE;
use tfwire::{Code, Error};

/// The type of a tensor's elements. As text it has NumPy's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say it all")]
#[rustfmt::skip]
pub enum DType {
    Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64, C64, C128,
}

impl DType {
    /// Every one.
    pub const ALL: &[Self] = {
        use DType::*;
        &[Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64, C64, C128]
    };

    /// An element's bytes.
    pub const fn size(self) -> usize {
        TABLE[self as usize].size
    }

    const fn name(self) -> &'static str {
        TABLE[self as usize].name
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = Self::ALL.iter().copied().find(|dtype| dtype.name() == name);
        found.ok_or_else(|| Code::InvalidArgument.because(format!("collectives do not carry {name}")))
    }
}

/// How the ranks' elements become one. Integers wrap round, and a NaN always wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reduction {
    /// The sum.
    Sum,
    /// The sum, divided by the size of the group. Integers are rounded towards zero.
    Average,
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// The product.
    Product,
}

impl Reduction {
    const NAMES: [(Self, &str); 5] = [
        (Self::Sum, "sum"),
        (Self::Average, "average"),
        (Self::Min, "min"),
        (Self::Max, "max"),
        (Self::Product, "product"),
    ];

    pub(crate) fn applies_to(self, dtype: DType) -> bool {
        match dtype {
            DType::Bool => matches!(self, Self::Min | Self::Max),
            DType::C64 | DType::C128 => matches!(self, Self::Sum | Self::Average),
            _ => true,
        }
    }
}

impl fmt::Display for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize].1)
    }
}

impl FromStr for Reduction {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = Self::NAMES.iter().find(|it| it.1 == name).map(|it| it.0);
        found.ok_or_else(|| Code::InvalidArgument.because(format!("there is no reduction {name:?}")))
    }
}
