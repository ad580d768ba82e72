"""A lookup in one table, with ids in dense, ragged or sparse tensors."""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from tfwire.collectives._kernel import Tensor
from tfwire.embedding._table import Table, as_float32

_COMBINERS = {"sum": "sum", "mean": "mean", "average": "mean", "sqrtn": "sqrtn"}
_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


class Components(NamedTuple):
    """Ids or weights, as `TfwireLookup` takes them."""

    values: Tensor
    layout: Tensor
    dense_shape: Tensor


@dataclass
class Query:
    """`unknown_keys`, `padding` and `float_limit` are as in `tfwire_lookup_options`."""

    table: Table
    ids: Any
    weights: Any = None
    combiner: str | None = None
    """None gives each id its row."""
    unknown_keys: str = "insert"
    padding: int | None = None
    float_limit: int = 0

    def bags(self) -> Any:
        """The ids, with a row for each vector of the result.

        In a flat tensor of ids, each id is its own bag.
        """
        if self.combiner is not None:
            return self.ids
        ids = self._dense_ids()
        return ids if ids.shape.rank == 1 else tf.reshape(ids, [-1])

    def weight_components(self) -> Components:
        values, layout, dense_shape = components_of(1.0 if self.weights is None else self.weights)
        if self.weights is not None and layout.shape.rank == 0 and as_float32(values).shape.rank == 0:
            raise ValueError(f"table {self.table.name!r} needs a weight for each id, and not one for all")
        return Components(as_float32(values), layout, dense_shape)

    def shaped(self, vectors: Tensor) -> Tensor:
        """The result, from a vector for each bag."""
        dimension = self.table.dimension
        if self.combiner is not None:
            vectors.set_shape([tf.compat.dimension_value(self.ids.shape[0]), dimension])
            return vectors
        ids = self._dense_ids()
        if ids.shape.rank != 1:
            vectors = tf.reshape(vectors, tf.concat([tf.shape(ids), [dimension]], 0))
        vectors.set_shape(ids.shape.concatenate([dimension]))
        return self.ids.with_flat_values(vectors) if isinstance(self.ids, tf.RaggedTensor) else vectors

    def _dense_ids(self) -> Tensor:
        return self.ids.flat_values if isinstance(self.ids, tf.RaggedTensor) else self.ids


def components_of(tensor: Any) -> Components:
    none = tf.constant([], tf.int64)
    if isinstance(tensor, tf.SparseTensor):
        return Components(tensor.values, tensor.indices, tensor.dense_shape)
    if isinstance(tensor, tf.RaggedTensor):
        return Components(tensor.values, tf.cast(tensor.row_splits, tf.int64), none)
    return Components(tensor, tf.constant(0, tf.int64), none)


def combiner_named(name: str | None) -> str:
    if (found := _COMBINERS.get("mean" if name is None else str(name).lower())) is None:
        raise ValueError(f'the combiner is "sum", "mean" or "sqrtn", and not {name!r}')
    return found


def as_padding(given: Any) -> int | None:
    """The padding id as an int64. One above that range wraps around, as ids of uint64 do."""
    if given is None:
        return None
    try:
        value = operator.index(given)
    except TypeError:
        raise TypeError(f"padding_id is an integer, and not {given!r}") from None
    if not -(2**63) <= value < 2**64:
        raise ValueError(f"padding_id has at most 64 bits, and cannot be {value}")
    return value if value < 2**63 else value - 2**64


def from_floats(ids: Any) -> tuple[Any, int]:
    """The ids as integers, and the limit below which their float type holds whole numbers exactly.

    An id that is not whole, or not below the limit, is replaced by the limit, which the lookup refuses.
    """
    if not ids.dtype.is_floating:
        return ids, 0
    limit = 1 << _SIGNIFICANT_BITS[ids.dtype.name]
    if isinstance(ids, tf.SparseTensor | tf.RaggedTensor):
        return ids.with_values(from_floats(ids.values)[0]), limit
    is_exact = (tf.abs(ids) < float(limit)) & (tf.floor(ids) == ids)
    return tf.cast(tf.where(is_exact, ids, tf.cast(float(limit), ids.dtype)), tf.int64), limit


def inexact_ids(limit: int) -> str:
    return (
        f"tfwire: ids came as floats, which are exact only for whole numbers below {limit}, and one is not "
        "among those. Give the model integers"
    )
