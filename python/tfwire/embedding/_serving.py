"""Sharded tables, and models that have them, in stock TensorFlow's ops, which need nothing of tfwire."""

import os
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tfwire.collectives as hvd
from tfwire import _private
from tfwire._context import setting
from tfwire.collectives._kernel import Tensor
from tfwire.collectives._shards import tables_of
from tfwire.embedding import _lookup
from tfwire.embedding._all_ranks import gather_or_raise
from tfwire.embedding._dynamic import as_dynamic
from tfwire.embedding._queries import Query, inexact_ids
from tfwire.embedding._static import StaticTable
from tfwire.embedding._table import as_ids, as_table


class ServingTable(tf.Module):  # type: ignore[misc]
    """A whole table in stock TensorFlow's variables and ops, for `tf.saved_model.save`.

    Attributes:
        embeddings: a variable with all the rows.
        keys: for a dynamic table, a variable with the key of each row, in ascending order. Otherwise None.
    """

    def __init__(self, embeddings: Tensor, keys: Tensor = None) -> None:
        super().__init__()
        self.embeddings = tf.Variable(embeddings, trainable=False, name="embeddings")
        self.keys = None if keys is None else tf.Variable(keys, trainable=False, name="keys")

    @tf.function(input_signature=[tf.TensorSpec(None, tf.int64)])  # type: ignore[untyped-decorator]
    def __call__(self, ids: Tensor) -> Tensor:
        """The row of each id. A key that a dynamic table never had gives zeros."""
        if self.keys is None:
            return tf.gather(self.embeddings, ids)
        count, dimension = self.embeddings.shape
        if count == 0:
            return tf.zeros(tf.concat([tf.shape(ids), [dimension]], 0), self.embeddings.dtype)
        places = tf.searchsorted(self.keys, tf.reshape(ids, [-1]), out_type=tf.int64)
        places = tf.reshape(tf.minimum(places, count - 1), tf.shape(ids))
        is_known = tf.equal(tf.gather(self.keys, places), ids)
        return tf.where(tf.expand_dims(is_known, -1), tf.gather(self.embeddings, places), 0.0)

    def _pooled(self, query: Query) -> Tensor:
        """What `TfwireLookup` gives when it only reads."""
        bags = query.bags()
        if isinstance(bags, tf.SparseTensor):
            ids, samples, count = bags.values, bags.indices[:, 0], bags.dense_shape[0]
        elif isinstance(bags, tf.RaggedTensor):
            ids, samples, count = bags.values, bags.value_rowids(), bags.nrows()
        else:
            ids, count = tf.reshape(bags, [-1]), tf.shape(bags)[0]
            samples = tf.range(tf.size(bags)) // (tf.shape(bags)[1] if bags.shape.rank != 1 else 1)
        ids = as_ids(ids)
        if query.float_limit:
            tf.debugging.assert_less(
                tf.abs(ids), tf.cast(query.float_limit, tf.int64), inexact_ids(query.float_limit)
            )
        given = query.weight_components().values
        weights = tf.ones_like(ids, tf.float32) if query.weights is None else tf.reshape(given, tf.shape(ids))
        if query.padding is not None:
            ids, samples, weights = (
                tf.boolean_mask(it, ids != query.padding) for it in (ids, samples, weights)
            )

        def total(values: Tensor) -> Tensor:
            return tf.math.unsorted_segment_sum(values, samples, count)

        rows = tf.ensure_shape(self(ids), [None, self.embeddings.shape[1]])
        sums = total(tf.cast(rows, tf.float32) * weights[:, None])
        if query.combiner in (None, "sum"):
            return sums
        divisors = total(weights) if query.combiner == "mean" else tf.sqrt(total(tf.square(weights)))
        return tf.math.divide_no_nan(sums, divisors[:, None])


def export_for_serving(var: Any, root_rank: int = 0) -> ServingTable | None:
    """Gathers a table at `root_rank`, which needs memory for two copies. All call it; the others get None."""
    table, rank, size = as_table(var), hvd.rank(), hvd.size()
    if not 0 <= root_rank < size:
        raise ValueError(f"there is no rank {root_rank} in a job of {size}")
    table._check_is_laid_out()
    if isinstance(table, StaticTable):
        ids = table._ids(rank)
        keys, rows = np.arange(ids.start, ids.stop, ids.step, dtype=np.int64), table.read_value()
    else:
        keys = as_dynamic(table)._own_keys()
        rows = tf.cast(as_dynamic(table)._read("peek", keys)[0], table.dtype)
    splits = [len(keys) * (to == root_rank) for to in range(size)]
    keys = hvd.alltoall(keys, splits, name=f"keys of {table.name}")[0].numpy()
    rows = hvd.alltoall(rows, splits, name=f"rows of {table.name}")[0]
    if rank != root_rank:
        return None
    order = np.argsort(keys)
    rows = tf.gather(rows, order)
    return ServingTable(rows, None if isinstance(table, StaticTable) else keys[order])


def export_model(
    model: Any, path: str | os.PathLike[str], input_signature: Any = None, root_rank: int = 0
) -> None:
    """Writes a model of Keras 3, with its tables whole, as a SavedModel that runs without tfwire.

    All ranks call it, and `root_rank` writes. It needs memory for all tables, and once more for the largest.
    As after Keras's own `export`, the model is called by `serve`, or by the signature "serving_default".

    Args:
        input_signature: a list with the spec of the model's argument. One with `keras.Input` needs none.

    Raises:
        tfwire.Error: at every rank, if the model cannot be traced or written.
    """
    if not model.built:
        raise ValueError(f"model {model.name!r} has not been built: call it, or fit it, first")
    signature = input_signature or _signature_of(model)
    tables = tables_of(model)
    whole = {id(it): export_for_serving(it, root_rank) for it in tables}

    def write() -> None:
        serve = tf.function(lambda *inputs: model(*inputs, training=False), input_signature=signature)
        # Not the model itself, whose sharded variables Keras would save. The archive finds the other
        # variables in the function.
        archive = keras.export.ExportArchive()
        for resource in _resources_of(model):
            archive.track(resource)
        with setting(_lookup.serving_tables, whole):
            serve.get_concrete_function()
            archive.add_endpoint("serve", serve)
            archive.write_out(os.fspath(path), verbose=False)

    gather_or_raise("export", write if hvd.rank() == root_rank else lambda: None, "the model")


def _resources_of(model: Any) -> list[Any]:
    """The resources that the export must track, such as the vocabularies of its preprocessing layers."""
    values = [it for layer in _private.layers_of(model) for it in vars(layer).values()]
    values += [it for group in values if isinstance(group, list | tuple) for it in group]
    values += [it for group in values if isinstance(group, dict) for it in group.values()]
    return [it for it in values if isinstance(it, tf.saved_model.experimental.TrackableResource | tf.Module)]


def _signature_of(model: Any) -> list[Any]:
    def spec(tensor: Any) -> Any:
        shape = (None, *tensor.shape[1:])
        if tensor.sparse:
            return tf.SparseTensorSpec(shape, tensor.dtype)
        if tensor.ragged:
            return tf.RaggedTensorSpec(shape, tensor.dtype)
        return tf.TensorSpec(shape, tensor.dtype, tensor.name)

    if not getattr(model, "inputs", None):
        raise ValueError(f"model {model.name!r} has no keras.Input, so it needs an input_signature")
    return [
        keras.tree.map_structure(
            spec, model.inputs[0] if isinstance(model, keras.Sequential) else model.input
        )
    ]
