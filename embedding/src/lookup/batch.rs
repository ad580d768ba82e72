//! The ids that a rank's samples have in one table.

use std::str::FromStr;

use tfwire::{Error, Result};

use crate::invalid;

/// How the rows of a sample's ids become one vector. Where the divisor is zero, so is the vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combiner {
    /// Their weighted sum.
    Sum,
    /// That, divided by the sum of the weights.
    Mean,
    /// That, divided by the root of the sum of the weights' squares.
    SqrtN,
}

impl FromStr for Combiner {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "sum" => Ok(Self::Sum),
            "mean" => Ok(Self::Mean),
            "sqrtn" => Ok(Self::SqrtN),
            _ => Err(invalid(format!("there is no combiner {name:?}"))),
        }
    }
}

/// Which ids belong to which sample.
#[derive(Clone, Copy, Debug)]
pub enum Samples<'a> {
    /// Sample i has those from `splits[i]` to below `splits[i + 1]`, as in a ragged tensor.
    Splits(&'a [i64]),
    /// As in a sparse tensor.
    Coordinates {
        /// The number of samples.
        count: usize,
        /// Two numbers for each id. The first is its sample, and these do not fall.
        pairs: &'a [i64],
    },
}

impl Samples<'_> {
    /// Their number.
    pub fn count(self) -> usize {
        match self {
            Self::Splits(splits) => splits.len().saturating_sub(1),
            Self::Coordinates { count, .. } => count,
        }
    }
}

/// What one rank looks up in one table.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    /// Of all samples. One that is repeated counts each time.
    pub ids: &'a [i64],
    /// Whose they are.
    pub samples: Samples<'a>,
    /// One for each id, unless all are 1.
    pub weights: Option<&'a [f32]>,
    /// For each sample.
    pub combiner: Combiner,
}

impl Batch<'_> {
    /// Where each sample's ids end, or what is wrong with the batch.
    pub(super) fn ends(&self) -> std::result::Result<Vec<usize>, String> {
        let (len, count) = (self.ids.len(), self.samples.count());
        if u32::try_from(len.max(count)).is_err() {
            return Err(format!("{len} ids in {count} samples are too many for one lookup"));
        }
        if let Some(weights) = self.weights.filter(|weights| weights.len() != len) {
            return Err(format!("there are {} weights for {len} ids", weights.len()));
        }
        match self.samples {
            Samples::Splits(splits @ [0, ends @ ..]) if splits.is_sorted() && splits[count] == len as i64 => {
                Ok(ends.iter().map(|&end| end as usize).collect())
            }
            Samples::Splits(_) => Err(format!("the row splits do not rise from 0 to the {len} ids")),
            Samples::Coordinates { pairs, .. } if pairs.len() != 2 * len => {
                Err(format!("there are {} coordinates for {len} ids, which need two each", pairs.len()))
            }
            Samples::Coordinates { pairs, .. } => {
                let mut ends = Vec::new();
                ends.try_reserve_exact(count).map_err(|_| format!("no memory for {count} samples"))?;
                for (at, &sample) in pairs.iter().step_by(2).enumerate() {
                    if sample as usize >= count {
                        return Err(format!("an id is in sample {sample}, of a batch of {count}"));
                    }
                    if (sample as usize) < ends.len() {
                        return Err(format!("the ids are out of order at sample {sample}"));
                    }
                    ends.resize(sample as usize, at);
                }
                ends.resize(count, len);
                Ok(ends)
            }
        }
    }

    /// The factor for the weighted sum of these ids' rows.
    pub(super) fn scale(&self, ids: std::ops::Range<usize>) -> f32 {
        let total = |power| {
            self.weights.map_or(ids.len() as f32, |it| it[ids.clone()].iter().map(|it| it.powi(power)).sum())
        };
        let divisor = match self.combiner {
            Combiner::Sum => 1.0,
            Combiner::Mean => total(1),
            Combiner::SqrtN => total(2).sqrt(),
        };
        if divisor == 0.0 { 0.0 } else { divisor.recip() }
    }
}
