//! A row for each key of a stripe: of the table itself, or of one of an optimizer's slots for it.

use tfwire::Result;

use super::arena::Arena;
use crate::rows::initializer::Sampler;
use crate::rows::values::ValuesMut;

pub(super) struct RowArray {
    /// Each word holds one float32 value or two float16 values.
    words: Arena<f32>,
    dimension: usize,
    is_float16: bool,
    pub(super) sampler: Sampler,
}

impl RowArray {
    pub(super) fn new(dimension: usize, is_float16: bool, sampler: Sampler) -> Self {
        Self { words: Arena::default(), dimension, is_float16, sampler }
    }

    /// An array with the same settings and no rows.
    pub(super) fn emptied(&self) -> Self {
        Self::new(self.dimension, self.is_float16, self.sampler)
    }

    pub(super) fn reserve(&mut self, rows: usize) -> Result<()> {
        self.words.reserve(self.words_in(rows))
    }

    pub(super) fn grow_to(&mut self, rows: usize) -> Result<()> {
        self.words.grow_to(self.words_in(rows))
    }

    pub(super) fn values(&mut self) -> ValuesMut<'_> {
        match self.is_float16 {
            true => ValuesMut::Float16(bytemuck::cast_slice_mut(&mut self.words)),
            false => ValuesMut::Float32(&mut self.words),
        }
    }

    /// The values of a slot, which is always float32.
    pub(super) fn floats(&mut self) -> &mut [f32] {
        &mut self.words
    }

    pub(super) fn edit(&mut self, row: usize, scratch: &mut Vec<f32>, action: impl FnOnce(&mut [f32])) {
        let range = row * self.dimension..(row + 1) * self.dimension;
        self.values().edit(range, scratch, action);
    }

    /// Gives a row the initial values for `key`.
    pub(super) fn initialize(&mut self, row: usize, key: i64, scratch: &mut Vec<f32>) {
        let sampler = self.sampler;
        self.edit(row, scratch, |values| sampler.fill(key, values));
    }

    fn words_in(&self, rows: usize) -> usize {
        rows.saturating_mul(self.dimension).div_ceil(if self.is_float16 { 2 } else { 1 })
    }
}
