//! What to ask each owner for.
//!
//! An owner answers *bags* of ids, each with one vector: their weighted sum. A bag is either the ids of
//! one sample, or one distinct id, whichever makes fewer vectors travel to and from that owner.

use tfwire::Result;

use super::Lookup;
use super::vectors::Vectors;
use crate::Placement;
use crate::matrix::Matrix;

/// The bags for each owner, and how much of each bag's vector goes into each sample.
pub(super) fn route(
    Lookup { table, batch, options }: &Lookup,
    ranks: usize,
) -> Result<(Vec<Matrix>, Vectors)> {
    let ids = batch.to_matrix(options).map_err(|problem| table.refuse(problem))?;
    table.check_ids(&ids.columns)?;
    let scales: Vec<_> =
        (0..ids.rows()).map(|it| batch.combiner.scale(&ids.weights, ids.entries(it))).collect();

    let (mut requests, mut asked) = (Vec::with_capacity(ranks), Vectors::new(table.dimension));
    for Share { mut bags, samples, .. } in split_by_owner(&ids, table.placement, ranks) {
        let mut uses = match bags.compact(bags.rows().saturating_sub(1)) {
            Some(distinct) => {
                let mut uses = bags.transposed(distinct.len());
                uses.columns.iter_mut().for_each(|bag| *bag = samples[*bag as usize]);
                bags = Matrix::selecting(distinct);
                uses
            }
            None => Matrix::selecting(samples),
        };
        uses.weights.resize(uses.columns.len(), 1.0);
        uses.weights.iter_mut().zip(&uses.columns).for_each(|(it, &sample)| *it *= scales[sample as usize]);
        asked.add_rank(&uses)?;
        requests.push(bags);
    }
    Ok((requests, asked))
}

/// The ids that one owner has, in a bag for each sample that has any.
struct Share {
    bags: Matrix,
    /// The sample of each bag.
    samples: Vec<i64>,
    /// How far it has been filled.
    entries: usize,
    rows: usize,
    last_sample: u32,
}

fn split_by_owner(ids: &Matrix, placement: Placement, ranks: usize) -> Vec<Share> {
    let owners: Vec<_> = ids.columns.iter().map(|&id| placement.owner(id, ranks) as u32).collect();
    let mut counts = vec![0; ranks];
    for &owner in &owners {
        counts[owner as usize] += 1;
    }
    let empty = |count: usize| {
        let (rows, weights) = (count.min(ids.rows()), count.min(ids.weights.len()));
        let bags = Matrix { ends: vec![0; rows], columns: vec![0; count], weights: vec![0.0; weights] };
        Share { bags, samples: vec![0; rows], entries: 0, rows: 0, last_sample: u32::MAX }
    };
    let mut shares: Vec<_> = counts.into_iter().map(empty).collect();
    // The owners come at random, so no branch may depend on them.
    for (entry, (owner, sample)) in owners.into_iter().zip(ids.row_of_each_entry()).enumerate() {
        let share = &mut shares[owner as usize];
        share.bags.columns[share.entries] = ids.columns[entry];
        if let Some(&weight) = ids.weights.get(entry) {
            share.bags.weights[share.entries] = weight;
        }
        share.entries += 1;
        share.rows += usize::from(share.last_sample != sample);
        share.last_sample = sample;
        share.bags.ends[share.rows - 1] = share.entries as u32;
        share.samples[share.rows - 1] = sample.into();
    }
    for share in &mut shares {
        share.bags.ends.truncate(share.rows);
        share.samples.truncate(share.rows);
    }
    shares
}
