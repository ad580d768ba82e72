//! Decides what to request from each owner.
//!
//! An owner is sent *bags* of ids, and returns one vector for each: the weighted sum of its rows. A bag is
//! either the ids of one sample or one distinct id, whichever makes fewer vectors travel to and from that
//! owner.

use tfwire::Result;

use super::batch::{Batch, LookupOptions};
use super::vectors::Vectors;
use crate::rows::matrix::Matrix;
use crate::rows::placement::Placement;
use crate::rows::values::Values;
use crate::table::Table;

/// The bags for each owner, and how much of each bag's vector goes into each sample.
pub(super) fn route(
    table: &Table<Values>,
    batch: &Batch,
    options: &LookupOptions,
    ranks: usize,
) -> Result<(Vec<Matrix>, Vectors)> {
    let ids = batch.to_matrix(options).map_err(|problem| table.refuse(problem))?;
    table.check_ids(&ids.columns)?;
    let scales: Vec<_> =
        (0..ids.rows()).map(|it| batch.combiner.scale(&ids.weights, ids.entries(it))).collect();

    let (mut requests, mut requested) = (Vec::with_capacity(ranks), Vectors::new(table.dimension));
    for OwnerBags { mut bags, samples, .. } in split_by_owner(&ids, table.placement, ranks) {
        let mut uses = match bags.compact(bags.rows().saturating_sub(1)) {
            Some(distinct) => {
                let mut uses = bags.transposed(distinct.len());
                for bag in &mut uses.columns {
                    *bag = samples[*bag as usize];
                }
                bags = Matrix::selecting(distinct);
                uses
            }
            None => Matrix::selecting(samples),
        };
        uses.weights.resize(uses.columns.len(), 1.0);
        for (weight, &sample) in uses.weights.iter_mut().zip(&uses.columns) {
            *weight *= scales[sample as usize];
        }
        requested.add_rank(&uses)?;
        requests.push(bags);
    }
    Ok((requests, requested))
}

/// The ids that one owner has, in a bag for each sample that has any.
struct OwnerBags {
    bags: Matrix,
    /// The sample of each bag.
    samples: Vec<i64>,
    /// How many entries and rows have been filled.
    entries: usize,
    rows: usize,
    last_sample: u32,
}

fn split_by_owner(ids: &Matrix, placement: Placement, ranks: usize) -> Vec<OwnerBags> {
    let owners: Vec<_> = ids.columns.iter().map(|&id| placement.owner(id, ranks) as u32).collect();
    let mut counts = vec![0; ranks];
    for &owner in &owners {
        counts[owner as usize] += 1;
    }
    let empty = |count: usize| {
        let (rows, weights) = (count.min(ids.rows()), count.min(ids.weights.len()));
        let bags = Matrix { ends: vec![0; rows], columns: vec![0; count], weights: vec![0.0; weights] };
        OwnerBags { bags, samples: vec![0; rows], entries: 0, rows: 0, last_sample: u32::MAX }
    };
    let mut by_owner: Vec<_> = counts.into_iter().map(empty).collect();
    // The owners are random, so a branch on them would be mispredicted.
    for (entry, (owner, sample)) in owners.into_iter().zip(ids.row_of_each_entry()).enumerate() {
        let owned = &mut by_owner[owner as usize];
        owned.bags.columns[owned.entries] = ids.columns[entry];
        if let Some(&weight) = ids.weights.get(entry) {
            owned.bags.weights[owned.entries] = weight;
        }
        owned.entries += 1;
        owned.rows += usize::from(owned.last_sample != sample);
        owned.last_sample = sample;
        owned.bags.ends[owned.rows - 1] = owned.entries as u32;
        owned.samples[owned.rows - 1] = sample.into();
    }
    for owned in &mut by_owner {
        owned.bags.ends.truncate(owned.rows);
        owned.samples.truncate(owned.rows);
    }
    by_owner
}
