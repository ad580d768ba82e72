"""Layers of Keras 3 with sharded tables."""

import inspect
import random
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tfwire.collectives._kernel import Tensor
from tfwire.embedding import _initializers, _lookup
from tfwire.embedding._dynamic import DynamicVariable
from tfwire.embedding._queries import Query, as_padding, combiner_named, from_floats
from tfwire.embedding._static import Variable
from tfwire.embedding._table import Table
from tfwire.embedding._weights import weight_for


class Feature:
    """How an input of an `EmbeddingCollection` is looked up."""

    __slots__ = {
        "combiner": "As for `Embedding`.",
        "mask_zero": "As for `Embedding`.",
        "padding_id": "As for `Embedding`.",
        "table": "The name of one of the collection's tables.",
    }

    def __init__(
        self, table: str, combiner: str | None = None, padding_id: int | None = None, mask_zero: bool = False
    ) -> None:
        if mask_zero and padding_id not in (None, 0):
            raise ValueError(f"mask_zero makes 0 the padding, so padding_id cannot be {padding_id}")
        self.table, self.combiner = table, combiner and combiner_named(combiner)
        self.padding_id, self.mask_zero = as_padding(padding_id), mask_zero

    def _config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__}

    def _masked_id(self) -> int | None:
        return 0 if self.mask_zero else self.padding_id

    def _mask(self, ids: Any) -> Any:
        is_dense = not isinstance(ids, tf.RaggedTensor) and not getattr(ids, "ragged", False)
        if self.combiner or self._masked_id() is None or not is_dense:
            return None
        return keras.ops.not_equal(keras.ops.cast(ids, "int64"), self._masked_id())


@keras.saving.register_keras_serializable("tfwire")
class Embedding(keras.layers.Layer):  # type: ignore[misc]
    """Looks ids up in a table that is sharded over the ranks. Every rank must call it equally often.

    With `training=False`, or while it is not trainable, a dynamic table is only read, and a key that it lacks
    gives zeros. With `dtype="float16"` the table is stored in that type.

    Args:
        input_dim: the number of rows, or None for a dynamic table, which needs an `OptimizerWrapper`.
        output_dim: their length.
        combiner: "sum", "mean" or "sqrtn" pools each sample's ids, which may be sparse or ragged and have
            `weights`, which get no gradient. With None, each id gives its row.
        embeddings_initializer: a string as for `DynamicVariable`, or what `keras.layers.Embedding` takes.
        mode, seed, max_capacity: as for `Variable` and `DynamicVariable`. Without a seed, it takes one as
            other layers do, so `keras.utils.set_random_seed` fixes it.
        padding_id: an id that marks padding. A combiner leaves it out. Without a combiner it gives zeros, and
            is masked.
        mask_zero: as in Keras, id 0 has a row and is masked. A combiner leaves it out.
        filter_ratio: if it is given, a dynamic table inserts a new key only with that chance at each step.
        track_changes: as for `DynamicVariable`.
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
        *,
        padding_id: int | None = None,
        mask_zero: bool = False,
        filter_ratio: float | None = None,
        track_changes: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**{"autocast": False} | options)
        given = {
            "max_capacity": max_capacity,
            "filter_ratio": filter_ratio,
            "track_changes": track_changes or None,
        }
        of_dynamic = {name: it for name, it in given.items() if it is not None}
        if input_dim is not None and of_dynamic:
            raise ValueError(f"{next(iter(of_dynamic))} is for a dynamic table, whose input_dim is None")
        if isinstance(embeddings_initializer, dict):
            embeddings_initializer = keras.saving.deserialize_keras_object(embeddings_initializer)
        if seed is None and isinstance(embeddings_initializer, str):
            seed = random.randint(1, 10**9)
        self.input_dim, self.output_dim, self.embeddings_initializer = (
            input_dim,
            output_dim,
            embeddings_initializer,
        )
        self.combiner, self.padding_id, self.mask_zero = combiner, padding_id, mask_zero
        self.combiner = self._feature().combiner
        self.mode, self.seed, self.max_capacity = mode, seed, max_capacity
        self.filter_ratio, self.track_changes = filter_ratio, track_changes
        self.supports_jit = False
        table = self._new_table(of_dynamic)
        with keras.name_scope(self.name):
            self.embeddings = weight_for(table, self.trainable)
        self.built = True

    def _new_table(self, of_dynamic: dict[str, Any]) -> Table:
        initializer = self.embeddings_initializer
        if (
            callable(initializer)
            and not inspect.isclass(initializer)
            and not _initializers.is_of_keras(initializer)
        ):
            initializer = _initializers.Function(initializer)
        dtype = "float16" if self.variable_dtype == "float16" else "float32"
        common = {
            "initializer": initializer,
            "name": self.name,
            "mode": self.mode,
            "seed": self.seed,
            "dtype": dtype,
        }
        # Without the scope of whatever builds it, so that a dump's files have the layer's name.
        with tf.init_scope(), tf.name_scope(""):
            if self.input_dim is None:
                return DynamicVariable(self.output_dim, **common, **of_dynamic)
            return Variable(shape=[self.input_dim, self.output_dim], **common)

    @property
    def table(self) -> Table:
        """This rank's shard of the table."""
        table: Table = self.embeddings.value
        return table

    def call(self, inputs: Any, weights: Any = None, training: bool | None = None) -> Tensor:
        """The row of each id or, with a combiner, one combined row for each sample."""
        (rows,) = _lookup.run_queries([self._query(self._feature(), inputs, weights, training)])
        return tf.cast(rows, self.compute_dtype)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        """False for the padding, if there is one and no combiner."""
        return self._feature()._mask(inputs)

    def compute_output_spec(self, inputs: Any, weights: Any = None, training: bool | None = None) -> Any:
        """The shape and type that `call` gives, with no lookup."""
        return self._output_spec(self._feature(), inputs)

    def get_config(self) -> dict[str, Any]:
        names = list(inspect.signature(Embedding.__init__).parameters)[1:-1]
        own = {name: keras.saving.serialize_keras_object(getattr(self, name)) for name in names}
        return {**super().get_config(), **own}

    def save_own_variables(self, store: Any) -> None:
        self.table._save_to(store)

    def load_own_variables(self, store: Any) -> None:
        self.table._load_from(store)

    def _feature(self, table: str = "") -> Feature:
        """This layer's options as a `Feature`. Only a collection needs the name of the table."""
        return Feature(table, self.combiner, self.padding_id, self.mask_zero)

    def _query(self, feature: Feature, inputs: Any, weights: Any, training: bool | None) -> Query:
        if not feature.combiner and (weights is not None or isinstance(inputs, tf.SparseTensor)):
            raise ValueError(f"layer {self.name!r} needs a combiner for weights and for sparse ids")
        if feature.combiner and inputs.shape.rank not in (1, 2, None):
            raise ValueError(
                f"layer {self.name!r} combines a row of ids for each sample, and not {inputs.shape}"
            )
        ids, float_limit = from_floats(inputs)
        # `training=True` does not force insertion, since it may be meant for dropout in `predict`.
        only_reads = training is False or not self.trainable
        unknown = _lookup.unknown_keys(False if only_reads else None, self.filter_ratio is not None)
        padding = feature._masked_id() if feature.combiner else feature.padding_id
        return Query(self.table, ids, weights, feature.combiner, unknown, padding, float_limit)

    def _output_spec(self, feature: Feature, inputs: Any) -> Any:
        shape = (*(inputs.shape[:1] if feature.combiner else inputs.shape), self.output_dim)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=inputs.ragged and not feature.combiner)


