"""Tables that take any id. The rows are in libtfwire; the variable itself is empty, and takes gradients."""

import ctypes
import itertools
import secrets
import weakref
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

import tfwire.collectives as hvd
from tfwire import _library
from tfwire._private import unwrapped, variable_accessed
from tfwire.collectives._kernel import Tensor
from tfwire.embedding._table import Table, as_ids, check_float32, owner_in, run

_numbers = itertools.count()
# They tune a hash table on a GPU.
_IGNORED = {"init_capacity", "max_hbm_for_vectors", "max_load_factor", "max_bucket_size"}
_IGNORED |= {"block_size", "device_id", "io_by_cpu"}


class _Initializer(ctypes.Structure):
    _fields_ = (("distribution", ctypes.c_char_p), ("seed", ctypes.c_uint64))


class DynamicVariable(Table):
    """A hash table of float32 rows. Reading a key that is missing inserts it.

    It needs `SGD` or `OptimizerWrapper` to be trained. Its own methods act on this rank's rows only.

    Args:
        initializer: "random" (the default, within 0.05 of 0), "uniform" (from 0 to 1), "normal", "zeros",
            "ones" or a number.
        var_type: "hbm" or "hybrid". Both are in host memory; in the second, "random" means "normal".
        key_type: int64, the default, or int32.
        mode: "distributed", the default, puts key k on rank k mod N. "localized:K" puts all on rank K.
        max_capacity: the most keys at one rank. Beyond that, a new key evicts the one that was used
            longest ago, with its optimizer's state.
        seed: with it, a key's first row is the same in every run and on any number of ranks.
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
        _slot_of: "DynamicVariable | None" = None,
        **tuning: Any,
    ) -> None:
        check_float32(dtype)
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
        self._dimension, self._owner, self._mode = int(dimension), owner_in(mode), mode
        self._config = tuning | ({"max_capacity": max_capacity} if max_capacity else {})
        first_rows = _Initializer(self._spell(initializer), secrets.randbits(64) if seed is None else seed)
        self._is_slot = _slot_of is not None
        self._dynamic = self._create(first_rows, max_capacity or 0, _slot_of)
        # Not at exit, when another thread may be in an op and the memory goes anyway.
        weakref.finalize(
            self, _library.load().tfwire_dynamic_free, ctypes.c_int64(self._dynamic)
        ).atexit = False
        with tf.init_scope(), tf.device("CPU:0"):
            super().__init__(
                tf.zeros([0, dimension]),
                trainable,
                name=name or f"sok_dynamic_Variable_{next(_numbers)}",
                constraint=constraint,
                shape=[None, dimension],
            )

    def _spell(self, initializer: Any) -> bytes:
        if initializer is None or isinstance(initializer, str):
            is_normal = self._backend_type == "hybrid" and initializer in (None, "", "random")
            return b"normal" if is_normal else (initializer or "").encode()
        if callable(initializer) or np.size(initializer) != 1:
            raise TypeError(
                f"a dynamic table's initializer is a string or one number, and not {initializer!r}"
            )
        return repr(float(np.ravel(initializer)[0])).encode()

    def _create(self, initializer: _Initializer, capacity: int, slot_of: "DynamicVariable | None") -> int:
        library, number, size = _library.load(), ctypes.c_int64(), ctypes.c_size_t
        if slot_of is None:
            is_narrow = ctypes.c_bool(self._key_type == tf.int32)
            arguments = (size(self._dimension), initializer, size(capacity), is_narrow)
            status = library.tfwire_dynamic_new(*arguments, ctypes.byref(number))
        else:
            parent = ctypes.c_int64(slot_of._dynamic)
            status = library.tfwire_dynamic_new_slot(parent, initializer, ctypes.byref(number))
        _library.check(status)
        return number.value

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
        return tf.float32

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
        keys = as_ids(indices)
        rows = run("dynamic_read", [self], keys=keys, name=name)
        rows.set_shape(keys.shape.concatenate([self._dimension]))
        return rows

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

    def _place(self) -> tuple[int, int]:
        return (hvd.rank(), hvd.size()) if hvd.is_initialized() else (0, 1)

    def _new_slot(self, name: str, value: float) -> Table:
        like = {"key_type": self._key_type, "mode": self._mode}
        return DynamicVariable(self._dimension, value, name=name, trainable=False, _slot_of=self, **like)

    def _serialize_to_tensors(self) -> dict[str, Any]:
        keys, values = self._export()
        return {"keys": keys, "values": values, "layout": tf.constant(self._layout(), tf.int64)}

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
    return tf.cast(keys, table.key_type), values


@tf.RegisterGradient("TfwireDynamicRead")  # type: ignore[untyped-decorator]
def _gradient(op: Any, upstream: Tensor) -> list[Any]:
    values = tf.reshape(upstream, [-1, op.get_attr("dimensions")[0]])
    return [tf.IndexedSlices(values, tf.reshape(op.inputs[1], [-1])), None]


for _op in ("TfwireDynamicExport", "TfwireDynamicCount", "TfwireMakeShard"):
    tf.no_gradient(_op)
