"""Tables with a fixed number of rows. A rank's shard is an ordinary variable."""

import itertools
from typing import Any

import numpy as np
import tensorflow as tf

from tfwire import _shim
from tfwire.collectives._kernel import Tensor
from tfwire.embedding import _initializers, communication
from tfwire.embedding._table import DISTRIBUTED, Table, owner_in, storage_type

_numbers = itertools.count()
_POSITIONAL = [
    *("initial_value", "trainable", "collections", "validate_shape", "caching_device", "name", "dtype"),
    *("variable_def", "import_scope", "constraint", "distribute_strategy", "synchronization"),
    *("aggregation", "shape", "initializer", "global_gpu_id"),
]


def Variable(*args: Any, mode: str | None = None, **kwargs: Any) -> "StaticTable":
    """A table of float32 or float16 rows, for the ids from 0 to below their number.

    Give either the whole table, the same at every rank, or its `shape` and an `initializer`.

    Args:
        mode: "distributed", the default, puts row k on rank k mod N. "localized:K" puts all on rank K.
        **kwargs: those of `tf.Variable`, and two more. `initializer` is a string as for `DynamicVariable` or
            an initializer of Keras, which with a `seed` give the same table on any number of ranks. Any other
            function of `shape` and `dtype` is called at each rank, for its shard.
    """
    owner = owner_in(mode)
    if owner == DISTRIBUTED:
        return DistributedVariable(*args, **kwargs)
    return LocalizedVariable(*args, target_gpu=owner, **kwargs)


class StaticTable(Table):
    """Its `shape` and value are those of this rank's shard."""

    def __init__(
        self,
        owner: int,
        initial_value: Any = None,
        *,
        shape: Any = None,
        initializer: Any = None,
        seed: int | None = None,
        dtype: Any = None,
        name: str | None = None,
        global_gpu_id: int | None = None,
        num_gpus: int | None = None,
        **options: Any,
    ) -> None:
        dtype = storage_type(dtype)
        self._rank = communication.rank() if global_gpu_id is None else global_gpu_id
        self._ranks = communication.num_ranks() if num_gpus is None else num_gpus
        self._set_owner(owner, self._ranks)
        if self._owner >= self._ranks:
            raise RuntimeError(f"a table cannot be on rank {owner}, in a job of {self._ranks} ranks")
        if (initial_value is None) == (initializer is None) or (initial_value is None and shape is None):
            raise ValueError("give a table either its initial_value, or its shape and an initializer")
        with tf.init_scope(), tf.device("CPU:0"):
            whole = initial_value() if callable(initial_value) else initial_value
            whole = whole if whole is None or tf.is_tensor(whole) else np.asarray(whole)
            shape = tf.TensorShape(shape).merge_with(None if whole is None else whole.shape)
            if shape.rank != 2 or not shape.is_fully_defined() or 0 in shape:
                raise ValueError(f"a table's shape is its rows and their length, and not {shape}")
            self._rows, self._dimension = shape
            shard = self._first_shard(whole, _initializers.resolve(initializer, seed), seed, dtype)
            name = name or f"sok_static_Variable_{next(_numbers)}"
            super().__init__(shard, name=name, dtype=dtype, **options)

    def _first_shard(self, whole: Any, initializer: Any, seed: int | None, dtype: Any) -> Tensor:
        ids = self._ids(self._rank)
        shape = (len(ids), self._dimension)
        if whole is None:
            whole = _initializers.whole_table(initializer, (self._rows, self._dimension))
        if whole is not None:
            shard = tf.cast(whole[ids.start : ids.stop : ids.step], dtype)
        elif callable(initializer) and not _initializers.is_of_keras(initializer):
            shard = tf.cast(initializer(shape=shape, dtype=dtype), dtype)
        else:
            distribution, seed = _initializers.describe(initializer, (self._rows, self._dimension), seed)
            shard = _shim.load().tfwire_make_shard(
                rows=self._rows,
                dimension=self._dimension,
                owner=self._owner,
                rank=self._rank,
                size=self._ranks,
                distribution=distribution,
                random_seed=seed,
                dtype=dtype,
            )
        shard.set_shape(shape)
        return shard

    @property
    def global_shape(self) -> Any:
        """The shape of the whole table."""
        return tf.TensorShape([self._rows, self._dimension])

    @property
    def global_gpu_id(self) -> int:
        """The rank whose shard this is."""
        return self._rank

    @property
    def num_gpus(self) -> int:
        """The number of ranks."""
        return self._ranks

    def _ids(self, rank: int) -> range:
        if self._owner == DISTRIBUTED:
            return range(rank, self._rows, self._ranks)
        return range(self._rows if self._owner == rank else 0)

    def _place(self) -> tuple[int, int]:
        return self._rank, self._ranks

    def _new_slot(self, name: str, value: float) -> Table:
        like: dict[str, Any] = {
            "shape": self.global_shape,
            "global_gpu_id": self._rank,
            "num_gpus": self._ranks,
        }
        slot = StaticTable(self._named_owner, initializer=repr(value), name=name, trainable=False, **like)
        slot._generation = self._generation
        return slot

    def _serialize_to_tensors(self) -> dict[str, Any]:
        return {**super()._serialize_to_tensors(), "layout": self._layout_to_save()}

    def _restore_from_tensors(self, restored_tensors: dict[str, Tensor]) -> Any:
        with tf.control_dependencies([self._check_layout(restored_tensors["layout"])]):
            return super()._restore_from_tensors(restored_tensors)


class DistributedVariable(StaticTable):
    """Among N ranks, row k is on rank k mod N, as row k div N. The arguments are those of `Variable`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(DISTRIBUTED, **_by_name(args, "num_gpus"), **kwargs)

    def key_map(self, indices: Tensor) -> Tensor:
        return indices // self._ranks


class LocalizedVariable(StaticTable):
    """Rank `target_gpu` has all the rows. The other arguments are those of `Variable`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = dict(**_by_name(args, "target_gpu"), **kwargs)
        owner = options.pop("target_gpu", None)
        if owner is None or owner < 0:
            raise ValueError(f"a localized table needs a rank as its target_gpu, and not {owner}")
        super().__init__(owner, **options)


def _by_name(arguments: tuple[Any, ...], last: str) -> dict[str, Any]:
    return dict(zip([*_POSITIONAL, last][: len(arguments)], arguments, strict=True))
