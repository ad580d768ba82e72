//! Allocations whose size depends on a table. Where `Vec` would abort the process, these fail.

use tfwire::{Code, Result};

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
