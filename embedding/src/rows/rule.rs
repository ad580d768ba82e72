//! The optimizers whose step on a row is done in place, with the arithmetic of Keras 3.

use super::edit::Slots;

/// How a gradient changes a row and its slots.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Rule {
    /// Gradient descent, which has no slot.
    Sgd {
        /// The learning rate.
        rate: f32,
    },
    /// Its slot is the velocity.
    Momentum {
        /// The learning rate.
        rate: f32,
        /// The part of the velocity that stays.
        momentum: f32,
        /// Whether it looks a step ahead.
        is_nesterov: bool,
    },
    /// Its slot is the sum of the squares.
    Adagrad {
        /// The learning rate.
        rate: f32,
        /// Added under the root.
        epsilon: f32,
    },
    /// Its slots are the means of the gradient and of its square.
    Adam {
        /// The learning rate, with the correction for the means' bias at this step.
        rate: f32,
        /// How much of this gradient goes into each mean: 1 - beta.
        gains: [f32; 2],
        /// Added to the root.
        epsilon: f32,
    },
}

impl Rule {
    pub(crate) fn slots(self) -> usize {
        match self {
            Self::Sgd { .. } => 0,
            Self::Momentum { .. } | Self::Adagrad { .. } => 1,
            Self::Adam { .. } => 2,
        }
    }

    #[inline(always)]
    pub(crate) fn apply(self, row: &mut [f32], [first, second]: Slots, gradient: &[f32]) {
        match self {
            Self::Sgd { rate } => add_scaled(row, -rate, gradient),
            Self::Momentum { rate, momentum, is_nesterov } => {
                for ((value, velocity), gradient) in row.iter_mut().zip(first).zip(gradient) {
                    *velocity = *velocity * momentum - gradient * rate;
                    *value += if is_nesterov { *velocity * momentum - gradient * rate } else { *velocity };
                }
            }
            Self::Adagrad { rate, epsilon } => {
                for ((value, squares), gradient) in row.iter_mut().zip(first).zip(gradient) {
                    *squares += gradient * gradient;
                    *value -= rate * gradient / (*squares + epsilon).sqrt();
                }
            }
            Self::Adam { rate, gains, epsilon } => {
                for (((value, mean), square), gradient) in row.iter_mut().zip(first).zip(second).zip(gradient)
                {
                    *mean += (gradient - *mean) * gains[0];
                    *square += (gradient * gradient - *square) * gains[1];
                    *value -= *mean * rate / (square.sqrt() + epsilon);
                }
            }
        }
    }
}

#[inline(always)]
pub(crate) fn add_scaled(row: &mut [f32], scale: f32, values: &[f32]) {
    for (sum, value) in row.iter_mut().zip(values) {
        *sum += scale * value;
    }
}