@keras.saving.register_keras_serializable("tfwire")
class EmbeddingCollection(keras.layers.Layer):  # type: ignore[misc]
    """Looks many features up in many tables, with one exchange for all of them.

    It takes a dict of ids by feature, and gives a dict of vectors with the same keys.

    Args:
        tables: `Embedding` layers by name. Each is also a feature of that name, with its own options.
        features: more features, which share those tables. A value is either a table's name, which takes all
            of that layer's options, or a `Feature`, which takes none of them.
    """

    def __init__(
        self,
        tables: Mapping[str, Embedding],
        features: Mapping[str, Feature | str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**{"autocast": False} | options)
        if odd := [name for name, it in tables.items() if not isinstance(it, Embedding)]:
            raise TypeError(f"table {odd[0]!r} is not an Embedding of tfwire.embedding")
        self.tables, self.features = dict(sorted(tables.items())), {}
        for name, given in {**{it: it for it in tables}, **(features or {})}.items():
            table = given if isinstance(given, str) else given.table
            if table not in tables:
                raise ValueError(
                    f"feature {name!r} is in the table {table!r}, which is not among {list(tables)}"
                )
            like_table = tables[table]._feature(table)
            self.features[name] = like_table if isinstance(given, str) else given
        for layer in self.tables.values():
            layer.trainable = layer.trainable and self.trainable
        self.supports_jit, self.built = False, True

    def call(self, inputs: Any, weights: Any = None, training: bool | None = None) -> dict[str, Tensor]:
        """`inputs` may have any of the features, and `weights` any of those that have a combiner."""
        features, weights = self._features_in(inputs), weights or {}
        if stray := sorted(weights.keys() - features.keys()):
            raise ValueError(f"layer {self.name!r} has weights for {stray[0]!r}, and no ids")
        queries = [
            self.tables[it.table]._query(it, inputs[name], weights.get(name), training)
            for name, it in features.items()
        ]
        found = zip(features.items(), _lookup.run_queries(queries), strict=True)
        return {name: tf.cast(rows, self.tables[it.table].compute_dtype) for (name, it), rows in found}

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> dict[str, Any]:
        """For each feature, as that of `Embedding`."""
        return {name: it._mask(inputs[name]) for name, it in self._features_in(inputs).items()}

    def compute_output_spec(self, inputs: Any, weights: Any = None, training: bool | None = None) -> Any:
        """The shapes and types that `call` gives, with no lookup."""
        features = self._features_in(inputs)
        return {name: self.tables[it.table]._output_spec(it, inputs[name]) for name, it in features.items()}

    def get_config(self) -> dict[str, Any]:
        tables = [[name, keras.saving.serialize_keras_object(it)] for name, it in self.tables.items()]
        features = [[name, it._config()] for name, it in self.features.items()]
        return {**super().get_config(), "tables": tables, "features": features}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "EmbeddingCollection":
        """The inverse of `get_config`."""
        tables = {name: keras.saving.deserialize_keras_object(it) for name, it in config["tables"]}
        features = {name: Feature(**it) for name, it in config["features"]}
        return cls(**config | {"tables": tables, "features": features})

    def _features_in(self, inputs: Any) -> dict[str, Feature]:
        """The features of these inputs, in an order that is the same at every rank."""
        if not isinstance(inputs, Mapping) or not inputs:
            raise TypeError(
                f"layer {self.name!r} takes a dict of ids by feature, and not {type(inputs).__name__}"
            )
        if unknown := sorted(inputs.keys() - self.features.keys()):
            raise ValueError(
                f"layer {self.name!r} has no feature {unknown[0]!r}, but only {list(self.features)}"
            )
        return {name: self.features[name] for name in sorted(inputs)}
