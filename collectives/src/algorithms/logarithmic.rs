//! Small tensors, in ⌈log₂ n⌉ steps for any number of ranks.

use futures::future::try_join;
use tfwire::{Bytes, Result};

use super::{Exchange, concat, cut};
use crate::Rank;

/// Every rank's block, in order, by Bruck's algorithm: a rank holds the blocks of those that follow
/// it, and doubles that run in each step.
pub(super) async fn gather(exchange: Exchange<'_>, own: Bytes, lens: &[usize]) -> Result<Vec<Bytes>> {
    let (ranks, index) = (&exchange.layout.ranks, exchange.layout.index(exchange.rank));
    let (mut run, size) = (vec![own], ranks.len());
    while run.len() < size {
        let (distance, count) = (run.len(), run.len().min(size - run.len()));
        let (ahead, behind) = ((index + distance) % size, (index + size - distance) % size);
        let arriving = (ahead..ahead + count).map(|block| lens[block % size]);
        let leaving = match &run[..count] {
            [block] => block.clone(),
            blocks => Bytes::from_owner(concat(exchange.wires.pool(), blocks)?),
        };
        let take = exchange.take(ranks[ahead], distance, arriving.clone().sum());
        let (arrived, ()) = try_join(take, exchange.give(ranks[behind], distance, leaving)).await?;
        run.extend(cut(&arrived.freeze(), arriving));
    }
    run.rotate_right(index);
    Ok(run)
}

/// The root's block, down a binomial tree.
pub(super) async fn broadcast(exchange: Exchange<'_>, root: Rank, own: Bytes, len: usize) -> Result<Bytes> {
    let (layout, size) = (exchange.layout, exchange.layout.ranks.len());
    let rank_at = |distance: usize| layout.ranks[(layout.index(root) + distance) % size];
    let distance = (layout.index(exchange.rank) + size - layout.index(root)) % size;
    let block = match distance.checked_ilog2() {
        None => own,
        Some(top_bit) => exchange.take(rank_at(distance ^ (1 << top_bit)), 0, len).await?.freeze(),
    };
    let steps = (0..usize::BITS - 1).map(|bit| 1 << bit).filter(|&step| step > distance);
    let children: Vec<_> =
        steps.map(|step| distance + step).take_while(|&it| it < size).map(rank_at).collect();
    exchange.give_all(&children, 0, block.clone()).await?;
    Ok(block)
}
