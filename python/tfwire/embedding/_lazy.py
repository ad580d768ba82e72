"""Showing an optimizer only the rows of a table that a step has used.

For each table the optimizer has a small variable instead, and its usual slots for that. A step fills
them with the rows that have gradients, lets the optimizer work, and writes the rows back.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfwire import _private
from tfwire._private import slots_of, unwrapped
from tfwire.collectives._kernel import Tensor
from tfwire.collectives._shards import is_sharded
from tfwire.embedding._mutex import Mutex
from tfwire.embedding._table import Table

_MARK = "tfwire_rows"


class _Window:
    """A table, and what the optimizer sees of it."""

    def __init__(self, table: Table, number: int) -> None:
        self.table, self.number = table, number
        with tf.device("CPU:0"):
            self.rows = tf.Variable(
                self._idle(),
                name=f"{_MARK}_{number}_",
                shape=[None, table.dimension],
                constraint=table.constraint,
            )
        self.rows._tfwire_is_sharded = True
        # By name: the slot for the whole table, and the optimizer's own.
        self.slots: dict[str, tuple[Table, Any]] = {}

    def _idle(self) -> Tensor:
        return tf.zeros([1, self.table.dimension])

    def _pairs(self) -> list[tuple[Table, Any]]:
        return [(self.table, self.rows), *self.slots.values()]

    def open(self, indices: Tensor) -> list[Any]:
        return [part.assign(whole.sparse_read(indices), read_value=False) for whole, part in self._pairs()]

    def close(self, indices: Tensor) -> list[Any]:
        return [whole._update("overwrite", indices, part) for whole, part in self._pairs()]

    def reset(self) -> None:
        """Gives its variables the shape that Keras believes them to have.

        Never do that in a step: Grappler would conclude that they always have one row.
        """
        for _, part in self._pairs():
            part.assign(self._idle())


class Windows:
    """Those of one optimizer."""

    def __init__(self) -> None:
        self._windows: list[_Window] = []
        # Slots that a checkpoint had before they were made: by table's id and name, where they are in it.
        self._to_restore: dict[tuple[int, str], Any] = {}
        # Two threads' steps would fill the same windows, and write each other's rows back.
        self._mutex: Mutex | None = None

    def _find(self, variable: Any) -> _Window | None:
        variable = unwrapped(variable)
        return next((it for it in self._windows if variable is it.table or variable is it.rows), None)

    def slots_of(self, variable: Any) -> dict[str, Table] | None:
        window = self._find(variable)
        if window is None or variable is window.rows:
            return None
        return {name: whole for name, (whole, _) in window.slots.items()}

    def slot_names(self) -> list[str]:
        return list({name: None for window in self._windows for name in window.slots})

    def restore_slot(self, position: Any, name: str, variable: Any) -> None:
        """From a `tf.train.Checkpoint`: now, or when it is made."""
        if (slot := (self.slots_of(variable) or {}).get(name)) is None:
            self._to_restore[id(unwrapped(variable)), name] = position
        else:
            position.restore(slot)

    def save(self, store: Any) -> None:
        for window in self._windows:
            window.reset()
            for name, (slot, _) in window.slots.items():
                slot._save_to(store, f"table {window.number} {name} ")

    def load(self, store: Any) -> None:
        for window in self._windows:
            for name, (slot, _) in window.slots.items():
                slot._load_from(store, f"table {window.number} {name} ")

    def build(self, optimizer: Any, variables: Sequence[Any], build: Callable[[list[Any]], Any]) -> None:
        """Calls `build` with the variables that the optimizer is to see, and makes the tables' slots."""
        known = len(self._windows)
        with tf.init_scope():
            for variable in variables:
                if is_sharded(variable) and self._find(variable) is None:
                    self._windows.append(_Window(unwrapped(variable), len(self._windows)))
            # No sooner, since an optimizer of TensorFlow 1 may be older than its graph.
            self._mutex = self._mutex or Mutex()
            with _making_slots(self._windows[known:]) as first_values:
                build([window.rows if (window := self._find(it)) else it for it in variables])
            for window in self._windows[known:]:
                for name, part in slots_of(optimizer, window.rows).items():
                    whole = window.table._new_slot(
                        f"{_private.shared_name(window.table)}/{name}", first_values[id(part)]
                    )
                    window.slots[name] = whole, part
                    if position := self._to_restore.pop((id(window.table), name), None):
                        position.restore(whole)

    def step(self, pairs: Sequence[tuple[Tensor, Any]], apply: Callable[[list[Any]], Any]) -> Any:
        """Calls `apply` with gradients and variables, in which windows stand for the tables."""
        seen, used = [], []
        for gradient, variable in pairs:
            if (window := self._find(variable)) and gradient is not None:
                indices, gradient = _distinct_rows(gradient)
                used.append((window, indices))
            seen.append((gradient, window.rows if window else variable))
        if not used or self._mutex is None:
            return apply(seen)
        is_in_session = not tf.compat.v1.executing_eagerly_outside_functions()
        with self._mutex.held(after=[gradient for gradient, _ in seen if gradient is not None]) as ends:
            with tf.control_dependencies([op for window, indices in used for op in window.open(indices)]):
                applied = apply(seen)
            with tf.control_dependencies([applied] if is_in_session else []):
                ends += [op for window, indices in used for op in window.close(indices)]
        return tf.group(applied, *ends) if is_in_session else applied


def _distinct_rows(gradient: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(gradient, tf.IndexedSlices):
        return tf.range(tf.shape(gradient, tf.int64)[0]), gradient
    # A table that is looked up twice has two gradients, one after the other.
    indices, places = tf.unique(gradient.indices)
    return indices, tf.math.unsorted_segment_sum(gradient.values, places, tf.size(indices))


@contextlib.contextmanager
def _making_slots(windows: Sequence[_Window]) -> Iterator[dict[int, float]]:
    """Optimizers want a fixed shape, so each window has one row meanwhile, and its slots are made to take
    any number. It gives the value that each slot starts with, by its id."""
    first_values = {}

    def create(make: Callable[..., Any], **options: Any) -> Any:
        if _MARK not in (options.get("name") or ""):
            return make(**options)
        first = options["initial_value"]
        first = tf.convert_to_tensor(first() if callable(first) else first)
        values = tf.get_static_value(first)
        if values is None or values.ndim != 2 or np.ptp(values) != 0:
            raise ValueError(
                "OptimizerWrapper needs an optimizer with one constant to start each element's state"
            )
        slot = make(**options | {"initial_value": first, "shape": [None, values.shape[1]]})
        slot._tfwire_is_sharded = True
        first_values[id(slot)] = float(values[0, 0])
        return slot

    def set_rows(count: int | None) -> None:
        for window in windows:
            _private.set_static_shape(window.rows, [count, window.table.dimension])

    set_rows(1)
    try:
        with tf.variable_creator_scope(create):
            yield first_values
    finally:
        set_rows(None)
