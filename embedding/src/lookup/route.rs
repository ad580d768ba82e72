//! What to ask each owner for.
//!
//! An owner answers *bags* of ids, each with one vector: their weighted sum. A bag is either the ids of
//! one sample, or one distinct id, whichever makes fewer vectors travel to and from that owner.

use tfwire::Result;

use super::Batch;
use super::vectors::Vectors;
use crate::Table;
use crate::matrix::Matrix;

/// The bags for each owner, and how much of each bag's vector goes into each sample.
pub(super) fn route(table: &Table, batch: &Batch, ranks: usize) -> Result<(Vec<Matrix>, Vectors)> {
    let ends = batch.ends().map_err(|problem| table.refuse(problem))?;
    table.check_ids(batch.ids)?;

    // For each owner: its bags, and the sample of each.
    let mut owners = vec![(Matrix::default(), Vec::<i64>::new()); ranks];
    let (mut start, mut scales, mut involved) = (0, Vec::with_capacity(ends.len()), Vec::new());
    for (sample, end) in (0..).zip(ends) {
        for at in start..end {
            let owner = table.placement.owner(batch.ids[at], ranks);
            let (bags, samples) = &mut owners[owner];
            if samples.last() != Some(&sample) {
                samples.push(sample);
                involved.push(owner);
            }
            bags.columns.push(batch.ids[at]);
            bags.weights.extend(batch.weights.map(|weights| weights[at]));
        }
        involved.drain(..).for_each(|owner| owners[owner].0.end_row());
        scales.push(batch.scale(start..end));
        start = end;
    }

    let (mut requests, mut asked) = (Vec::with_capacity(ranks), Vectors::new(table.dimension));
    for (mut bags, samples) in owners {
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
