"""The moments of a batch that is spread over several ranks."""

from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

Tensor: TypeAlias = Any


def global_moments(
    inputs: Tensor, axes: list[int], mask: Tensor, sum_over_ranks: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """The mean and the variance, with their dimensions kept, by one all-reduce."""
    values = tf.cast(inputs, tf.float32) if inputs.dtype.size < 4 else inputs
    is_valid = tf.ones_like(values, tf.bool)
    if mask is not None:
        is_valid &= tf.cast(mask, tf.bool)[..., None]

    def total(summands: Tensor) -> Tensor:
        return tf.reduce_sum(tf.where(is_valid, summands, tf.zeros_like(summands)), axes, keepdims=True)

    # The squares are taken around this rank's mean and reduced as float64. Otherwise the variance would be
    # lost in rounding when the mean is large.
    count = total(tf.ones_like(values))
    centre = tf.stop_gradient(tf.math.divide_no_nan(total(values), count))
    own = [count, centre, total(values - centre), total(tf.square(values - centre))]
    count, centre, first, second = (tf.cast(it, tf.float64) for it in own)
    own_sums = [count, first + count * centre, second + centre * (2 * first + count * centre)]

    count, first, second = tf.unstack(sum_over_ranks(tf.stack(own_sums)), 3)
    mean = tf.math.divide_no_nan(first, count)
    variance = tf.maximum(tf.math.divide_no_nan(second, count) - tf.square(mean), 0)
    return [tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)]
