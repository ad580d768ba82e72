//! The options of a dynamic table.

use crate::rows::initializer::{Initializer, Sampler};

/// The basic options of a [`DynamicTable`](super::DynamicTable).
#[derive(Clone, Copy, Debug)]
pub struct DynamicOptions {
    /// The length of a row.
    pub dimension: usize,
    /// Makes the row of a key that is read for the first time, or again after it was evicted.
    pub initializer: Initializer,
    /// The most keys. Beyond that, a new key evicts the one that was least recently read or inserted.
    pub capacity: Option<usize>,
    /// Whether lookups refuse wider ids, and dumps have 32-bit keys.
    pub has_int32_keys: bool,
}

/// All the options of a dynamic table: the [`DynamicOptions`], and further ones.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DynamicConfig {
    /// The length of a row.
    pub dimension: usize,
    /// As [`DynamicOptions::initializer`].
    pub sampler: Sampler,
    /// As [`DynamicOptions::capacity`].
    pub capacity: Option<usize>,
    /// As [`DynamicOptions::has_int32_keys`].
    pub has_int32_keys: bool,
    /// Whether its rows are float16. An optimizer's slots for it are float32 all the same.
    pub is_float16: bool,
    /// Whether it records when each row was last written, which takes 8 more bytes a key.
    pub tracks_changes: bool,
    /// The probability that [`UnknownKeys::Filter`](super::UnknownKeys::Filter) admits a key at one lookup.
    pub admission: f32,
}

impl DynamicConfig {
    /// For a float32 table without a capacity, whose filter admits every key.
    pub fn new(dimension: usize, sampler: Sampler) -> Self {
        Self {
            dimension,
            sampler,
            capacity: None,
            has_int32_keys: false,
            is_float16: false,
            tracks_changes: false,
            admission: 1.0,
        }
    }
}

impl From<DynamicOptions> for DynamicConfig {
    fn from(DynamicOptions { dimension, initializer, capacity, has_int32_keys }: DynamicOptions) -> Self {
        Self { capacity, has_int32_keys, ..Self::new(dimension, initializer.into()) }
    }
}
