//! Sparse and ragged tensors, as the dense ones that they are sent as.
//!
//! TensorFlow's kernels trust their indices, so those are checked here.

use bytes::Buf;
use tfwire::Result;

use super::shape::{Shape, mismatch};
use crate::{Component, Dtype};

/// One of the dense tensors of a composite: its key if it is sent in a dict, its type and its shape.
type DenseComponent = (&'static str, Dtype, Shape);

pub(super) fn sparse_components(dtype: Dtype, shape: &Shape) -> Vec<DenseComponent> {
    let rank = shape.0.as_ref().map(Vec::len);
    vec![
        ("indices", Dtype::Int64, Shape(Some(vec![None, rank]))),
        ("values", dtype, Shape(Some(vec![None]))),
        ("dense_shape", Dtype::Int64, Shape(Some(vec![rank]))),
    ]
}

pub(super) fn ragged_components(
    dtype: Dtype,
    shape: &Shape,
    rank: usize,
    splits: Dtype,
) -> Vec<DenseComponent> {
    let inner =
        shape.0.as_ref().map(|lens| [None].iter().chain(lens.iter().skip(1 + rank)).copied().collect());
    let splits = (if rank == 1 { "row_splits" } else { "" }, splits, Shape(Some(vec![None])));
    [("values", dtype, if rank == 0 { shape.clone() } else { Shape(inner) })]
        .into_iter()
        .chain(std::iter::repeat_n(splits, rank))
        .collect()
}

pub(super) fn check_sparse(components: &[Component], shape: &Shape) -> Result<()> {
    let (indices, values, dense_shape) = (&components[0], &components[1], &components[2]);
    let expected = [values.shape[0], dense_shape.shape[0]];
    if indices.shape != expected {
        return Err(mismatch(format!("its indices have the shape {:?}, not {expected:?}", indices.shape)));
    }
    let lens = integers(dense_shape).map(usize::try_from).collect::<std::result::Result<Vec<_>, _>>();
    let lens = lens.map_err(|_| mismatch("its dense shape is negative"))?;
    shape.check(&lens)?;
    match integers(indices).zip(lens.iter().cycle()).find(|&(index, &len)| !(0..len as i64).contains(&index))
    {
        Some((index, _)) => Err(mismatch(format!("the index {index} is outside its dense shape {lens:?}"))),
        None => Ok(()),
    }
}

pub(super) fn check_ragged(components: &[Component], shape: &Shape) -> Result<()> {
    let (values, splits) = (&components[0], &components[1..]);
    let mut items = *values.shape.first().ok_or_else(|| mismatch("its values are a scalar"))?;
    for (axis, splits) in splits.iter().enumerate().rev() {
        let mut lengths =
            integers(splits).zip(integers(splits).skip(1)).map(|(start, end)| end.checked_sub(start));
        let ends = (integers(splits).next(), integers(splits).next_back());
        if ends != (Some(0), Some(items as i64))
            || lengths.clone().any(|len| len.is_none_or(i64::is_negative))
        {
            return Err(mismatch(format!("its row splits {axis} do not rise from 0 to {items}")));
        }
        if let Some(uniform) = shape.dimension(axis + 1)
            && lengths.any(|len| len != Some(uniform as i64))
        {
            return Err(mismatch(format!("its rows differ in length from the signature's {shape}")));
        }
        items = splits.shape[0] - 1;
    }
    if shape.dimension(0).is_some_and(|rows| rows != items) {
        return Err(mismatch(format!("it has {items} rows, and the signature says {shape}")));
    }
    Ok(())
}

fn integers(component: &Component) -> impl DoubleEndedIterator<Item = i64> + Clone {
    let size = component.dtype.size().min(size_of::<i64>());
    component.data.chunks_exact(size).map(move |mut item| item.get_int_le(size))
}
