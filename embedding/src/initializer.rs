//! A row's first values. They depend only on the seed and the id, so not on the number of ranks.

use std::f32::consts::TAU;
use std::str::FromStr;

use tfwire::{Buffer, Error, Pool, Result};

use crate::matrix::array;
use crate::values::AsValues;
use crate::{Place, Placement, ValuesMut, Workers, f16, invalid};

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
        shape: [usize; 2],
        placement: Placement,
        place: Place,
        pool: &Pool,
        workers: &Workers,
    ) -> Result<Buffer> {
        Sampler::from(self).shard(shape, false, placement, place, pool, workers)
    }
}

/// An [`Initializer`] that also has normal distributions of any mean and deviation.
#[derive(Clone, Copy, Debug)]
pub struct Sampler {
    law: Law,
    pub(crate) seed: u64,
}

#[derive(Clone, Copy, Debug)]
enum Law {
    Constant(f32),
    Uniform {
        low: f32,
        high: f32,
    },
    /// A value is drawn again if it is `limit` deviations or more from the mean.
    Normal {
        mean: f32,
        deviation: f32,
        limit: f32,
    },
}

impl From<Initializer> for Sampler {
    fn from(Initializer { distribution, seed }: Initializer) -> Self {
        let law = match distribution {
            Distribution::Constant(value) => Law::Constant(value),
            Distribution::Uniform(low, high) => Law::Uniform { low, high },
            Distribution::Normal => Law::Normal { mean: 0.0, deviation: 1.0, limit: f32::INFINITY },
        };
        Self { law, seed }
    }
}

impl Sampler {
    /// `text` is that of a [`Distribution`], "uniform(LOW, HIGH)", "normal(MEAN, DEVIATION)", or
    /// "truncated_normal(MEAN, DEVIATION)", which stays within two deviations.
    pub fn parse(text: &str, seed: u64) -> Result<Self> {
        let number = |text: &str| text.trim().parse().ok().filter(|it: &f32| it.is_finite());
        let call = || {
            let (name, arguments) = text.strip_suffix(')')?.split_once('(')?;
            let (first, second) = arguments.split_once(',')?;
            Some((name, number(first)?, number(second)?))
        };
        let law = match call() {
            Some(("uniform", low, high)) => Law::Uniform { low, high },
            Some(("normal", mean, deviation)) => Law::Normal { mean, deviation, limit: f32::INFINITY },
            Some(("truncated_normal", mean, deviation)) => Law::Normal { mean, deviation, limit: 2.0 },
            _ => return Ok(Initializer { distribution: text.parse()?, seed }.into()),
        };
        Ok(Self { law, seed })
    }

    /// As [`Initializer::shard`], in either precision.
    pub fn shard(
        self,
        [count, dimension]: [usize; 2],
        is_float16: bool,
        placement: Placement,
        place: Place,
        pool: &Pool,
        workers: &Workers,
    ) -> Result<Buffer> {
        let rows = placement.ids(count, place).len();
        let mut buffer = if is_float16 {
            array::<f16>(pool, rows, dimension)
        } else {
            array::<f32>(pool, rows, dimension)
        }?;
        let values = match is_float16 {
            true => ValuesMut::Float16(bytemuck::cast_slice_mut(&mut buffer)),
            false => ValuesMut::Float32(bytemuck::cast_slice_mut(&mut buffer)),
        };
        let len = values.as_values().len();
        let share = rows.div_ceil(workers.shares(len));
        let parts = values.chunks((share * dimension).max(1));
        workers.run(len, parts.into_iter().enumerate(), |(index, mut part)| {
            let mut scratch = Vec::new();
            for (row, id) in placement.ids(count, place).skip(index * share).take(share).enumerate() {
                part.edit(row * dimension..(row + 1) * dimension, &mut scratch, |row| self.fill(id, row));
            }
        });
        Ok(buffer)
    }

    pub(crate) fn fill(self, id: i64, row: &mut [f32]) {
        let mut state = mix(mix(self.seed) ^ id as u64);
        let mut unit = || {
            state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
            to_unit(mix(state))
        };
        match self.law {
            Law::Constant(value) => row.fill(value),
            Law::Uniform { low, high } => row.fill_with(|| low + (high - low) * unit()),
            Law::Normal { mean, deviation, limit } => row.fill_with(|| {
                loop {
                    let standard = (-2.0 * (1.0 - unit()).ln()).sqrt() * (TAU * unit()).cos();
                    if standard.abs() < limit {
                        return mean + deviation * standard;
                    }
                }
            }),
        }
    }
}

/// Random bits as a number from 0 to below 1.
pub(crate) fn to_unit(bits: u64) -> f32 {
    (bits >> 40) as f32 / (1 << 24) as f32
}

/// SplitMix64's last step: each bit of the result depends on every bit of `x`.
pub(crate) fn mix(x: u64) -> u64 {
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
