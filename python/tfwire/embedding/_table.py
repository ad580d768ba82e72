"""What static and dynamic tables have in common, and how they are passed to the ops."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from tfwire import _job, _library, _private, _shim
from tfwire._private import ResourceVariable, unwrapped
from tfwire.collectives import _kernel
from tfwire.collectives._kernel import Tensor
from tfwire.collectives._shards import ShardedTable, is_sharded
from tfwire.embedding import _shard_saves

DISTRIBUTED = -1
# The generation of a table whose rows are being moved to other ranks, or were lost during a move.
NO_GENERATION = -1


@_private.overrides(
    "_variable_call",
    "_serialize_to_tensors",
    "_restore_from_tensors",
    "_export_to_saved_model_graph",
    "_copy_trackable_to_cpu",
)
class Table(ShardedTable, ResourceVariable):  # type: ignore[misc]
    """One rank's shard of a table."""

    # As in `tfwire_table` of tfwire.h.
    _dimension: int
    _owner: int
    _dynamic = 0
    _rows = 0
    # The rank that its mode names. `_owner` differs from it only if an elastic job has become too small to
    # have that rank.
    _named_owner: int
    # The generation of the elastic job whose ranks it is sharded over.
    _generation: int
    # TensorFlow would match a constructor's arguments with those of tf.Variable first.
    _variable_call = None

    @property
    def dimension(self) -> int:
        """The length of a row."""
        return self._dimension

    @property
    def target_gpu(self) -> int:
        """The rank that has all the rows, or -1 if they are distributed."""
        return self._owner

    def key_map(self, indices: Tensor) -> Tensor:
        """Where their owner keeps these ids."""
        return indices

    def _owners(self, ids: np.ndarray, ranks: int) -> np.ndarray:
        return ids % ranks if self._owner == DISTRIBUTED else np.full(ids.shape, self._owner)

    def _set_owner(self, named: int, ranks: int) -> None:
        """Lays it out for the job's present generation."""
        self._generation = int(_job.generation().number)
        is_wrapped = named != DISTRIBUTED and (self._generation > 0 or _job.generation().is_newcomer)
        self._named_owner, self._owner = named, named % ranks if is_wrapped else named

    def _check_is_laid_out(self) -> None:
        """For code that reads its rows directly. tfwire's ops make this check themselves."""
        if _job.place() is not None and self._generation != _job.generation().number:
            raise _library.Error(
                f"table {self.name!r} is not laid out for the job's present ranks. It must be in the elastic "
                "state with its optimizer"
            )

    def _place(self) -> tuple[int, int]:
        """The rank whose shard this is, and the number of ranks."""
        raise NotImplementedError

    def _new_slot(self, name: str, value: float) -> "Table":
        """A table with the same rows, all filled with `value`, for an optimizer."""
        raise NotImplementedError

    def _new_sum(self) -> Any:
        from tfwire.embedding._sums import SparseSum

        return SparseSum(self)

    def _new_elastic_tables(self, *arguments: Any, **options: Any) -> Any:
        from tfwire.embedding._state.elastic import ElasticTables

        return ElasticTables(*arguments, **options)

    def _update(self, how: str, indices: Tensor, values: Tensor, scale: Tensor = 1.0) -> Any:
        """Changes rows in place. `how` is one of the words that `tfwire_table_update` takes."""
        indices, values = as_ids(indices), as_float32(values)
        values.shape[-1:].assert_is_compatible_with([self._dimension])
        arguments = {"indices": indices, "values": values, "scale": tf.cast(scale, tf.float32), "how": how}
        return run("table_update", [self], **arguments)

    def _layout(self) -> list[int]:
        """The numbers that must be equal for a checkpoint to be restored into this shard."""
        return [*self._place(), self._owner, self._rows, self._dimension]

    def _layout_to_save(self) -> Tensor:
        self._check_is_laid_out()
        _shard_saves.check_checkpoint()
        return tf.constant(self._layout(), tf.int64)

    def _check_layout(self, saved: Tensor) -> Any:
        def describe(rank: int, size: int, owner: int, rows: int, dimension: int) -> str:
            mode = "distributed" if owner == DISTRIBUTED else f"localized:{owner}"
            return f"rank {rank} of {size} ({rows or 'dynamic'} x {dimension}, {mode})"

        own, found = self._layout(), tf.get_static_value(saved)
        problem = (
            f"table {self.name!r} is the shard of {describe(*own)}, and the checkpoint has that of "
            f"{'another' if found is None else describe(*found)}. Each rank needs its own checkpoint; "
            "to change the number of ranks, use save and restore of tfwire.embedding"
        )
        if found is not None and list(found) != own:
            raise ValueError(problem)
        return tf.debugging.assert_equal(saved, tf.constant(own, tf.int64), problem)

    def _save_to(self, store: Any, prefix: str = "") -> None:
        """Puts what a checkpoint would have into a file of Keras 3."""
        for name, tensor in self._serialize_to_tensors().items():
            store[prefix + name] = getattr(tensor, "tensor", tensor).numpy()

    def _load_from(self, store: Any, prefix: str = "") -> None:
        names = [it for it in store.keys() if it.startswith(prefix)]  # noqa: SIM118
        tensors = {it.removeprefix(prefix): tf.constant(store[it][...]) for it in names}
        if "layout" not in tensors:
            raise ValueError(f"the file has no rows for table {self.name!r}")
        self._restore_from_tensors(
            {name: tf.cast(it, self.dtype) if it.dtype.is_floating else it for name, it in tensors.items()}
        )

    def _export_to_saved_model_graph(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError(
            f"table {self.name!r} is sharded: use export_model, or save what export_for_serving makes of it"
        )

    def _copy_trackable_to_cpu(self, object_map: Any) -> NoReturn:
        raise NotImplementedError(f"table {self.name!r} cannot be checkpointed asynchronously")


class View:
    """A table as the ops take it, but with another variable: an ordinary optimizer's slot for it, say."""

    def __init__(self, table: Table, variable: Any) -> None:
        self._table, self._variable = table, variable
        self.handle, self.dtype = variable.handle, variable.dtype

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)


