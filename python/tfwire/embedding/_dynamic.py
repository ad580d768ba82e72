"""Tables that take any id. The rows are in libtfwire; the variable itself is empty, and takes gradients."""

import ctypes
import itertools
import weakref
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

import tfwire.collectives as hvd
from tfwire._bindings import tfwire_dynamic_options, tfwire_initializer, tfwire_random_state
from tfwire._library import lib
from tfwire._private import unwrapped, variable_accessed
from tfwire.collectives._kernel import Tensor
from tfwire.embedding import _initializers
from tfwire.embedding._table import Table, View, as_ids, as_table, owner_in, run, storage_type

_numbers = itertools.count()
# SparseOperationKit's options for a hash table on a GPU.
_IGNORED = {"init_capacity", "max_hbm_for_vectors", "max_load_factor", "max_bucket_size"}
_IGNORED |= {"block_size", "device_id", "io_by_cpu"}


class DynamicVariable(Table):
    """A hash table of float32 or float16 rows. Reading a key that is missing inserts it.

    It needs `SGD` or `OptimizerWrapper` to be trained. Its own methods act on this rank's rows only.

    Args:
        initializer: "random" (the default, within 0.05 of 0), "uniform" (from 0 to 1), "normal", "zeros",
            "ones", a number, or a constant, uniform or normal initializer of Keras.
        var_type: "hbm" or "hybrid". Both are in host memory; in the second, "random" means "normal".
        key_type: int64, the default, or int32.
        mode: "distributed", the default, puts key k on rank k mod N. "localized:K" puts all on rank K.
        max_capacity: the most keys at one rank. Beyond that, a new key evicts the one that was used
            longest ago, with its optimizer's state.
        seed: with it, a key's first row is the same in every run and on any number of ranks.
        filter_ratio: the chance that a lookup with `use_low_frequency_filter` inserts a new key.
        track_changes: whether it notes when each row was written, for `incremental_model_dump`. That takes 8
            bytes a key. A "hybrid" table always does.
    """

    def __init__(
        self,
        dimension: int,
        initializer: Any = None,
        var_type: str | None = None,
        name: str | None = None,
        constraint: Any = None,
        trainable: bool = True,
        key_type: Any = None,
        dtype: Any = None,
        mode: str | None = None,
        *,
        max_capacity: int | None = None,
        evict_strategy: str = "kLru",
        seed: int | None = None,
        filter_ratio: float = 0.5,
        track_changes: bool = False,
        _slot_of: "DynamicVariable | None" = None,
        **tuning: Any,
    ) -> None:
        dtype = storage_type(dtype)
        self._key_type, self._backend_type = tf.as_dtype(key_type or tf.int64), var_type or "hbm"
        if unknown := sorted(set(tuning) - _IGNORED):
            raise TypeError(f"DynamicVariable has no argument {unknown[0]!r}")
        for argument, value, allowed in [
            ("key_type", self._key_type.name, ["int64", "int32"]),
            ("var_type", self._backend_type, ["hbm", "hybrid"]),
            ("evict_strategy", evict_strategy, ["kLru"]),
        ]:
            if value not in allowed:
                raise ValueError(f"{argument} is {' or '.join(allowed)}, and not {value!r}")
        if dimension < 1 or (max_capacity is not None and max_capacity < 1):
            raise ValueError(f"dimension ({dimension}) and max_capacity ({max_capacity}) must be at least 1")
        self._dimension, self._mode = int(dimension), mode
        self._set_owner(owner_in(mode), self._place()[1])
        self._config = tuning | ({"max_capacity": max_capacity} if max_capacity else {})
        self._is_slot = _slot_of is not None
        self._tracks_changes = track_changes or self._backend_type == "hybrid"
        options = tfwire_dynamic_options(
            dimension=self._dimension,
            initializer=self._row_initializer(initializer, seed),
            capacity=max_capacity or 0,
            has_int32_keys=self._key_type == tf.int32,
            is_float16=dtype == tf.float16,
            tracks_changes=self._tracks_changes,
            admission=filter_ratio,
        )
        self._dynamic = _create(options, _slot_of)
        # Not at exit, when another thread may be in an op and the memory goes anyway.
        weakref.finalize(self, lib.tfwire_dynamic_free, self._dynamic).atexit = False
        with tf.init_scope(), tf.device("CPU:0"):
            super().__init__(
                tf.zeros([0, dimension], dtype),
                trainable,
                name=name or f"sok_dynamic_Variable_{next(_numbers)}",
                constraint=constraint,
                shape=[None, dimension],
            )

    def _row_initializer(self, initializer: Any, seed: int | None) -> Any:
        if initializer is None or (isinstance(initializer, str) and initializer in ("", "random")):
            initializer = "normal" if self._backend_type == "hybrid" else "random"
        # Some initializers depend on the number of rows, which is unknown. A square shape stands in for it.
        shape = (self._dimension, self._dimension)
        distribution, seed = _initializers.describe(_initializers.resolve(initializer, seed), shape, seed)
        return tfwire_initializer(distribution=distribution.encode(), seed=seed)

    @property
    def size(self) -> Tensor:
        """This rank's rows and their length, as a tensor."""
        return tf.stack([run("dynamic_count", [self]), self._dimension])

    @property
    def key_type(self) -> Any:
        """The type of the keys that `export` gives."""
        return self._key_type

    @property
    def handle_dtype(self) -> Any:
        """The type of the values."""
        return self.dtype

    @property
    def backend_type(self) -> str:
        """The `var_type` that it was made with."""
        return self._backend_type

    @property
    def config_dict(self) -> dict[str, Any]:
        """The further options that it was made with."""
        return dict(self._config)

    @property
    def mode(self) -> str | None:
        """The `mode` that it was made with."""
        return self._mode

    @property
    def num_gpus(self) -> int:
        """The number of ranks."""
        return self._place()[1]

    def sparse_read(self, indices: Tensor, name: str | None = None) -> Tensor:
        """The rows of these keys, at this rank."""
        variable_accessed(self)
        return tf.cast(self._read("read", indices, name)[0], self.dtype)

    def _read(self, how: str, indices: Tensor, name: str | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Runs the op `TfwireDynamicRead`."""
        keys = as_ids(indices)
        rows, evicted_keys, evicted_rows = run("dynamic_read", [self], keys=keys, how=how, name=name)
        rows.set_shape(keys.shape.concatenate([self._dimension]))
        return rows, evicted_keys, evicted_rows

    def scatter_add(self, sparse_delta: Any, use_locking: bool = False, name: str | None = None) -> Any:
        """Adds `IndexedSlices` to the keys that are there."""
        return self._scatter("add", sparse_delta)

    def scatter_sub(self, sparse_delta: Any, use_locking: bool = False, name: str | None = None) -> Any:
        """Subtracts `IndexedSlices` from the keys that are there."""
        return self._scatter("add", sparse_delta, -1.0)

    def scatter_update(self, sparse_delta: Any, use_locking: bool = False, name: str | None = None) -> Any:
        """Overwrites the keys that are there with `IndexedSlices`."""
        return self._scatter("overwrite", sparse_delta)

    def _scatter(self, how: str, slices: Any, scale: float = 1.0) -> Any:
        if not isinstance(slices, tf.IndexedSlices):
            raise TypeError(f"expected IndexedSlices, and got {type(slices)}")
        return self._update(how, slices.indices, slices.values, scale)

    def _export(self) -> tuple[Tensor, Tensor]:
        keys, values = run("dynamic_export", [self])
        keys.set_shape([None])
        values.set_shape([None, self._dimension])
        return keys, values

    def _own_keys(self) -> np.ndarray:
        """This rank's keys. Inserting them in this order preserves their order of eviction."""
        return self._own(run("dynamic_keys", [self], since=0).numpy())

    def _own(self, keys: np.ndarray) -> np.ndarray:
        """Those that this rank owns. Any other was only read or assigned locally, and no lookup sees it."""
        rank, size = self._place()
        return np.asarray(keys[self._owners(keys, size) == rank])

    def _changes(self, since: int) -> tuple[Tensor, Tensor]:
        """The own keys that were written since then, and their rows. It runs eagerly, in graph mode too."""
        # A session's variable has no eager handle, and the ops need only the table's number.
        view = View(self, tf.Variable(tf.zeros([0], self.dtype)))
        keys = self._own(run("dynamic_keys", [view], since=since).numpy())
        rows = run("dynamic_read", [view], keys=keys, how="peek")[0]
        return tf.cast(keys, self._key_type), tf.cast(rows, self.dtype)

    def _clear(self) -> Any:
        return self._update("replace", tf.zeros([0], tf.int64), tf.zeros([0, self._dimension]))

    def _random_state(self) -> list[int]:
        state = tfwire_random_state()
        lib.tfwire_dynamic_random_state(self._dynamic, state)
        return [state.seed, state.draws]

    def _set_random_state(self, state: Any) -> None:
        seed, draws = map(int, state)
        lib.tfwire_dynamic_set_random_state(self._dynamic, tfwire_random_state(seed=seed, draws=draws))

    def _save_to(self, store: Any, prefix: str = "") -> None:
        super()._save_to(store, prefix)
        store[f"{prefix}random state"] = np.array(self._random_state(), np.uint64)

    def _load_from(self, store: Any, prefix: str = "") -> None:
        super()._load_from(store, prefix)
        if f"{prefix}random state" in store.keys():  # noqa: SIM118
            self._set_random_state(store[f"{prefix}random state"])

    def _place(self) -> tuple[int, int]:
        return (hvd.rank(), hvd.size()) if hvd.is_initialized() else (0, 1)

    def _new_slot(self, name: str, value: float) -> Table:
        like = {"key_type": self._key_type, "mode": self._mode}
        return DynamicVariable(self._dimension, value, name=name, trainable=False, _slot_of=self, **like)

    def _serialize_to_tensors(self) -> dict[str, Any]:
        keys, values = self._export()
        return {"keys": keys, "values": values, "layout": self._layout_to_save()}

    def _restore_from_tensors(self, restored_tensors: dict[str, Tensor]) -> Any:
        with tf.control_dependencies([self._check_layout(restored_tensors["layout"])]):
            # A slot may be restored long after its table, whose keys it shares.
            how = "insert" if self._is_slot else "replace"
            return self._update(how, restored_tensors["keys"], restored_tensors["values"])

    def _refuse_dense(self, *arguments: Any, **options: Any) -> NoReturn:
        """Always an error: a dynamic table has no dense value. `tfwire.embedding.assign` writes rows."""
        raise NotImplementedError(
            f"the dynamic table {self.name!r} has no dense value: use export and assign, and train it with "
            "SGD or OptimizerWrapper of tfwire.embedding"
        )

    _read_variable_op = assign = assign_add = assign_sub = __reduce__ = __deepcopy__ = _refuse_dense

    def __repr__(self) -> str:
        return f"<DynamicVariable {self.name!r} dimension={self._dimension}>"


def _create(options: Any, slot_of: DynamicVariable | None) -> int:
    number = ctypes.c_int64()
    if slot_of is None:
        lib.tfwire_dynamic_new_with(options, ctypes.byref(number))
    else:
        lib.tfwire_dynamic_new_slot(slot_of._dynamic, options.initializer, ctypes.byref(number))
    return number.value


def as_dynamic(variable: Any) -> DynamicVariable:
    table = as_table(variable)
    if not isinstance(table, DynamicVariable):
        raise TypeError(f"expected a dynamic table, and {table.name!r} is static")
    return table


def sparse_read_and_evict(
    var: Any, indices: Tensor, name: str | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's rows for keys of a dynamic table, and the keys and rows that made room for new ones."""
    table = as_dynamic(var)
    variable_accessed(table)
    rows, keys, evicted = table._read("evict", indices, name)
    keys.set_shape([None])
    evicted.set_shape([None, table.dimension])
    evicted = tf.stop_gradient(tf.cast(evicted, table.dtype))
    return tf.cast(rows, table.dtype), tf.cast(keys, table.key_type), evicted


def assign(var: Any, indices: Tensor, values: Tensor) -> Any:
    """Inserts or overwrites rows of a dynamic table, at this rank. It ignores any other variable."""
    table = unwrapped(var)
    return table._update("insert", indices, values) if isinstance(table, DynamicVariable) else None


def export(var: Any) -> tuple[Tensor, Tensor] | None:
    """This rank's keys and rows of a dynamic table, in no set order. For any other variable, None."""
    table = unwrapped(var)
    if not isinstance(table, DynamicVariable):
        return None
    keys, values = table._export()
    return tf.cast(keys, table.key_type), tf.cast(values, table.dtype)


@tf.RegisterGradient("TfwireDynamicRead")  # type: ignore[untyped-decorator]
def _gradient(op: Any, upstream: Tensor, *unused: Tensor) -> list[Any]:
    values = tf.cast(tf.reshape(upstream, [-1, op.get_attr("dimensions")[0]]), op.get_attr("dtypes")[0])
    return [tf.IndexedSlices(values, tf.reshape(op.inputs[1], [-1])), None]


for _op in ("TfwireDynamicExport", "TfwireDynamicCount", "TfwireDynamicKeys", "TfwireMakeShard"):
    tf.no_gradient(_op)
