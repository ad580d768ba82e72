//! Runs a batch: picks the algorithm by size, and shapes its outcome.

mod logarithmic;
mod pipeline;
mod reduce;

use futures::future::{try_join, try_join_all};
use tfwire::{Buffer, Bytes, Code, Pool, Result};

use crate::collective::Call;
use crate::kernel::Kernel;
use crate::layout::Layout;
use crate::message::{Batch, Terms};
use crate::patch::Patch;
use crate::wires::{Topic, Wires};
use crate::{Collective, Operation, Outcome, Rank, agreement};

/// Up to this many bytes received by a rank, the number of steps matters more than the bytes.
const SMALL: usize = 64 << 10;

/// The messages of one batch.
#[derive(Clone, Copy)]
struct Exchange<'a> {
    wires: &'a Wires,
    layout: &'a Layout,
    batch: u64,
    rank: Rank,
}

impl Exchange<'_> {
    async fn give(self, to: Rank, part: usize, data: Bytes) -> Result<()> {
        self.wires.give(to, Topic::Data { batch: self.batch, part }, data).await
    }

    async fn give_all(self, to: &[Rank], part: usize, data: Bytes) -> Result<()> {
        try_join_all(to.iter().map(|&to| self.give(to, part, data.clone()))).await.map(drop)
    }

    async fn take_into(self, from: Rank, part: usize, patch: Patch) -> Result<Patch> {
        self.wires.take_into(from, Topic::Data { batch: self.batch, part }, patch).await
    }

    async fn take(self, from: Rank, part: usize, len: usize) -> Result<Patch> {
        self.take_into(from, part, Patch::scratch(self.wires.pool(), len)?).await
    }
}

pub(crate) async fn run(
    wires: &Wires,
    layout: &Layout,
    batch: &Batch,
    collectives: &[Collective],
) -> Result<Vec<Outcome>> {
    let narrowed = (!batch.absent.is_empty()).then(|| layout.without(&batch.absent));
    let layout = narrowed.as_ref().unwrap_or(layout);
    let exchange = Exchange { wires, layout, batch: batch.number, rank: wires.rank };
    let Collective { call, data } = &collectives[0];
    let kernel = |reduction| Kernel { dtype: call.dtype, reduction, group_size: wires.members.len() };
    let with_rows = |data, rows: &[usize]| Outcome {
        data,
        shape: call.shape_with(rows.iter().sum()),
        counts: rows.to_vec(),
    };

    let outcome = match (&call.operation, &batch.terms) {
        (&Operation::AllReduce(reduction), _) => {
            let tensors: Vec<_> = collectives.iter().map(|it| it.data.clone()).collect();
            let totals = reduce::all_reduce(exchange, kernel(reduction), &tensors).await?;
            return Ok(totals.into_iter().zip(collectives).map(|(data, it)| like(&it.call, data)).collect());
        }
        (&Operation::ReduceScatter(reduction), _) => {
            let size = layout.ranks.len();
            let rows = |rank| call.rows() / size + usize::from(rank < call.rows() % size);
            let shares = cut(data, (0..size).map(|rank| rows(rank) * call.row_len()));
            let data = pipeline::reduce_scatter(exchange, kernel(reduction), shares).await?;
            Outcome { data, shape: call.shape_with(rows(wires.rank)), counts: Vec::new() }
        }
        (Operation::AllGather, Terms::Rows(rows)) => {
            let lens: Vec<_> = layout.ranks.iter().map(|&rank| rows[rank] * call.row_len()).collect();
            with_rows(all_gather(exchange, data, &lens).await?, rows)
        }
        (Operation::Broadcast { .. }, &Terms::Root(root)) => {
            like(call, broadcast(exchange, root, data, call.len()).await?)
        }
        (Operation::AllToAll { .. }, Terms::Rows(rows)) => {
            with_rows(all_to_all(exchange, call, data, rows).await?, rows)
        }
        // That it has been told to run says that every rank has come.
        (Operation::Barrier, _) => Outcome { shape: vec![0], ..Outcome::default() },
        _ => return Err(Code::Internal.because(format!("the coordinator's terms do not fit {call}"))),
    };
    Ok(vec![outcome])
}

/// The outcome of a join.
pub(crate) fn joined(pool: &Pool, last: Rank, missed: Vec<usize>) -> Result<Outcome> {
    Ok(Outcome { data: concat(pool, &[(last as i32).to_ne_bytes()])?, shape: Vec::new(), counts: missed })
}

async fn all_gather(exchange: Exchange<'_>, own: &Bytes, lens: &[usize]) -> Result<Buffer> {
    if lens.iter().sum::<usize>() > SMALL {
        return pipeline::spread(
            exchange,
            own,
            exchange.layout.ranks.iter().copied().zip(lens.iter().copied()),
        )
        .await;
    }
    concat(exchange.wires.pool(), &logarithmic::gather(exchange, own.clone(), lens).await?)
}

async fn broadcast(exchange: Exchange<'_>, root: Rank, own: &Bytes, len: usize) -> Result<Buffer> {
    if len > SMALL {
        return pipeline::spread(exchange, own, [(root, len)].into_iter()).await;
    }
    concat(exchange.wires.pool(), &[logarithmic::broadcast(exchange, root, own.clone(), len).await?])
}

async fn all_to_all(exchange: Exchange<'_>, call: &Call, data: &Bytes, rows: &[usize]) -> Result<Buffer> {
    let splits = agreement::splits(call, rows.len()).map_err(|why| Code::Internal.because(why))?;
    let blocks = cut(data, splits.iter().map(|rows| rows * call.row_len()));
    let (mut output, whole) =
        Patch::output(exchange.wires.pool(), rows.iter().sum::<usize>() * call.row_len())?;
    let patches: Vec<_> = rows.iter().map(|rows| output.take_front(rows * call.row_len())).collect();
    drop(output);
    let trades = blocks.into_iter().zip(patches).enumerate().map(|(rank, (block, mut patch))| async move {
        if rank == exchange.rank {
            patch.copy_from_slice(&block);
            return Ok(());
        }
        let give = async { if block.is_empty() { Ok(()) } else { exchange.give(rank, 0, block).await } };
        let take =
            async { if patch.is_empty() { Ok(patch) } else { exchange.take_into(rank, 0, patch).await } };
        try_join(give, take).await.map(drop)
    });
    try_join_all(trades.collect::<Vec<_>>()).await?;
    Ok(whole.await)
}

fn like(call: &Call, data: Buffer) -> Outcome {
    Outcome { data, shape: call.shape.clone(), counts: Vec::new() }
}

/// Consecutive parts of `data`.
fn cut(data: &Bytes, lens: impl Iterator<Item = usize>) -> Vec<Bytes> {
    let mut rest = data.clone();
    lens.map(|len| rest.split_to(len)).collect()
}

fn concat(pool: &Pool, parts: &[impl AsRef<[u8]>]) -> Result<Buffer> {
    let mut buffer = pool.take(parts.iter().map(|part| part.as_ref().len()).sum())?;
    let mut at = 0;
    for part in parts.iter().map(AsRef::as_ref) {
        buffer[at..][..part.len()].copy_from_slice(part);
        at += part.len();
    }
    Ok(buffer)
}
