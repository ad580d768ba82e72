//! The ids that a rank's samples have in one table.

use std::ops::Range;
use std::str::FromStr;

use tfwire::{Error, Result};

use crate::dynamic::UnknownKeys;
use crate::rows::matrix::Matrix;
use crate::support::invalid;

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
        /// Two numbers for each id. The first is its sample, and the ids are sorted by that.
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
    /// The ids of all samples. One that is repeated counts each time.
    pub ids: &'a [i64],
    /// Which sample each id belongs to.
    pub samples: Samples<'a>,
    /// One for each id, unless all are 1.
    pub weights: Option<&'a [f32]>,
    /// How each sample's rows are combined.
    pub combiner: Combiner,
}

/// Further options of a lookup in one table.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct LookupOptions<'a> {
    /// What a dynamic table does with the keys that it lacks. The ranks must agree on it.
    pub unknown_keys: UnknownKeys,
    /// An id that is ignored: it has no row, and does not count in a mean.
    pub padding: Option<i64>,
    /// If the ids were floats: the magnitude from which their type cannot tell integers apart. Such an id is
    /// refused.
    pub float_limit: Option<u64>,
    /// The samples of the weights, if they came with a layout of their own. It must equal that of the ids.
    pub weight_samples: Option<Samples<'a>>,
}

/// The error says what is wrong with a batch.
type BatchResult<T> = std::result::Result<T, String>;

impl Batch<'_> {
    /// Checks the batch, and turns it into a matrix with a row for each sample and the ids as columns.
    pub(super) fn to_matrix(self, options: &LookupOptions) -> BatchResult<Matrix> {
        let (len, count) = (self.ids.len(), self.samples.count());
        if u32::try_from(len.max(count)).is_err() {
            return Err(format!("{len} ids in {count} samples are too many for one lookup"));
        }
        if let Some(weights) = self.weights.filter(|weights| weights.len() != len) {
            return Err(format!("there are {} weights for {len} ids", weights.len()));
        }
        let ends = self.samples.ends(len)?;
        if let Some(of_weights) = options.weight_samples {
            let aligned = self.samples.check_aligned(&ends, of_weights, len);
            aligned.map_err(|problem| format!("the weights do not line up with the ids: {problem}"))?;
        }
        let mut matrix =
            Matrix { ends, columns: self.ids.to_vec(), weights: self.weights.unwrap_or_default().to_vec() };
        if let Some(limit) = options.float_limit
            && self.ids.iter().any(|id| id.unsigned_abs() >= limit)
        {
            return Err(format!(
                "its ids came as floats, which tell only the whole numbers below {limit} apart, and \
                 one is not among those. Give it integers, as by keras.Input(..., dtype=\"int64\")"
            ));
        }
        if let Some(padding) = options.padding {
            matrix.retain(|id| id != padding);
        }
        Ok(matrix)
    }
}

impl Samples<'_> {
    /// Where each sample's ids end, if there are `len` in all.
    fn ends(self, len: usize) -> BatchResult<Vec<u32>> {
        let count = self.count();
        match self {
            Samples::Splits(splits @ [0, ends @ ..]) if splits.is_sorted() && splits[count] == len as i64 => {
                Ok(ends.iter().map(|&end| end as u32).collect())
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
                    ends.resize(sample as usize, at as u32);
                }
                ends.resize(count, len as u32);
                Ok(ends)
            }
        }
    }

    /// Checks that the `len` weights have the same layout as these ids, whose samples end at `ends`.
    fn check_aligned(self, ends: &[u32], weights: Samples, len: usize) -> BatchResult<()> {
        if weights.count() != ends.len() {
            return Err(format!("they are for {} samples, and the ids for {}", weights.count(), ends.len()));
        }
        if let Some(sample) = weights.ends(len)?.iter().zip(ends).position(|(own, expected)| own != expected)
        {
            return Err(format!("sample {sample} has a different number of weights than ids"));
        }
        if let (Self::Coordinates { pairs: expected, .. }, Samples::Coordinates { pairs, .. }) =
            (self, weights)
            && let Some((own, expected)) =
                pairs.chunks(2).zip(expected.chunks(2)).find(|(own, expected)| own != expected)
        {
            return Err(format!("one is at {own:?}, and its id at {expected:?}"));
        }
        Ok(())
    }
}

impl Combiner {
    /// The factor for the weighted sum of the rows at these entries.
    pub(super) fn scale(self, weights: &[f32], entries: Range<usize>) -> f32 {
        let total = |power| match weights {
            [] => entries.len() as f32,
            _ => weights[entries.clone()].iter().map(|it| it.powi(power)).sum(),
        };
        let divisor = match self {
            Self::Sum => 1.0,
            Self::Mean => total(1),
            Self::SqrtN => total(2).sqrt(),
        };
        if divisor == 0.0 { 0.0 } else { divisor.recip() }
    }
}
