//! Plain numbers have no type of their own, so they take the signature's if they fit in it.

use bytes::{Buf, Bytes};
use half::{bf16, f16};
use tfwire::{Pool, Result};

use super::shape::mismatch;
use crate::{Component, Dtype};

/// Converts a literal, or leaves it as it is if its kind of number never becomes a `dtype`.
pub(super) fn convert(component: &mut Component, dtype: Dtype, pool: &Pool) -> Result<()> {
    let (from, is_integer) = (component.dtype, matches!(component.dtype, Dtype::Int64 | Dtype::Uint64));
    let is_allowed = match dtype {
        _ if component.data.is_empty() => true,
        Dtype::Bool | Dtype::String | Dtype::Complex64 | Dtype::Complex128 => false,
        Dtype::Float16 | Dtype::Bfloat16 | Dtype::Float32 | Dtype::Float64 => {
            is_integer || from == Dtype::Float64
        }
        _ => is_integer,
    };
    if !is_allowed {
        return Ok(());
    }
    let mut converted = pool.take(component.data.len() / from.size() * dtype.size())?;
    for (mut item, out) in
        component.data.chunks_exact(from.size()).zip(converted.chunks_exact_mut(dtype.size()))
    {
        let (integer, float) = match from {
            Dtype::Float64 => (None, item.get_f64_le()),
            Dtype::Int64 => whole(item.get_i64_le().into()),
            _ => whole(item.get_u64_le().into()),
        };
        let bits = bits(integer, float, dtype)
            .ok_or_else(|| mismatch(format!("{float} does not fit in {dtype}")))?;
        out.copy_from_slice(&bits.to_le_bytes()[..dtype.size()]);
    }
    component.dtype = dtype;
    component.data = Bytes::from_owner(converted);
    // On a string the flag would mean a value that could not be sent.
    component.is_literal = dtype != Dtype::String;
    Ok(())
}

fn whole(number: i128) -> (Option<i128>, f64) {
    (Some(number), number as f64)
}

/// The number as a `dtype`, in the low bytes. A float is rounded, but not to infinity.
fn bits(integer: Option<i128>, float: f64, dtype: Dtype) -> Option<u64> {
    let width = 8 * dtype.size();
    let (bits, is_finite) = match dtype {
        Dtype::Float16 => (f16::from_f64(float).to_bits().into(), f16::from_f64(float).is_finite()),
        Dtype::Bfloat16 => (bf16::from_f64(float).to_bits().into(), bf16::from_f64(float).is_finite()),
        Dtype::Float32 => ((float as f32).to_bits().into(), (float as f32).is_finite()),
        Dtype::Float64 => return Some(float.to_bits()),
        Dtype::Int8 | Dtype::Int16 | Dtype::Int32 | Dtype::Int64 => {
            return integer
                .filter(|it| (-1 << (width - 1)..1 << (width - 1)).contains(it))
                .map(|it| it as u64);
        }
        _ => return integer.filter(|it| (0..1 << width).contains(it)).map(|it| it as u64),
    };
    (is_finite || !float.is_finite()).then_some(bits)
}
