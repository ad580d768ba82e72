//! The shape that a signature expects.

use std::fmt;

use serde::Deserialize;
use tfwire::{Code, Error, Result};

/// The rank, and any dimension, may be unknown.
#[derive(Clone, Debug, Default, Deserialize)]
pub(super) struct Shape(pub(super) Option<Vec<Option<usize>>>);

impl Shape {
    pub(super) fn check(&self, shape: &[usize]) -> Result<()> {
        let fits = |known: &Vec<Option<usize>>| {
            known.len() == shape.len()
                && known.iter().zip(shape).all(|(known, &len)| known.unwrap_or(len) == len)
        };
        if self.0.as_ref().is_none_or(fits) {
            return Ok(());
        }
        Err(mismatch(format!("its shape is {shape:?}, and the signature says {self}")))
    }

    pub(super) fn dimension(&self, axis: usize) -> Option<usize> {
        *self.0.as_ref()?.get(axis)?
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lens = self.0.iter().flatten().map(|len| len.map_or("None".into(), |len| len.to_string()));
        write!(f, "[{}]", lens.collect::<Vec<_>>().join(", "))
    }
}

pub(super) fn mismatch(why: impl Into<String>) -> Error {
    Code::InvalidArgument.because(why)
}
