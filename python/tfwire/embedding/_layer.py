"""A layer of Keras 3 with a sharded table."""

from typing import Any

import keras
import tensorflow as tf

from tfwire import _private
from tfwire.collectives._kernel import Tensor
from tfwire.embedding._dynamic import DynamicVariable
from tfwire.embedding._lookup import all2all_dense_embedding, combiner_named, lookup_sparse
from tfwire.embedding._static import Variable
from tfwire.embedding._table import Table


@_private.overrides("_initialize_with_initializer")
class _TableWeight(keras.Variable):  # type: ignore[misc]
    """Keras takes only its own variables for weights. A dynamic table counts as one with no rows."""

    def __init__(self, table: Table) -> None:
        shape = (table.shape[0] or 0, table.dimension)
        super().__init__(lambda: table, shape, "float32", autocast=False, name="table")

    def _initialize_with_initializer(self, initializer: Any) -> None:
        _private.set_inner_variable(self, initializer())


@keras.saving.register_keras_serializable("tfwire")
class Embedding(keras.layers.Layer):  # type: ignore[misc]
    """Looks ids up in a table that is sharded over the ranks. Every rank must call it equally often.

    Args:
        input_dim: the number of rows, or None for a dynamic table, which needs an `OptimizerWrapper`.
        output_dim: their length.
        combiner: "sum", "mean" or "sqrtn" pools each sample's ids, which may be sparse or ragged and have
            `weights`. With None, each id gives its row.
        embeddings_initializer: a string, as for `DynamicVariable`, or for a static table one of Keras.
        mode, seed, max_capacity: as for `Variable` and `DynamicVariable`.
    """

    def __init__(
        self,
        input_dim: int | None,
        output_dim: int,
        combiner: str | None = None,
        embeddings_initializer: Any = "random",
        mode: str | None = None,
        seed: int | None = None,
        max_capacity: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**{"autocast": False} | options)
        if input_dim is not None and max_capacity is not None:
            raise ValueError("max_capacity is for a dynamic table, whose input_dim is None")
        initializer = (
            keras.saving.deserialize_keras_object(embeddings_initializer)
            if isinstance(embeddings_initializer, dict)
            else embeddings_initializer
        )
        self.input_dim, self.output_dim, self.embeddings_initializer = input_dim, output_dim, initializer
        self.combiner = combiner and combiner_named(combiner)
        self.mode, self.seed, self.max_capacity = mode, seed, max_capacity
        self.supports_jit = False
        # Without the scope of whatever builds it, so that a dump's files have the layer's name.
        with tf.init_scope(), tf.name_scope(""):
            common: dict[str, Any] = {
                "initializer": initializer,
                "name": self.name,
                "mode": mode,
                "seed": seed,
            }
            if input_dim is None:
                table: Table = DynamicVariable(output_dim, max_capacity=max_capacity, **common)
            else:
                table = Variable(shape=[input_dim, output_dim], **common)
        with keras.name_scope(self.name):
            self.embeddings = _TableWeight(table)
        self.built = True

    @property
    def table(self) -> Table:
        """This rank's part."""
        table: Table = self.embeddings.value
        return table

    def call(self, inputs: Any, weights: Any = None) -> Tensor:
        """The row of each id or, with a combiner, one combined row for each sample."""
        ids = inputs if tf.as_dtype(inputs.dtype).is_integer else tf.cast(inputs, tf.int64)
        if self.combiner:
            rows = lookup_sparse(self.table, ids, sp_weights=weights, combiners=self.combiner)
        elif weights is not None or isinstance(ids, tf.SparseTensor):
            raise ValueError(f"layer {self.name!r} needs a combiner for weights and for sparse ids")
        else:
            rows = tf.ragged.map_flat_values(all2all_dense_embedding, self.table, ids)
        return tf.cast(rows, self.compute_dtype)

    def compute_output_spec(self, inputs: Any, weights: Any = None) -> Any:
        """The shape and type that `call` gives, with no lookup."""
        shape = (*(inputs.shape[:1] if self.combiner else inputs.shape), self.output_dim)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=inputs.ragged and not self.combiner)

    def get_config(self) -> dict[str, Any]:
        names = [
            "input_dim",
            "output_dim",
            "combiner",
            "embeddings_initializer",
            "mode",
            "seed",
            "max_capacity",
        ]
        own = {name: keras.saving.serialize_keras_object(getattr(self, name)) for name in names}
        return {**super().get_config(), **own}

    def save_own_variables(self, store: Any) -> None:
        self.table._save_to(store)

    def load_own_variables(self, store: Any) -> None:
        self.table._load_from(store)
