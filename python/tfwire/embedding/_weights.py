"""A table as a weight of Keras 3, which accepts only its own variables as weights."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfwire import _private
from tfwire.collectives._kernel import Tensor
from tfwire.embedding._dynamic import DynamicVariable
from tfwire.embedding._table import Table


class _Snapshot(np.ndarray):
    """What `get_weights` gives for a dynamic table. Keras wants a fixed shape, so its rows are attributes."""

    keys: Tensor
    rows: Tensor


@_private.overrides("_initialize_with_initializer")
class _TableWeight(keras.Variable):  # type: ignore[misc]
    def __init__(self, table: Table, trainable: bool) -> None:
        shape = (table.shape[0] or 0, table.dimension)
        super().__init__(lambda: table, shape, table.dtype.name, trainable, autocast=False, name="table")

    def _initialize_with_initializer(self, initializer: Any) -> None:
        _private.set_inner_variable(self, initializer())


class _DynamicWeight(_TableWeight):
    """To Keras it looks like a weight with no rows."""

    def numpy(self) -> np.ndarray:
        snapshot = np.empty(self.shape, self.dtype).view(_Snapshot)
        snapshot.keys, snapshot.rows = self.value._export()
        return snapshot

    def assign(self, value: Any) -> Any:
        if not hasattr(value, "rows"):
            raise ValueError(
                f"the dynamic table {self.value.name!r} takes only the same array that get_weights gave, "
                "which has its rows as an attribute: use export and assign of tfwire.embedding"
            )
        self.value._update("replace", value.keys, value.rows)
        return value

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Tensor:
        """This rank's rows in no set order, as for a histogram."""
        return tf.cast(self.value._export()[1], dtype or self.dtype)


def weight_for(table: Table, trainable: bool) -> Any:
    return (_DynamicWeight if isinstance(table, DynamicVariable) else _TableWeight)(table, trainable)
