"""Looks ids up at the ranks that own them, and sends the gradients back to those ranks."""

import contextvars
import numbers
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfwire import _private, _shim
from tfwire._private import variable_accessed, variable_shape
from tfwire.collectives import _lockstep
from tfwire.collectives._kernel import Tensor
from tfwire.collectives._shards import mark_merged
from tfwire.embedding._queries import Query, as_padding, combiner_named, components_of
from tfwire.embedding._table import as_ids, as_table, listed, matching, run

# While a model is traced for serving: by each table's id, the whole table that replaces it.
serving_tables = contextvars.ContextVar[dict[int, Any] | None]("stand_ins", default=None)


def lookup_sparse(
    params: Any,
    sp_ids: Any,
    *more: Any,
    sp_weights: Any = None,
    combiners: Any = None,
    hotness: Any = None,
    training: bool | None = None,
    use_low_frequency_filter: bool = False,
    padding_id: Any = None,
) -> Any:
    """Pools the rows of each sample's ids, as `tf.nn.embedding_lookup_sparse` does on a whole table.

    Each argument is for one table, or a list for several, which then share one exchange. The result is
    `[samples, dimension]` for each. Batches may differ in size, and a sample without ids gives zeros.

    A table's gradient is `IndexedSlices` for this rank's rows, summed over all ranks' losses.

    Args:
        params: tables of any kinds.
        sp_ids: this rank's ids, of rank 2: sparse, ragged or dense.
        *more: `sp_weights, combiners`, or as in SparseOperationKit of 2022, `combiners` or `hotness,
            combiners`.
        sp_weights: like the ids, or None for ones. They get no gradient.
        combiners: "sum", "mean" (the default) or "sqrtn".
        hotness: ignored.
        training: with False, a dynamic table is only read, and a key that it lacks gives zeros. That is the
            default within `evaluate`, `predict` and a layer that is called with `training=False`.
        use_low_frequency_filter: a dynamic table inserts a new key only with the chance `filter_ratio`.
            Until then the key gives zeros.
        padding_id: an id that marks padding, and does not count in a mean.

    Raises:
        tf.errors.InvalidArgumentError: at every rank, if any has an id that a static table lacks, or
            weights that do not line up with its ids.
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
        if values is None or isinstance(values, str | numbers.Integral):
            return [values] * len(tables)
        if len(listed(values)) != len(tables):
            raise RuntimeError(f"there are {len(tables)} tables, and {len(listed(values))} {name}")
        return listed(values)

    unknown = unknown_keys(training, use_low_frequency_filter)
    given = [for_each("sp_ids", sp_ids), for_each("sp_weights", sp_weights)]
    given += [for_each("combiners", combiners), for_each("padding_id", padding_id)]
    queries = []
    for table, ids, weights, combiner, padding in zip(tables, *given, strict=True):
        ids = ids if isinstance(ids, tf.SparseTensor | tf.RaggedTensor) else as_ids(ids)
        if ids.shape.rank not in (2, None):
            raise ValueError(f"sp_ids have a row of ids for each sample, and not the shape {ids.shape}")
        queries.append(Query(table, ids, weights, combiner_named(combiner), unknown, as_padding(padding)))
    vectors = [tf.cast(it, table.dtype) for it, table in zip(run_queries(queries), tables, strict=True)]
    return vectors if isinstance(sp_ids, list | tuple) else vectors[0]


def all2all_dense_embedding(param: Any, indices: Tensor, *, training: bool | None = None) -> Tensor:
    """The row of each id, as `tf.nn.embedding_lookup` gives it on a whole table of any kind.

    `training` is as for `lookup_sparse`.
    """
    table = as_table(param)
    (rows,) = run_queries([Query(table, as_ids(indices), unknown_keys=unknown_keys(training))])
    return tf.cast(rows, table.dtype)


def unknown_keys(training: bool | None, is_filtered: bool = False) -> str:
    """What a dynamic table does with a key that it lacks, as `tfwire_lookup_options` names it."""
    if training is None:
        training = not _lockstep.is_inferring() and _private.training_argument() is not False
    return "zeros" if not training else "filter" if is_filtered else "insert"


def run_queries(queries: Sequence[Query]) -> list[Tensor]:
    """Looks all of them up in one exchange between the ranks, and returns their float32 results."""
    if (whole := serving_tables.get()) is not None:
        if missing := [it.table.name for it in queries if id(it.table) not in whole]:
            raise ValueError(
                f"the model looks ids up in table {missing[0]!r}, which none of its layers holds"
            )
        return [it.shaped(whole[id(it.table)]._pooled(it)) for it in queries]
    for query in queries:
        variable_accessed(query.table)
    ids, weights = [components_of(it.bags()) for it in queries], [it.weight_components() for it in queries]
    vectors, _ = run(
        "lookup",
        [it.table for it in queries],
        ids=[as_ids(it.values) for it in ids],
        layouts=[it.layout for it in ids],
        dense_shapes=[it.dense_shape for it in ids],
        weights=[it.values for it in weights],
        weight_layouts=[it.layout for it in weights],
        weight_dense_shapes=[it.dense_shape for it in weights],
        combiners=[it.combiner or "sum" for it in queries],
        unknown_keys=[it.unknown_keys for it in queries],
        have_padding=[it.padding is not None for it in queries],
        paddings=[it.padding or 0 for it in queries],
        float_limits=[it.float_limit for it in queries],
        **matching("lookup"),
    )
    return [query.shaped(it) for query, it in zip(queries, vectors, strict=True)]


def _are_all(values: Any, kind: type) -> bool:
    return all(isinstance(it, kind) for it in listed(values))


@tf.RegisterGradient("TfwireLookup")  # type: ignore[untyped-decorator]
def _gradient(op: Any, *upstream: Tensor) -> list[Any]:
    *vectors, trace = op.outputs
    dense = [
        tf.zeros_like(y) if dy is None else tf.convert_to_tensor(dy)
        for y, dy in zip(vectors, upstream, strict=False)
    ]
    ops = _shim.load()
    gradients: list[Any] = [None] * len(op.inputs)
    dimensions, dynamics, dtypes = (op.get_attr(it) for it in ("dimensions", "dynamics", "dtypes"))
    for index, pooled in enumerate(ops.tfwire_lookup_gradient(dense, trace, **matching("lookup_gradient"))):
        indices, values = ops.tfwire_merge_gradient(pooled, dimension=dimensions[index])
        indices.set_shape([None])
        values.set_shape([None, dimensions[index]])
        shape = None if dynamics[index] else variable_shape(op.inputs[index])
        gradient = tf.IndexedSlices(tf.cast(values, dtypes[index]), indices, shape)
        gradients[index] = mark_merged(gradient, pooled)
    return gradients
