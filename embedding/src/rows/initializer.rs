//! A row's initial values. They depend only on the seed and the id, not on the number of ranks.

use std::f32::consts::TAU;
use std::str::FromStr;

use half::f16;
use tfwire::{Buffer, Error, Pool, Result};

use super::placement::{Place, Placement};
use super::values::{AsValues, ValuesMut};
use crate::support::hash::{mix, to_unit};
use crate::support::invalid;
use crate::support::memory::array;
use crate::support::workers::Workers;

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

/// Makes the initial values of rows.
#[derive(Clone, Copy, Debug)]
pub struct Initializer {
    /// The distribution of each value.
    pub distribution: Distribution,
    /// A different seed gives different values.
    pub seed: u64,
}

impl Initializer {
    /// A rank's shard of a static table, initialised in place.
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
    kind: SamplerKind,
    pub(crate) seed: u64,
}

#[derive(Clone, Copy, Debug)]
enum SamplerKind {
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
        let kind = match distribution {
            Distribution::Constant(value) => SamplerKind::Constant(value),
            Distribution::Uniform(low, high) => SamplerKind::Uniform { low, high },
            Distribution::Normal => SamplerKind::Normal { mean: 0.0, deviation: 1.0, limit: f32::INFINITY },
        };
        Self { kind, seed }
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
        let kind = match call() {
            Some(("uniform", low, high)) => SamplerKind::Uniform { low, high },
            Some(("normal", mean, deviation)) => {
                SamplerKind::Normal { mean, deviation, limit: f32::INFINITY }
            }
            Some(("truncated_normal", mean, deviation)) => {
                SamplerKind::Normal { mean, deviation, limit: 2.0 }
            }
            _ => return Ok(Initializer { distribution: text.parse()?, seed }.into()),
        };
        Ok(Self { kind, seed })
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
        let rows_per_job = rows.div_ceil(workers.job_count(len));
        let chunks = values.chunks((rows_per_job * dimension).max(1));
        workers.run(len, chunks.into_iter().enumerate(), |(index, mut chunk)| {
            let mut scratch = Vec::new();
            for (row, id) in
                placement.ids(count, place).skip(index * rows_per_job).take(rows_per_job).enumerate()
            {
                chunk.edit(row * dimension..(row + 1) * dimension, &mut scratch, |row| self.fill(id, row));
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
        match self.kind {
            SamplerKind::Constant(value) => row.fill(value),
            SamplerKind::Uniform { low, high } => row.fill_with(|| low + (high - low) * unit()),
            SamplerKind::Normal { mean, deviation, limit } => row.fill_with(|| {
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
