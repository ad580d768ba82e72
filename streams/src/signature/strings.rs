//! A Python list of strings is sent as an element with a tensor for each string. If the signature expects one
//! tensor, they are stacked.

use bytes::{BufMut, Bytes};
use tfwire::{Pool, Result};

use super::shape::Shape;
use crate::element::{MAX_RANK, strings};
use crate::{Component, Dtype, Element, Step};

/// Stacks the element's tensors if they are a list of strings, unless the element already has the `expected`
/// shape.
pub(super) fn stack(element: &mut Element, dtype: Dtype, expected: &Shape, pool: &Pool) -> Result<()> {
    let Some(first) = element.components.first() else { return Ok(()) };
    let is_row = |(index, it): (usize, &Component)| {
        it.dtype == Dtype::String
            && !it.is_literal
            && it.shape == first.shape
            && it.path.0 == [Step::Index(index)]
    };
    let fits_as_it_is = element.components.len() == 1 && expected.check(&first.shape).is_ok();
    let is_list = first.shape.len() < MAX_RANK && element.components.iter().enumerate().all(is_row);
    if dtype != Dtype::String || fits_as_it_is || !is_list {
        return Ok(());
    }

    let in_a_row = first.shape.iter().product();
    let shape = [&[element.components.len()], &first.shape[..]].concat();
    let mut data = pool.take(element.components.iter().map(|row| row.data.len()).sum())?;
    let (mut lengths, mut bytes) =
        data.split_at_mut(element.components.len() * in_a_row * Dtype::String.size());
    for string in element.components.iter().filter_map(|row| strings(&row.data, in_a_row)).flatten() {
        lengths.put_u64_le(string.len() as u64);
        bytes.put_slice(string);
    }
    let data = Bytes::from_owner(data);
    element.components =
        vec![Component { path: 0.into(), dtype: Dtype::String, shape, data, is_literal: false }];
    Ok(())
}
