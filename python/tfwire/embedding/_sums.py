"""Adding up a table's gradients over several backward passes."""

from typing import Any

import tensorflow as tf

from tfwire import _private
from tfwire.collectives._kernel import Tensor
from tfwire.collectives._shards import mark_merged, merged
from tfwire.embedding._dynamic import DynamicVariable
from tfwire.embedding._table import Table


class SparseSum:
    """A sum of gradients that stores only the rows that have had one, in a hash table."""

    def __init__(self, table: Table) -> None:
        self.table = table
        with tf.init_scope():
            name = f"{_private.shared_name(table)}/accumulated"
            self.rows = DynamicVariable(table.dimension, "zeros", name=name, trainable=False)

    def add(self, gradient: Tensor) -> Any:
        slices = gradient if isinstance(gradient, tf.IndexedSlices) else merged(gradient)
        with tf.control_dependencies([self.rows.sparse_read(slices.indices)]):
            return self.rows.scatter_add(slices)

    def read(self) -> Any:
        indices, values = self.rows._export()
        # A hash table's order is random, and would make rounding and eviction so.
        order = tf.argsort(indices)
        values = tf.cast(tf.gather(values, order), self.table.dtype)
        shape = (
            None
            if isinstance(self.table, DynamicVariable)
            else tf.constant(self.table.shape.as_list(), tf.int64)
        )
        return mark_merged(tf.IndexedSlices(values, tf.gather(indices, order), shape))

    def clear(self) -> Any:
        return self.rows._clear()
