"""A sharded table as one ordinary table, which needs nothing of tfwire."""

from typing import Any

import numpy as np
import tensorflow as tf

import tfwire.collectives as hvd
from tfwire.collectives._kernel import Tensor
from tfwire.embedding._static import StaticTable
from tfwire.embedding._table import DISTRIBUTED, as_table


class ServingTable(tf.Module):  # type: ignore[misc]
    """A whole table in stock TensorFlow's variables and ops, for `tf.saved_model.save`.

    Attributes:
        embeddings: a variable with all the rows.
        keys: for a dynamic table, a variable with the key of each row, rising. Otherwise None.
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
            return tf.zeros(tf.concat([tf.shape(ids), [dimension]], 0))
        places = tf.searchsorted(self.keys, tf.reshape(ids, [-1]), out_type=tf.int64)
        places = tf.reshape(tf.minimum(places, count - 1), tf.shape(ids))
        is_known = tf.equal(tf.gather(self.keys, places), ids)
        return tf.where(tf.expand_dims(is_known, -1), tf.gather(self.embeddings, places), 0.0)


def export_for_serving(var: Any, root_rank: int = 0) -> ServingTable | None:
    """Gathers a table at `root_rank`, which needs memory for two copies. All call it; the others get None."""
    table, rank, size = as_table(var), hvd.rank(), hvd.size()
    if not 0 <= root_rank < size:
        raise ValueError(f"there is no rank {root_rank} in a job of {size}")
    if isinstance(table, StaticTable):
        ids = table._ids(rank)
        keys, rows = np.arange(ids.start, ids.stop, ids.step, dtype=np.int64), table.read_value()
    else:
        keys, rows = table._export()
        owners = keys % size if table.target_gpu == DISTRIBUTED else tf.fill(keys.shape, table.target_gpu)
        keys, rows = keys[owners == rank], rows[owners == rank]
    splits = [len(keys) * (to == root_rank) for to in range(size)]
    keys = hvd.alltoall(keys, splits, name=f"keys of {table.name}")[0].numpy()
    rows = hvd.alltoall(rows, splits, name=f"rows of {table.name}")[0]
    if rank != root_rank:
        return None
    order = np.argsort(keys)
    rows = tf.gather(rows, order)
    return ServingTable(rows, None if isinstance(table, StaticTable) else keys[order])
