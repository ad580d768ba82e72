"""The tables of tfwire.embedding, as far as training must know them: each rank has its own rows."""

from typing import Any

import tensorflow as tf

from tfwire import _private
from tfwire.collectives._kernel import Tensor


def is_sharded(variable: Any) -> bool:
    return bool(getattr(_private.unwrapped(variable), "_tfwire_is_sharded", False))


def tables_of(layer: Any) -> list[Any]:
    """Those among its weights, and then those that it and its layers hold as plain attributes, each once."""
    found = list(layer.weights)
    for inner in _private.layers_of(layer):
        for name, value in sorted(vars(inner).items()):
            items = value.values() if isinstance(value, dict) else value
            if not name.startswith("_self_"):
                found += items if isinstance(value, dict | list | tuple) else [value]
    variables = [it for it in map(_private.unwrapped, found) if isinstance(it, tf.Variable)]
    return list({id(it): it for it in variables if is_sharded(it)}.values())


def mark_merged(gradient: Any, pooled: Tensor = None) -> Any:
    """Notes that `IndexedSlices` have each row once, and what a lookup has made them from."""
    gradient.values._tfwire_merged = (gradient.indices, pooled)
    return gradient


def pooled_form(gradient: Any) -> Tensor | None:
    """What `mark_merged` was told, if nothing has changed the gradient since."""
    return gradient.values._tfwire_merged[1] if _is_merged(gradient) else None


def merged(gradient: Tensor) -> Any:
    """A table's gradient as `IndexedSlices` that have each row once."""
    if not isinstance(gradient, tf.IndexedSlices):
        shape = tf.shape(gradient, tf.int64)
        return tf.IndexedSlices(gradient, tf.range(shape[0]), shape)
    if _is_merged(gradient):
        return gradient
    # A table that is looked up twice has two gradients, one after the other.
    indices, places = tf.unique(gradient.indices)
    values = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(indices))
    return mark_merged(tf.IndexedSlices(values, indices, gradient.dense_shape))


def values_of(gradient: Tensor) -> Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def with_values(gradient: Tensor, values: Tensor) -> Tensor:
    """A gradient for the same rows."""
    if not isinstance(gradient, tf.IndexedSlices):
        return values
    result = tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return mark_merged(result) if _is_merged(gradient) else result


def _is_merged(gradient: Any) -> bool:
    return getattr(gradient.values, "_tfwire_merged", (None,))[0] is gradient.indices
