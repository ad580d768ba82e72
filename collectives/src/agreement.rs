//! Whether the ranks' calls of one name make a collective, and what each must know of the others'.

use tfwire::{Code, Result};

use crate::collective::Call;
use crate::member::Names;
use crate::message::Terms;
use crate::{Operation, Rank};

/// The terms for each of `calls`, which come from every rank that has not joined, in order.
pub(crate) fn settle(calls: &[(Rank, &Call)], names: &Names) -> Result<Vec<Terms>> {
    let first = calls[0].1;
    if !calls.iter().all(|(_, call)| are_alike(first, call)) {
        let difference = names.contrast(calls.iter().map(|&(rank, call)| (rank, call.to_string())));
        return Err(disagreement(first, &difference));
    }
    let refuse = |why: String| Code::InvalidArgument.because(format!("{:?}, {first}: {why}", first.name));
    let needs_rows = |needs_all: bool| {
        let absent = (0..names.0.len()).filter(|&rank| calls.iter().all(|call| call.0 != rank));
        if first.shape.is_empty() {
            Err(refuse("a scalar has no rows".into()))
        } else if needs_all && calls.len() < names.0.len() {
            Err(refuse(format!("it needs every rank, but {} joined", names.list(absent))))
        } else {
            Ok(())
        }
    };
    let terms = match &first.operation {
        Operation::AllReduce(how) | Operation::ReduceScatter(how) if !how.applies_to(first.dtype) => {
            return Err(refuse(format!("there is no {how} of {}", first.dtype)));
        }
        Operation::AllReduce(_) | Operation::Barrier | Operation::Join => Terms::None,
        Operation::ReduceScatter(_) => needs_rows(true).map(|()| Terms::None)?,
        Operation::AllGather => {
            needs_rows(false)?;
            let mut rows = vec![0; names.0.len()];
            calls.iter().for_each(|&(rank, call)| rows[rank] = call.rows());
            Terms::Rows(rows)
        }
        Operation::Broadcast { .. } => Terms::Root(root(calls, names)?),
        Operation::AllToAll { .. } => {
            needs_rows(true)?;
            let of_rank = |&(rank, call): &(Rank, &Call)| {
                splits(call, calls.len()).map_err(|why| refuse(format!("{} {why}", names.0[rank])))
            };
            let matrix = calls.iter().map(of_rank).collect::<Result<Vec<_>>>()?;
            return Ok((0..calls.len())
                .map(|to| Terms::Rows(matrix.iter().map(|from| from[to]).collect()))
                .collect());
        }
    };
    Ok(vec![terms; calls.len()])
}

/// The rows that an all-to-all sends to each rank.
pub(crate) fn splits(call: &Call, ranks: usize) -> std::result::Result<Vec<usize>, String> {
    let rows = call.rows();
    let Operation::AllToAll { splits: Some(splits) } = &call.operation else {
        let uneven = || format!("has {rows} rows and no splits, and {ranks} ranks cannot share them equally");
        return rows.is_multiple_of(ranks).then(|| vec![rows / ranks; ranks]).ok_or_else(uneven);
    };
    let counts: Option<Vec<usize>> = splits.iter().map(|&count| count.try_into().ok()).collect();
    let total = |counts: &[usize]| counts.iter().try_fold(0usize, |total, &count| total.checked_add(count));
    counts.filter(|counts| counts.len() == ranks && total(counts) == Some(rows)).ok_or_else(|| {
        format!("has the splits {splits:?}, but needs {ranks} counts that add up to its {rows} rows")
    })
}

fn are_alike(a: &Call, b: &Call) -> bool {
    use Operation::*;
    let shapes_fit = match (&a.operation, &b.operation) {
        (AllGather, AllGather) | (AllToAll { .. }, AllToAll { .. }) => a.shape.get(1..) == b.shape.get(1..),
        (Broadcast { .. }, Broadcast { .. }) => a.shape == b.shape,
        (this, that) => this == that && a.shape == b.shape,
    };
    shapes_fit && a.dtype == b.dtype
}

fn root(calls: &[(Rank, &Call)], names: &Names) -> Result<Rank> {
    let claims = calls.iter().filter_map(|&(rank, call)| match call.operation {
        Operation::Broadcast { root } => Some((rank, root?)),
        _ => None,
    });
    let (call, claims) = (calls[0].1, claims.collect::<Vec<_>>());
    let name = |root: i64| usize::try_from(root).ok().and_then(|root| names.0.get(root));
    let why = match claims[..] {
        [] => "no rank is its root".into(),
        [(_, root), ..] if claims.iter().any(|claim| claim.1 != root) => {
            let from =
                |root| format!("broadcast from {}", name(root).map_or(root.to_string(), String::clone));
            return Err(disagreement(call, &names.contrast(claims.iter().map(|it| (it.0, from(it.1))))));
        }
        [(_, root), ..] if claims.contains(&(root as Rank, root)) => return Ok(root as Rank),
        [(_, root), ..] => match name(root) {
            Some(name) => format!("its root, {name}, has joined or gives no tensor"),
            None => format!("its root is {root}, but the ranks go from 0 to {}", names.0.len() - 1),
        },
    };
    Err(Code::InvalidArgument.because(format!("{:?}, {call}: {why}", call.name)))
}

fn disagreement(call: &Call, difference: &str) -> tfwire::Error {
    Code::FailedPrecondition.because(format!("the ranks disagree about {:?}: {difference}", call.name))
}
