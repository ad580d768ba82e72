"""Looking ids up at their owners, and the gradient's way back."""

import numbers
from typing import Any, NamedTuple

import tensorflow as tf

from tfwire import _shim
from tfwire._private import variable_accessed, variable_shape
from tfwire.collectives._kernel import Tensor
from tfwire.embedding._table import as_ids, as_table, listed, matching, run

_COMBINERS = {"sum": "sum", "mean": "mean", "average": "mean", "sqrtn": "sqrtn"}


class _Batch(NamedTuple):
    """As `TfwireLookup` takes it."""

    ids: Tensor
    layout: Tensor
    dense_shape: Tensor
    weights: Tensor
    samples: int | None


def lookup_sparse(
    params: Any, sp_ids: Any, *more: Any, sp_weights: Any = None, combiners: Any = None, hotness: Any = None
) -> Any:
    """Pools the rows of each sample's ids, as `tf.nn.embedding_lookup_sparse` does on a whole table.

    Each argument is for one table, or a list for several, which then share one exchange. The result is
    `[samples, dimension]` for each. Batches may differ in size, and a sample without ids gives zeros.

    A table's gradient is `IndexedSlices` for this rank's rows, summed over all ranks' losses.

    Args:
        params: tables of any kinds.
        sp_ids: this rank's ids, of rank 2: sparse, ragged or dense.
        *more: `sp_weights, combiners`, or as in 2022, `combiners` or `hotness, combiners`.
        sp_weights: like the ids, or None for ones. They get no gradient.
        combiners: "sum", "mean" (the default) or "sqrtn".
        hotness: ignored.

    Raises:
        tf.errors.InvalidArgumentError: at every rank, if any has an id that a static table lacks.
    """
    if len(more) > 2:
        raise TypeError(f"lookup_sparse takes up to 4 positional arguments, and got {len(more) + 2}")
    if more and _are_all(more[0], str) and len(more) == 1:
        combiners = more[0]
    elif more:
        sp_weights = sp_weights if _are_all(more[0], numbers.Integral) else more[0]
        combiners = more[1] if len(more) > 1 else combiners
    tables = [as_table(it) for it in listed(params)]

    def for_each(name: str, values: Any) -> list[Any]:
        if values is None or isinstance(values, str):
            return [values] * len(tables)
        if len(listed(values)) != len(tables):
            raise RuntimeError(f"there are {len(tables)} tables, and {len(listed(values))} {name}")
        return listed(values)

    batches = list(map(_batch, for_each("sp_ids", sp_ids), for_each("sp_weights", sp_weights)))
    for table in tables:
        variable_accessed(table)
    vectors, _ = run(
        "lookup",
        tables,
        ids=[it.ids for it in batches],
        layouts=[it.layout for it in batches],
        dense_shapes=[it.dense_shape for it in batches],
        weights=[it.weights for it in batches],
        combiners=[combiner_named(it) for it in for_each("combiners", combiners)],
        **matching("lookup"),
    )
    for found, table, batch in zip(vectors, tables, batches, strict=True):
        found.set_shape([batch.samples, table.dimension])
    return list(vectors) if isinstance(sp_ids, list | tuple) else vectors[0]


def all2all_dense_embedding(param: Any, indices: Tensor) -> Tensor:
    """The row of each id, as `tf.nn.embedding_lookup` gives it on a whole table of any kind."""
    ids = as_ids(indices)
    rows = lookup_sparse(param, tf.reshape(ids, [-1, 1]), combiners="sum")
    shaped = tf.reshape(rows, tf.concat([tf.shape(ids), rows.shape[1:]], 0))
    shaped.set_shape(ids.shape.concatenate(rows.shape[1:]))
    return shaped


def combiner_named(name: str | None) -> str:
    if (found := _COMBINERS.get("mean" if name is None else str(name).lower())) is None:
        raise ValueError(f'the combiner is "sum", "mean" or "sqrtn", and not {name!r}')
    return found


def _are_all(values: Any, kind: type) -> bool:
    return all(isinstance(it, kind) for it in listed(values))


def _batch(ids: Any, weights: Any) -> _Batch:
    ids = ids if isinstance(ids, tf.SparseTensor | tf.RaggedTensor) else as_ids(ids)
    if ids.shape.rank not in (2, None):
        raise ValueError(f"sp_ids have a row of ids for each sample, and not the shape {ids.shape}")
    dense_shape = tf.constant([], tf.int64)
    if isinstance(ids, tf.SparseTensor):
        layout, dense_shape = ids.indices, ids.dense_shape
    elif isinstance(ids, tf.RaggedTensor):
        layout = tf.cast(ids.row_splits, tf.int64)
    else:
        shape = tf.shape(ids, tf.int64)
        layout = tf.range(shape[0] + 1) * shape[1]
    weights = 1.0 if weights is None else tf.reshape(tf.cast(_values(weights), tf.float32), [-1])
    samples = tf.compat.dimension_value(ids.shape[0])
    return _Batch(as_ids(_values(ids)), layout, dense_shape, tf.convert_to_tensor(weights), samples)


def _values(tensor: Any) -> Tensor:
    return tensor.values if isinstance(tensor, tf.SparseTensor | tf.RaggedTensor) else tensor


@tf.RegisterGradient("TfwireLookup")  # type: ignore[untyped-decorator]
def _gradient(op: Any, *upstream: Tensor) -> list[Any]:
    *vectors, trace = op.outputs
    dense = [
        tf.zeros_like(y) if dy is None else tf.convert_to_tensor(dy)
        for y, dy in zip(vectors, upstream, strict=False)
    ]
    found = _shim.load().tfwire_lookup_gradient(dense, trace, **matching("lookup_gradient"))
    gradients: list[Any] = [None] * len(op.inputs)
    for index, (indices, values) in enumerate(zip(*found, strict=True)):
        indices.set_shape([None])
        values = tf.reshape(values, [-1, op.get_attr("dimensions")[index]])
        shape = None if op.get_attr("dynamics")[index] else variable_shape(op.inputs[index])
        gradients[index] = tf.IndexedSlices(values, indices, shape)
    return gradients
