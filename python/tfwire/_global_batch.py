"""A batch that is spread over several ranks.

A rank's loss is the mean over its own rows, as in one process. Its *fraction* is its rows divided by the rows
of all ranks. The loss of the whole batch is the sum of each rank's loss times its fraction, and the same
holds for the gradient.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

Tensor: TypeAlias = Any


def rows_of(batch: Any) -> Tensor:
    tensors = [it for it in tf.nest.flatten(batch) if tf.is_tensor(it) or isinstance(it, np.ndarray)]
    tensors = [it for it in tensors if tf.TensorShape(it.shape).rank != 0]
    if not tensors:
        raise ValueError("tfwire cannot tell how many rows a batch has: it holds no tensor with rows")
    first = tensors[0]
    if tf.executing_eagerly():
        return first.shape[0]
    return first.nrows() if isinstance(first, tf.RaggedTensor) else tf.shape(first)[0]


def fraction_of(count: Tensor, sum_over_ranks: Callable[[Tensor], Tensor]) -> Tensor:
    count = tf.stop_gradient(tf.cast(count, tf.float64))
    return tf.math.divide_no_nan(count, sum_over_ranks(count))


def as_mean_over_rows(
    loss: Tensor,
    reduction: str,
    mask: Tensor,
    sample_weight: Tensor,
    fraction: Tensor,
    sum_over_ranks: Callable[[Tensor], Tensor],
) -> Tensor:
    """Scales a loss that is not a plain mean over rows, so that weighting it by `fraction` is still right."""
    divides_by_weights = reduction == "mean_with_sample_weight"
    weights = [it for it in (mask, sample_weight if divides_by_weights else None) if it is not None]
    # Keras leaves the losses of no rows unreduced.
    loss = tf.reduce_sum(loss)
    if reduction == "sum":
        weight = tf.constant(1, tf.float64)
    elif weights:
        # Transposed, so that a weight for each row broadcasts over the row.
        transposed = [tf.transpose(tf.cast(it, tf.float32)) for it in weights]
        weight = fraction_of(tf.reduce_sum(functools.reduce(tf.multiply, transposed)), sum_over_ranks)
    else:
        return loss
    return loss * tf.cast(tf.math.divide_no_nan(weight, fraction), loss.dtype)
