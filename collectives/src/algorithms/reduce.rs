//! All-reduce of one tensor or of several fused, in an order that neither changes.
//!
//! A tensor has a segment for each rank, and [`Layout::order`](crate::layout::Layout::order) says how
//! each is reduced. Fusing puts the tensors' first segments together, then their second ones, and so
//! on, so every element stays in the segment that it would have had alone.

use std::ops::Range;

use tfwire::{Buffer, Bytes, Result};

use super::{Exchange, SMALL, concat, cut, logarithmic, pipeline};
use crate::Rank;
use crate::kernel::Kernel;

/// A tensor's segments, cut where TensorFlow's own ring cuts them. With [`owners`] that gives the
/// same bits as TensorFlow does.
fn segments(len: usize, element: usize, count: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let step = ((len / element).div_ceil(count) * element / 64 + 1) * 64;
    (0..count).map(move |index| (index * step).min(len)..((index + 1) * step).min(len))
}

/// The owner of each segment: the first segment starts at the first rank, and so ends at the last.
fn owners(ranks: &[Rank]) -> impl Iterator<Item = Rank> {
    ranks.iter().copied().cycle().skip(ranks.len() - 1).take(ranks.len())
}

pub(super) async fn all_reduce(
    exchange: Exchange<'_>,
    kernel: Kernel,
    tensors: &[Bytes],
) -> Result<Vec<Buffer>> {
    let (pool, size) = (exchange.wires.pool(), exchange.layout.ranks.len());
    let ranges: Vec<Vec<_>> =
        tensors.iter().map(|it| segments(it.len(), kernel.dtype.size(), size).collect()).collect();
    let lens: Vec<usize> = (0..size).map(|segment| ranges.iter().map(|it| it[segment].len()).sum()).collect();
    if let [tensor] = tensors {
        return Ok(vec![reduce(exchange, kernel, tensor.clone(), &lens).await?]);
    }

    let in_fused_order =
        || (0..size).flat_map(|segment| (0..tensors.len()).map(move |tensor| (tensor, segment)));
    let parts: Vec<_> =
        in_fused_order().map(|(it, segment)| &tensors[it][ranges[it][segment].clone()]).collect();
    let total = reduce(exchange, kernel, Bytes::from_owner(concat(pool, &parts)?), &lens).await?;
    let mut totals = tensors.iter().map(|tensor| pool.take(tensor.len())).collect::<Result<Vec<_>>>()?;
    let mut rest = &total[..];
    for (tensor, segment) in in_fused_order() {
        let range = ranges[tensor][segment].clone();
        let part;
        (part, rest) = rest.split_at(range.len());
        totals[tensor][range].copy_from_slice(part);
    }
    Ok(totals)
}

/// Reduces a tensor whose segments have these lengths.
async fn reduce(exchange: Exchange<'_>, kernel: Kernel, tensor: Bytes, lens: &[usize]) -> Result<Buffer> {
    let (layout, size) = (exchange.layout, lens.len());
    if tensor.len() * (size - 1) > SMALL {
        let segments = owners(&layout.ranks).zip(cut(&tensor, lens.iter().copied())).collect();
        return pipeline::all_reduce(exchange, kernel, segments).await;
    }
    // Each rank gets every tensor and does all the arithmetic, since partial sums would change the order.
    let mut total = exchange.wires.pool().take(tensor.len())?;
    let tensors = logarithmic::gather(exchange, tensor, &vec![total.len(); size]).await?;
    let mut start = 0;
    for (owner, &len) in owners(&layout.ranks).zip(lens).filter(|(_, len)| **len > 0) {
        let mut parts = layout.order(owner).map(|rank| &tensors[layout.index(rank)][start..][..len]);
        let segment = &mut total[start..][..len];
        segment.copy_from_slice(parts.next().expect("the owner takes part"));
        parts.for_each(|part| kernel.fold(segment, part));
        start += len;
    }
    kernel.finish(&mut total);
    Ok(total)
}
