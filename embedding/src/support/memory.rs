//! Allocations whose size depends on a table. They return an error where `Vec` would abort the process.

use tfwire::{Buffer, Code, Pool, Result};

/// Makes room for `more` elements.
#[inline]
pub(crate) fn reserve<T>(vector: &mut Vec<T>, more: usize) -> Result<()> {
    vector.try_reserve(more).map_err(|_| {
        let bytes = more.saturating_mul(size_of::<T>());
        Code::ResourceExhausted.because(format!("no memory for {bytes} more bytes to work on a table"))
    })
}

pub(crate) fn with_capacity<T>(capacity: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    reserve(&mut vector, capacity)?;
    Ok(vector)
}

pub(crate) fn zeros<T: Clone + Default>(len: usize) -> Result<Vec<T>> {
    let mut vector = with_capacity(len)?;
    vector.resize(len, T::default());
    Ok(vector)
}

/// An uninitialised buffer for `rows` rows of `T`.
pub(crate) fn array<T>(pool: &Pool, rows: usize, dimension: usize) -> Result<Buffer> {
    let len = rows.checked_mul(dimension).and_then(|len| len.checked_mul(size_of::<T>()));
    let too_large = || Code::ResourceExhausted.because(format!("no memory for {rows} x {dimension} floats"));
    pool.take(len.ok_or_else(too_large)?)
}

pub(crate) fn floats(pool: &Pool, rows: usize, dimension: usize) -> Result<Buffer> {
    array::<f32>(pool, rows, dimension)
}
