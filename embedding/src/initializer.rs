//! A row's first values. They depend only on the seed and the id, so not on the number of ranks.

use std::f32::consts::TAU;
use std::str::FromStr;

use tfwire::{Buffer, Error, Pool, Result};

use crate::matrix::floats;
use crate::{Place, Placement, Workers, invalid};

/// As text: "random", "uniform", "normal", "zeros", "ones" or a number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Distribution {
    /// Always this.
    Constant(f32),
    /// From the first to below the second. "random" is ±0.05, and "uniform" goes from 0 to 1.
    Uniform(f32, f32),
    /// With mean 0 and variance 1.
    Normal,
}

impl FromStr for Distribution {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unknown = || {
            invalid(format!(
                "the initializer {text:?} is not random, uniform, normal, zeros, ones or a number"
            ))
        };
        Ok(match text {
            "" | "random" => Self::Uniform(-0.05, 0.05),
            "uniform" => Self::Uniform(0.0, 1.0),
            "normal" => Self::Normal,
            "zeros" => Self::Constant(0.0),
            "ones" => Self::Constant(1.0),
            _ => Self::Constant(text.parse().ok().filter(|it: &f32| it.is_finite()).ok_or_else(unknown)?),
        })
    }
}

/// Makes rows.
#[derive(Clone, Copy, Debug)]
pub struct Initializer {
    /// Of each value.
    pub distribution: Distribution,
    /// Another gives other values.
    pub seed: u64,
}

impl Initializer {
    /// A rank's shard of a static table, made with no second copy.
    pub fn shard(
        self,
        [count, dimension]: [usize; 2],
        placement: Placement,
        place: Place,
        pool: &Pool,
        workers: &Workers,
    ) -> Result<Buffer> {
        let rows = placement.ids(count, place).len();
        let mut buffer = floats(pool, rows, dimension)?;
        let values: &mut [f32] = bytemuck::cast_slice_mut(&mut buffer);
        let (len, share) = (values.len(), rows.div_ceil(workers.shares(values.len())));
        workers.run(len, values.chunks_mut((share * dimension).max(1)).enumerate(), |(index, part)| {
            let ids = placement.ids(count, place).skip(index * share);
            part.chunks_mut(dimension).zip(ids).for_each(|(row, id)| self.fill(id, row));
        });
        Ok(buffer)
    }

    pub(crate) fn fill(self, id: i64, row: &mut [f32]) {
        let mut state = mix(mix(self.seed) ^ id as u64);
        let mut unit = || {
            state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
            (mix(state) >> 40) as f32 / (1 << 24) as f32
        };
        match self.distribution {
            Distribution::Constant(value) => row.fill(value),
            Distribution::Uniform(low, high) => row.fill_with(|| low + (high - low) * unit()),
            Distribution::Normal => {
                row.fill_with(|| (-2.0 * (1.0 - unit()).ln()).sqrt() * (TAU * unit()).cos())
            }
        }
    }
}

/// SplitMix64's last step: each bit of the result depends on every bit of `x`.
pub(crate) fn mix(x: u64) -> u64 {
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
