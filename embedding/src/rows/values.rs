//! Rows as they are stored. All arithmetic on them is in float32.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::support::prefetch::prefetch;

/// A shard of either precision.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Values<'a> {
    /// Four bytes each.
    Float32(&'a [f32]),
    /// Two bytes each.
    Float16(&'a [f16]),
}

/// The same, where it is to be written.
#[derive(Debug)]
#[non_exhaustive]
pub enum ValuesMut<'a> {
    /// Four bytes each.
    Float32(&'a mut [f32]),
    /// Two bytes each. What is written is rounded to the nearest.
    Float16(&'a mut [f16]),
}

pub(crate) trait AsValues {
    fn as_values(&self) -> Values<'_>;
}

impl AsValues for Values<'_> {
    fn as_values(&self) -> Values<'_> {
        *self
    }
}

impl AsValues for ValuesMut<'_> {
    #[inline(always)]
    fn as_values(&self) -> Values<'_> {
        match self {
            Self::Float32(values) => Values::Float32(values),
            Self::Float16(values) => Values::Float16(values),
        }
    }
}

impl<'a> Values<'a> {
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Float32(values) => values.len(),
            Self::Float16(values) => values.len(),
        }
    }

    pub(crate) fn address(self) -> usize {
        match self {
            Self::Float32(values) => values.as_ptr().addr(),
            Self::Float16(values) => values.as_ptr().addr(),
        }
    }

    #[inline(always)]
    pub(crate) fn prefetch(self, range: Range<usize>) {
        match self {
            Self::Float32(values) => prefetch(&values[range]),
            Self::Float16(values) => prefetch(&values[range]),
        }
    }

    /// The values in `range`. Float16 values are converted into `scratch`.
    #[inline(always)]
    pub(crate) fn get(self, range: Range<usize>, scratch: &'a mut Vec<f32>) -> &'a [f32] {
        match self {
            Self::Float32(values) => &values[range],
            Self::Float16(values) => widen(&values[range], scratch),
        }
    }

    /// Fills `out` with the values from `start` on.
    pub(crate) fn copy_to(self, start: usize, out: &mut [f32]) {
        match self {
            Self::Float32(values) => out.copy_from_slice(&values[start..][..out.len()]),
            Self::Float16(values) => values[start..][..out.len()].convert_to_f32_slice(out),
        }
    }
}

impl ValuesMut<'_> {
    pub(crate) fn reborrow(&mut self) -> ValuesMut<'_> {
        match self {
            Self::Float32(values) => ValuesMut::Float32(values),
            Self::Float16(values) => ValuesMut::Float16(values),
        }
    }

    /// Splits it into chunks of `len` values. The last may be shorter.
    pub(crate) fn chunks(self, len: usize) -> Vec<Self> {
        match self {
            Self::Float32(values) => values.chunks_mut(len).map(Self::Float32).collect(),
            Self::Float16(values) => values.chunks_mut(len).map(Self::Float16).collect(),
        }
    }

    /// Overwrites the values from `start` on.
    pub(crate) fn copy_from(&mut self, start: usize, source: &[f32]) {
        match self {
            Self::Float32(values) => values[start..][..source.len()].copy_from_slice(source),
            Self::Float16(values) => values[start..][..source.len()].convert_from_f32_slice(source),
        }
    }

    /// Lets `action` change the values in `range`: in place, or for float16 by way of `scratch`.
    #[inline(always)]
    pub(crate) fn edit(
        &mut self,
        range: Range<usize>,
        scratch: &mut Vec<f32>,
        action: impl FnOnce(&mut [f32]),
    ) {
        // One call for both kinds, so that it is inlined.
        action(match self {
            Self::Float32(values) => &mut values[range.clone()],
            Self::Float16(values) => widen(&values[range.clone()], scratch),
        });
        if let Self::Float16(values) = self {
            values[range].convert_from_f32_slice(scratch);
        }
    }
}

fn widen<'a>(values: &[f16], scratch: &'a mut Vec<f32>) -> &'a mut [f32] {
    scratch.resize(values.len(), 0.0);
    values.convert_to_f32_slice(scratch);
    scratch
}