def owner_in(mode: str | None) -> int:
    if mode is None or mode == "distributed":
        return DISTRIBUTED
    if found := re.fullmatch(r"localized:(\d+)", mode):
        return int(found[1])
    raise RuntimeError(f'the mode is "distributed" or "localized:K", and not {mode!r}')


def storage_type(dtype: Any) -> Any:
    dtype = tf.as_dtype(dtype or tf.float32)
    if dtype not in (tf.float32, tf.float16):
        raise TypeError(f"tables hold float32 or float16, and not {dtype.name}")
    return dtype


def as_float32(values: Tensor) -> Tensor:
    return tf.cast(tf.convert_to_tensor(values, dtype_hint=tf.float32), tf.float32)


def as_table(variable: Any) -> Table:
    """The table itself, from a table or from the weight of an `Embedding` layer."""
    table = unwrapped(variable)
    if not isinstance(table, Table):
        raise TypeError(f"expected a Variable or DynamicVariable of tfwire.embedding, and got {type(table)}")
    return table


def as_ids(ids: Tensor) -> Tensor:
    ids = tf.convert_to_tensor(ids, dtype_hint=tf.int64)
    if not ids.dtype.is_integer:
        raise TypeError(f"ids are integers, and not {ids.dtype.name}")
    return tf.cast(ids, tf.int64)


def listed(things: Any) -> list[Any]:
    return list(things) if isinstance(things, list | tuple) else [things]


def filter_variables(vars: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """The tables and the other variables, each in the order given."""
    variables = list(vars)
    return [it for it in variables if is_sharded(it)], [it for it in variables if not is_sharded(it)]


def run(op: str, tables: Sequence[Table | View], **arguments: Any) -> Any:
    """Runs the op `tfwire_{op}` on tables."""
    _kernel.refuse_xla("embedding tables")
    return getattr(_shim.load(), f"tfwire_{op}")(
        tables=[it.handle for it in tables],
        names=[it.name for it in tables],
        dimensions=[it._dimension for it in tables],
        owners=[it._owner for it in tables],
        dynamics=[it._dynamic for it in tables],
        rows=[it._rows for it in tables],
        dtypes=[it.dtype.base_dtype for it in tables],
        generations=[it._generation for it in tables],
        **arguments,
    )


def matching(name: str) -> dict[str, Any]:
    """The attributes by which an op is matched with those of the other ranks."""
    if tf.executing_eagerly():
        return {"key": name, "is_keyed_by_iteration": False}
    # Outside the name scope, which differs between a rank that has traced a model again and one that has not.
    node = f"{_kernel.unique_name(name)}/"
    return {"key": "", "is_keyed_by_iteration": _private.is_in_v1_control_flow(), "name": node}
