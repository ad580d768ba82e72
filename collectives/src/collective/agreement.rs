//! Whether the ranks' calls of one name make a collective, and if not, why.

use tfwire::{Code, Result};

use crate::collective::Signature;
use crate::member::Names;
use crate::{Operation, Rank};

/// Checks `signatures`, which come from every rank that has not joined, in order.
pub(crate) fn check(signatures: &[(Rank, &Signature)], names: &Names) -> Result<()> {
    let first = signatures[0].1;
    if !signatures.iter().all(|(_, signature)| are_alike(first, signature)) {
        let difference =
            names.contrast(signatures.iter().map(|&(rank, signature)| (rank, signature.to_string())));
        return Err(disagreement(first, &difference));
    }
    let refuse = |why: String| Code::InvalidArgument.because(format!("{:?}, {first}: {why}", first.name));
    if let Some(why) = problem(first) {
        return Err(refuse(why));
    }
    match first.operation {
        Operation::ReduceScatter(_) | Operation::AllToAll { .. } if signatures.len() < names.len() => {
            let absent =
                (0..names.len()).filter(|&rank| signatures.iter().all(|signature| signature.0 != rank));
            Err(refuse(format!("it needs every rank, but {} joined", names.list(absent))))
        }
        Operation::AllToAll { .. } => signatures.iter().try_for_each(|&(rank, signature)| {
            splits(signature, signatures.len())
                .map(drop)
                .map_err(|why| refuse(format!("{} {why}", names.0[rank])))
        }),
        Operation::Broadcast { .. } => root(first, &claims(signatures), names).map(drop),
        _ => Ok(()),
    }
}

/// The ranks that name a root, with that.
pub(crate) fn claims(signatures: &[(Rank, &Signature)]) -> Vec<(Rank, i64)> {
    let claim = |&(rank, signature): &(Rank, &Signature)| match signature.operation {
        Operation::Broadcast { root } => Some((rank, root?)),
        _ => None,
    };
    signatures.iter().filter_map(claim).collect()
}

/// Whether a call has a schedule. If not, the coordinator must see it, so that all ranks hear why.
/// One on a GPU takes its place in the order from the coordinator.
pub(crate) fn may_start_directly(signature: &Signature, ranks: usize) -> bool {
    match signature.operation {
        _ if signature.is_on_gpu => false,
        Operation::Join => false,
        Operation::AllToAll { .. } if splits(signature, ranks).is_err() => false,
        _ => problem(signature).is_none(),
    }
}

/// What is wrong with a call, whatever the other ranks do.
fn problem(signature: &Signature) -> Option<String> {
    use Operation::*;
    match signature.operation {
        AllReduce(how) | ReduceScatter(how) if !how.applies_to(signature.dtype) => {
            Some(format!("there is no {how} of {}", signature.dtype))
        }
        ReduceScatter(_) | AllGather | AllToAll { .. } if signature.shape.is_empty() => {
            Some("a scalar has no rows".into())
        }
        _ => None,
    }
}

/// The rows that an all-to-all sends to each rank.
pub(crate) fn splits(signature: &Signature, ranks: usize) -> std::result::Result<Vec<usize>, String> {
    let rows = signature.rows();
    let Operation::AllToAll { splits: Some(splits) } = &signature.operation else {
        let uneven = || format!("has {rows} rows and no splits, and {ranks} ranks cannot share them equally");
        return rows.is_multiple_of(ranks).then(|| vec![rows / ranks; ranks]).ok_or_else(uneven);
    };
    let counts: Option<Vec<usize>> = splits.iter().map(|&count| count.try_into().ok()).collect();
    let total = |counts: &[usize]| counts.iter().try_fold(0usize, |total, &count| total.checked_add(count));
    counts.filter(|counts| counts.len() == ranks && total(counts) == Some(rows)).ok_or_else(|| {
        format!("has the splits {splits:?}, but needs {ranks} counts that add up to its {rows} rows")
    })
}

/// [`Signature::match_hash`] covers the same.
fn are_alike(a: &Signature, b: &Signature) -> bool {
    use Operation::*;
    let shapes_fit = match (&a.operation, &b.operation) {
        (AllGather, AllGather) | (AllToAll { .. }, AllToAll { .. }) => a.shape.get(1..) == b.shape.get(1..),
        (Broadcast { .. }, Broadcast { .. }) => a.shape == b.shape,
        (this, that) => this == that && a.shape == b.shape,
    };
    shapes_fit && a.dtype == b.dtype
}

/// The root of a broadcast, from the ranks that name one.
pub(crate) fn root(signature: &Signature, claims: &[(Rank, i64)], names: &Names) -> Result<Rank> {
    let name = |root: i64| usize::try_from(root).ok().and_then(|root| names.0.get(root));
    let why = match claims[..] {
        [] => "no rank is its root".into(),
        [(_, root), ..] if claims.iter().any(|claim| claim.1 != root) => {
            let from =
                |root| format!("broadcast from {}", name(root).map_or(root.to_string(), String::clone));
            return Err(disagreement(signature, &names.contrast(claims.iter().map(|it| (it.0, from(it.1))))));
        }
        [(_, root), ..] if claims.contains(&(root as Rank, root)) => return Ok(root as Rank),
        [(_, root), ..] => match name(root) {
            Some(name) => format!("its root, {name}, has joined or gives no tensor"),
            None => format!("its root is {root}, but the ranks go from 0 to {}", names.len() - 1),
        },
    };
    Err(Code::InvalidArgument.because(format!("{:?}, {signature}: {why}", signature.name)))
}

fn disagreement(signature: &Signature, difference: &str) -> tfwire::Error {
    Code::FailedPrecondition.because(format!("the ranks disagree about {:?}: {difference}", signature.name))
}
