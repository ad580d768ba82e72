"""What training needs to know of a sharded table, of which each rank has different rows.

`tfwire.embedding` implements the interfaces here. This package imports nothing from that one.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import tensorflow as tf

from tfwire import _private
from tfwire.collectives._kernel import Tensor


class ElasticTables(Protocol):
    """Keeps the tables of an elastic state correct when the job's ranks change."""

    def slots(self) -> list[Any]: ...
    def after_commit(self) -> None: ...
    def before_change(self, leaving: Sequence[int]) -> None: ...
    def after_change(self) -> bool: ...


class ShardedTable:
    """A base of the variables that hold one rank's shard of a table."""

    _tfwire_is_sharded = True

    def _new_sum(self) -> Any:
        """An empty sum of its gradients, with the methods of `DenseSum`."""
        raise NotImplementedError

    def _new_elastic_tables(
        self,
        contents: Callable[[], Any],
        folder: str | os.PathLike[str] | None,
        commits_per_save: int,
        get_attributes: Callable[[], Any],
        set_attributes: Callable[[Any], None],
    ) -> ElasticTables:
        """For all the tables in `contents()`, of which this is one."""
        raise NotImplementedError


def mark_sharded(variable: Any) -> None:
    """For a plain variable that holds some of a table's rows, or an optimizer's state for them."""
    variable._tfwire_is_sharded = True


def is_sharded(variable: Any) -> bool:
    """Whether it is a `ShardedTable`, or has been given to `mark_sharded`."""
    return bool(getattr(_private.unwrapped(variable), "_tfwire_is_sharded", False))


def tables_of(layer: Any) -> list[Any]:
    """The tables among its weights, then those that it or its layers hold as attributes, each once."""
    found = list(layer.weights)
    for inner in _private.layers_of(layer):
        for name, value in sorted(vars(inner).items()):
            items = value.values() if isinstance(value, dict) else value
            if not name.startswith("_self_"):
                found += items if isinstance(value, dict | list | tuple) else [value]
    variables = [it for it in map(_private.unwrapped, found) if isinstance(it, tf.Variable)]
    return list({id(it): it for it in variables if is_sharded(it)}.values())


def mark_merged(gradient: Any, pooled: Tensor = None) -> Any:
    """Notes that `IndexedSlices` have each row once, and keeps the pooled gradient they came from."""
    gradient.values._tfwire_merged = (gradient.indices, pooled)
    return gradient


def pooled_form(gradient: Any) -> Tensor | None:
    """The `pooled` that was given to `mark_merged`, if nothing has changed the gradient since."""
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
