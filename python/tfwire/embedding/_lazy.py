"""Showing an optimizer only the rows of a table that a step has used.

For each table the optimizer has a small variable instead, and its usual slots for that. A step fills
them with the rows that have gradients, lets the optimizer work, and writes the rows back. Where
libtfwire has the optimizer's rule, the small variables stay empty, and the rows are changed in place.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from tfwire import _private
from tfwire._context import setting
from tfwire._private import slots_of, unwrapped
from tfwire.collectives._kernel import Tensor
from tfwire.collectives._shards import is_sharded, merged
from tfwire.embedding import _rules
from tfwire.embedding._mutex import Mutex
from tfwire.embedding._sums import SparseSum
from tfwire.embedding._table import Table, as_ids, run

_MARK = "tfwire_rows"
# Keras's sum for `gradient_accumulation_steps`. A table's is sparse instead.
_KERAS_SUM = "gradient_accumulator"


@dataclass
class _StepInPlace:
    indices: dict[int, Tensor]
    """By the number of the window."""
    parameters: dict[bool, Tensor] = field(default_factory=dict)
    """By whether there is weight decay. All tables share them."""


_step_in_place = contextvars.ContextVar[_StepInPlace]("step_in_place")


class _Window:
    """A table, and what the optimizer sees of it."""

    def __init__(self, variable: Any, number: int, rule: str | None) -> None:
        table: Table = unwrapped(variable)
        self.table, self.number = table, number
        self.rule = rule if table.constraint is None else None
        self.sum: SparseSum | None = None
        with tf.device("CPU:0"):
            self.rows = tf.Variable(
                self._idle(),
                name=f"{_MARK}_{number}_",
                shape=[None, table.dimension],
                constraint=table.constraint,
            )
        self.rows._tfwire_is_sharded, self.rows._tfwire_table = True, variable
        # By name: the slot for the whole table, and the optimizer's own.
        self.slots: dict[str, tuple[Table, Any]] = {}

    def _idle(self) -> Tensor:
        return tf.zeros([1, self.table.dimension])

    def _pairs(self) -> list[tuple[Table, Any]]:
        return [(self.table, self.rows), *self.slots.values()]

    def open(self, indices: Tensor) -> list[Any]:
        read = [(part, tf.cast(whole.sparse_read(indices), tf.float32)) for whole, part in self._pairs()]
        return [part.assign(rows, read_value=False) for part, rows in read]

    def close(self, indices: Tensor) -> list[Any]:
        return [whole._update("overwrite", indices, part) for whole, part in self._pairs()]

    def gradient(self, gradient: Tensor, optimizer: Any) -> tuple[Tensor, Tensor]:
        """The distinct rows of this step, and their gradients."""

        def parts(slices: Any) -> tuple[Tensor, Tensor]:
            return as_ids(slices.indices), tf.cast(slices.values, tf.float32)

        if (total := self.sum) is None:
            return parts(merged(gradient))

        def finish_round() -> tuple[Tensor, Tensor]:
            slices = total.read()
            total.clear()
            return parts(slices)

        total.add(gradient)
        is_last = (_private.step_counter(optimizer) + 1) % optimizer.gradient_accumulation_steps == 0
        # Until then Keras adds the gradient to its own sum, which has one row.
        indices, values = tf.cond(is_last, finish_round, lambda: (tf.zeros([0], tf.int64), self._idle()))
        return indices, values

    def saved(self) -> dict[str, Table]:
        """By their prefixes in a file of Keras 3."""
        tables = {name: slot for name, (slot, _) in self.slots.items()}
        if self.sum is not None:
            tables["accumulated"] = self.sum.rows
        return {f"table {self.number} {name} ": it for name, it in tables.items()}

    def reset(self) -> None:
        """Gives its variables the shape that Keras believes them to have.

        Never do that in a step: Grappler would conclude that they always have one row.
        """
        for _, part in self._pairs():
            part.assign(self._idle())


class Windows:
    """Those of one optimizer."""

    def __init__(self, rule: str | None = None) -> None:
        self._rule = rule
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

    def tables(self) -> list[Table]:
        return [it.table for it in self._windows]

    def sum_for(self, table: Table) -> SparseSum | None:
        window = self._find(table)
        return None if window is None else window.sum

    def slot_names(self) -> list[str]:
        return list({name: None for window in self._windows for name in window.slots})

    def restore_slot(self, position: Any, name: str, variable: Any) -> None:
        """From a `tf.train.Checkpoint`: now, or when it is made."""
        if (slot := (self.slots_of(variable) or {}).get(name)) is None:
            self._to_restore[id(unwrapped(variable)), name] = position
        else:
            position.restore(slot)

    def reset(self) -> None:
        for window in self._windows:
            window.reset()

    def save(self, store: Any) -> None:
        for window in self._windows:
            for prefix, table in window.saved().items():
                table._save_to(store, prefix)

    def load(self, store: Any) -> None:
        for window in self._windows:
            for prefix, table in window.saved().items():
                table._load_from(store, prefix)

    def build(self, optimizer: Any, variables: Sequence[Any], build: Callable[[list[Any]], Any]) -> None:
        """Calls `build` with the variables that the optimizer is to see, and makes the tables' slots."""
        known = len(self._windows)
        with tf.init_scope():
            for variable in variables:
                if is_sharded(variable) and self._find(variable) is None:
                    self._windows.append(_Window(variable, len(self._windows), self._rule))
            # No sooner, since an optimizer of TensorFlow 1 may be older than its graph.
            self._mutex = self._mutex or Mutex()
            with _making_slots(self._windows[known:]) as first_values:
                build([window.rows if (window := self._find(it)) else it for it in variables])
            for window in self._windows[known:]:
                parts = slots_of(optimizer, window.rows)
                if parts.pop(_KERAS_SUM, None) is not None:
                    window.sum = SparseSum(window.table)
                    _private.track(optimizer, f"accumulated_{window.number}", window.sum.rows)
                for name, part in parts.items():
                    whole = window.table._new_slot(
                        f"{_private.shared_name(window.table)}/{name}", first_values[id(part)]
                    )
                    window.slots[name] = whole, part
                    if position := self._to_restore.pop((id(window.table), name), None):
                        position.restore(whole)

    def step(
        self, optimizer: Any, pairs: Sequence[tuple[Tensor, Any]], apply: Callable[[list[Any]], Any]
    ) -> Any:
        """Calls `apply` with gradients and variables, in which windows stand for the tables."""
        seen, used, in_place = [], [], {}
        for gradient, variable in pairs:
            if (window := self._find(variable)) and gradient is not None:
                indices, gradient = window.gradient(gradient, optimizer)
                if window.rule:
                    in_place[window.number] = indices
                else:
                    used.append((window, indices))
            seen.append((gradient, window.rows if window else variable))
        with setting(_step_in_place, _StepInPlace(in_place)):
            return self._apply_through(used, seen, apply) if used else apply(seen)

    def update_in_place(self, optimizer: Any, gradient: Tensor, variable: Any, learning_rate: Tensor) -> bool:
        """Within `step`, does the optimizer's `update_step` if libtfwire can, and says whether it has."""
        window = self._find(variable)
        if window is None or window.rule is None:
            return False
        step, decays = _step_in_place.get(), _private.decays(optimizer, window.rows)
        if decays not in step.parameters:
            step.parameters[decays] = _rules.parameters(window.rule, optimizer, learning_rate, decays)
        run(
            "table_step",
            [window.table, *(window.slots[name][0] for name in _rules.SLOTS[window.rule])],
            indices=step.indices[window.number],
            gradient=gradient,
            parameters=step.parameters[decays],
            rule=window.rule,
        )
        return True

    def _apply_through(
        self, used: list[tuple[_Window, Tensor]], seen: list[Any], apply: Callable[[list[Any]], Any]
    ) -> Any:
        assert self._mutex is not None
        is_in_session = not tf.compat.v1.executing_eagerly_outside_functions()
        with self._mutex.held(after=[gradient for gradient, _ in seen if gradient is not None]) as ends:
            with tf.control_dependencies([op for window, indices in used for op in window.open(indices)]):
                applied = apply(seen)
            with tf.control_dependencies([applied] if is_in_session else []):
                ends += [op for window, indices in used for op in window.close(indices)]
        return tf.group(applied, *ends) if is_in_session else applied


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
