//! Large tensors: each segment takes the way that the [`Layout`](crate::layout::Layout) gives it, in
//! pieces, so that moving one overlaps reducing another.
//!
//! A round is one piece of every segment, and a few rounds are under way at a time. Every rank starts
//! them in order, so the oldest unfinished one is under way everywhere, and none can deadlock.

use std::sync::Arc;

use futures::future::try_join_all;
use futures::stream::{self, FuturesOrdered, StreamExt, TryStreamExt};
use tfwire::{Buffer, Bytes, Result};

use super::Exchange;
use crate::Rank;
use crate::kernel::Kernel;
use crate::layout::Duty;
use crate::patch::Patch;

/// Small enough to be reduced from the cache that it has just landed in.
const PIECE: usize = 512 << 10;
const ROUNDS_AT_ONCE: usize = 4;

/// A segment, or a piece of one.
struct Piece {
    duty: Arc<Duty>,
    /// This and the next number tell its messages from those of other pieces.
    part: usize,
    /// This rank's part of it, if it has one.
    input: Bytes,
    /// Where the finished piece goes, if this rank wants it.
    output: Patch,
}

/// `segments` are in the tensor's order, each with its owner.
pub(super) async fn all_reduce(
    exchange: Exchange<'_>,
    kernel: Kernel,
    segments: Vec<(Rank, Bytes)>,
) -> Result<Buffer> {
    let segments = segments.into_iter().map(|(owner, input)| (owner, input.len(), input)).collect();
    in_rounds(exchange, segments, |Piece { duty, part, input, output }| async move {
        let output = reduce(exchange, kernel, &duty, part, input, output).await?;
        pass_on(exchange, &duty, part + 1, output).await
    })
    .await
}

/// `shares` has one for each rank.
pub(super) async fn reduce_scatter(
    exchange: Exchange<'_>,
    kernel: Kernel,
    shares: Vec<Bytes>,
) -> Result<Buffer> {
    let wanted = |owner, share: &Bytes| if owner == exchange.rank { share.len() } else { 0 };
    let segments =
        shares.into_iter().enumerate().map(|(owner, it)| (owner, wanted(owner, &it), it)).collect();
    in_rounds(exchange, segments, |Piece { duty, part, input, output }| async move {
        reduce(exchange, kernel, &duty, part, input, output).await.map(drop)
    })
    .await
}

/// Puts together segments of these owners and lengths. `own` is this rank's, if it owns one.
pub(super) async fn spread(
    exchange: Exchange<'_>,
    own: &Bytes,
    segments: impl Iterator<Item = (Rank, usize)>,
) -> Result<Buffer> {
    let input = |owner| if owner == exchange.rank { own.clone() } else { Bytes::new() };
    let segments = segments.map(|(owner, len)| (owner, len, input(owner))).collect();
    in_rounds(exchange, segments, |Piece { duty, part, input, mut output }| async move {
        if duty.gets_from.is_none() {
            output.copy_from_slice(&input);
        }
        pass_on(exchange, &duty, part, output).await
    })
    .await
}

/// Does `work` on every piece of the segments, each given as owner, length in the output, and input.
async fn in_rounds<F: Future<Output = Result<()>>>(
    exchange: Exchange<'_>,
    segments: Vec<(Rank, usize, Bytes)>,
    work: impl Fn(Piece) -> F,
) -> Result<Buffer> {
    let (mut output, whole) = Patch::output(exchange.wires.pool(), segments.iter().map(|it| it.1).sum())?;
    let mut rests: Vec<_> = segments
        .into_iter()
        .map(|(owner, len, input)| {
            let duty = Arc::new(exchange.layout.duty(exchange.rank, owner));
            Piece { duty, part: 0, input, output: output.take_front(len) }
        })
        .collect();
    drop(output);

    let mut parts = (0..).step_by(2);
    let rounds = std::iter::from_fn(move || {
        rests.retain(|rest| !rest.input.is_empty() || !rest.output.is_empty());
        let pieces = rests.iter_mut().zip(&mut parts).map(|(rest, part)| rest.take_front(part));
        Some(pieces.collect::<Vec<_>>()).filter(|pieces| !pieces.is_empty())
    });
    let work = &work;
    stream::iter(rounds.map(Ok))
        .try_for_each_concurrent(ROUNDS_AT_ONCE, |pieces| async move {
            try_join_all(pieces.into_iter().map(work).collect::<Vec<_>>()).await.map(drop)
        })
        .await?;
    Ok(whole.await)
}

impl Piece {
    fn take_front(&mut self, part: usize) -> Self {
        let input = self.input.split_to(self.input.len().min(PIECE));
        Self { duty: self.duty.clone(), part, input, output: self.output.take_front(PIECE) }
    }
}

/// This rank's step in reducing a piece. At the owner, `output` comes back finished.
async fn reduce(
    exchange: Exchange<'_>,
    kernel: Kernel,
    duty: &Duty,
    part: usize,
    input: Bytes,
    mut output: Patch,
) -> Result<Patch> {
    match duty.passes_to {
        Some(next) if duty.gathers.is_empty() => exchange.give(next, part, input).await?,
        Some(next) => {
            let scratch = Patch::scratch(exchange.wires.pool(), input.len())?;
            let partial = gather(exchange, kernel, duty, part, &input, scratch).await?;
            exchange.give(next, part, partial.freeze()).await?;
        }
        None => {
            output = gather(exchange, kernel, duty, part, &input, output).await?;
            kernel.finish(&mut output);
        }
    }
    Ok(output)
}

/// Reduces what this rank gathers, and then its own part, into `total`.
async fn gather(
    exchange: Exchange<'_>,
    kernel: Kernel,
    duty: &Duty,
    part: usize,
    input: &[u8],
    mut total: Patch,
) -> Result<Patch> {
    if duty.gathers.is_empty() {
        total.copy_from_slice(input);
        return Ok(total);
    }
    // The first part lands where the total is to be, which saves a copy.
    let mut first = Some(total);
    let mut arrivals = FuturesOrdered::new();
    for &from in &duty.gathers {
        let patch = first.take().map_or_else(|| Patch::scratch(exchange.wires.pool(), input.len()), Ok)?;
        arrivals.push_back(exchange.take_into(from, part, patch));
    }
    let mut total = arrivals.next().await.expect("it gathers from someone")?;
    while let Some(next) = arrivals.try_next().await? {
        kernel.fold(&mut total, &next);
    }
    kernel.fold(&mut total, input);
    Ok(total)
}

/// This rank's step in spreading a finished piece.
async fn pass_on(exchange: Exchange<'_>, duty: &Duty, part: usize, mut output: Patch) -> Result<()> {
    if let Some(from) = duty.gets_from {
        output = exchange.take_into(from, part, output).await?;
    }
    exchange.give_all(&duty.spreads_to, part, output.freeze()).await
}
