"""Lazy updates: an optimizer sees only the rows of a table that a step has used.

In place of each table the optimizer has a small variable, the *proxy*, with its usual slots. A step fills
them with the rows that have gradients, lets the optimizer work, and writes the rows back. Where libtfwire has
the optimizer's rule, the small variables stay empty, and the rows are changed in place.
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
from tfwire.collectives._shards import is_sharded, mark_sharded, merged
from tfwire.embedding import _rules
from tfwire.embedding._mutex import Mutex
from tfwire.embedding._sums import SparseSum
from tfwire.embedding._table import Table, as_ids, run

_PREFIX = "tfwire_rows"
# Keras's sum for `gradient_accumulation_steps`. A table's is sparse instead.
_KERAS_SUM = "gradient_accumulator"


@dataclass
class _StepInPlace:
    indices: dict[int, Tensor]
    """By the number of the proxy."""
    parameters: dict[bool, Tensor] = field(default_factory=dict)
    """Keyed by whether there is weight decay. All tables share them."""


_step_in_place = contextvars.ContextVar[_StepInPlace]("step_in_place")


class _Proxy:
    """A table, and the small variables that the optimizer sees in its place."""

    def __init__(self, variable: Any, number: int, rule: str | None) -> None:
        table: Table = unwrapped(variable)
        self.table, self.number = table, number
        self.rule = rule if table.constraint is None else None
        self.sum: SparseSum | None = None
        with tf.device("CPU:0"):
            self.rows = tf.Variable(
                self._idle(),
                name=f"{_PREFIX}_{number}_",
                shape=[None, table.dimension],
                constraint=table.constraint,
            )
        mark_sharded(self.rows)
        self.rows._tfwire_table = variable
        # By name: the slot for the whole table, and the optimizer's own.
        self.slots: dict[str, tuple[Table, Any]] = {}

    def _idle(self) -> Tensor:
        return tf.zeros([1, self.table.dimension])

    def _pairs(self) -> list[tuple[Table, Any]]:
        return [(self.table, self.rows), *self.slots.values()]

    def open(self, indices: Tensor) -> list[Any]:
        read = [(small, tf.cast(whole.sparse_read(indices), tf.float32)) for whole, small in self._pairs()]
        return [small.assign(rows, read_value=False) for small, rows in read]

    def close(self, indices: Tensor) -> list[Any]:
        return [whole._update("overwrite", indices, small) for whole, small in self._pairs()]

    def gradient(self, gradient: Tensor, optimizer: Any) -> tuple[Tensor, Tensor]:
        """The distinct rows of this step, and their gradients."""

        def components(slices: Any) -> tuple[Tensor, Tensor]:
            return as_ids(slices.indices), tf.cast(slices.values, tf.float32)

        if (total := self.sum) is None:
            return components(merged(gradient))

        def finish_round() -> tuple[Tensor, Tensor]:
            slices = total.read()
            total.clear()
            return components(slices)

        total.add(gradient)
        is_last = (_private.step_counter(optimizer) + 1) % optimizer.gradient_accumulation_steps == 0
        # Until then Keras adds the gradient to its own sum, which has one row.
        indices, values = tf.cond(is_last, finish_round, lambda: (tf.zeros([0], tf.int64), self._idle()))
        return indices, values

    def saved(self) -> dict[str, Table]:
        """The tables of the optimizer's state, by their prefixes in a file of Keras 3."""
        tables = {name: slot for name, (slot, _) in self.slots.items()}
        if self.sum is not None:
            tables["accumulated"] = self.sum.rows
        return {f"table {self.number} {name} ": it for name, it in tables.items()}

    def reset(self) -> None:
        """Gives its variables the shape that Keras believes them to have.

        Never do that in a step: Grappler would conclude that they always have one row.
        """
        for _, small in self._pairs():
            small.assign(self._idle())


class Proxies:
    """The proxies of one optimizer."""

    def __init__(self, rule: str | None = None) -> None:
        self._rule = rule
        self._proxies: list[_Proxy] = []
        # The checkpoint positions of slots that have not been made yet, by the table's id and the slot's
        # name.
        self._to_restore: dict[tuple[int, str], Any] = {}
        # Two threads' steps would fill the same proxies, and write each other's rows back.
        self._mutex: Mutex | None = None

    def _find(self, variable: Any) -> _Proxy | None:
        variable = unwrapped(variable)
        return next((it for it in self._proxies if variable is it.table or variable is it.rows), None)

    def slots_of(self, variable: Any) -> dict[str, Table] | None:
        proxy = self._find(variable)
        if proxy is None or variable is proxy.rows:
            return None
        return {name: whole for name, (whole, _) in proxy.slots.items()}

    def tables(self) -> list[Table]:
        return [it.table for it in self._proxies]

    def sum_for(self, table: Table) -> SparseSum | None:
        proxy = self._find(table)
        return None if proxy is None else proxy.sum

    def slot_names(self) -> list[str]:
        return list({name: None for proxy in self._proxies for name in proxy.slots})

    def restore_slot(self, position: Any, name: str, variable: Any) -> None:
        """Restores a slot from a `tf.train.Checkpoint`, now or when the slot is made."""
        if (slot := (self.slots_of(variable) or {}).get(name)) is None:
            self._to_restore[id(unwrapped(variable)), name] = position
        else:
            position.restore(slot)

    def reset(self) -> None:
        for proxy in self._proxies:
            proxy.reset()

    def save(self, store: Any) -> None:
        for proxy in self._proxies:
            for prefix, table in proxy.saved().items():
                table._save_to(store, prefix)

    def load(self, store: Any) -> None:
        for proxy in self._proxies:
            for prefix, table in proxy.saved().items():
                table._load_from(store, prefix)

    def build(self, optimizer: Any, variables: Sequence[Any], build: Callable[[list[Any]], Any]) -> None:
        """Calls `build` with the variables that the optimizer is to see, and makes the tables' slots."""
        known = len(self._proxies)
        with tf.init_scope():
            for variable in variables:
                if is_sharded(variable) and self._find(variable) is None:
                    self._proxies.append(_Proxy(variable, len(self._proxies), self._rule))
            # It is not made earlier, since an optimizer of TensorFlow 1 may be older than its graph.
            self._mutex = self._mutex or Mutex()
            with _making_slots(self._proxies[known:]) as first_values:
                build([proxy.rows if (proxy := self._find(it)) else it for it in variables])
            for proxy in self._proxies[known:]:
                small_slots = slots_of(optimizer, proxy.rows)
                if small_slots.pop(_KERAS_SUM, None) is not None:
                    proxy.sum = SparseSum(proxy.table)
                    _private.track(optimizer, f"accumulated_{proxy.number}", proxy.sum.rows)
                for name, small in small_slots.items():
                    whole = proxy.table._new_slot(
                        f"{_private.shared_name(proxy.table)}/{name}", first_values[id(small)]
                    )
                    proxy.slots[name] = whole, small
                    if position := self._to_restore.pop((id(proxy.table), name), None):
                        position.restore(whole)

    def step(
        self, optimizer: Any, pairs: Sequence[tuple[Tensor, Any]], apply: Callable[[list[Any]], Any]
    ) -> Any:
        """Calls `apply` with gradients and variables, in which proxies replace the tables."""
        seen, used, in_place = [], [], {}
        for gradient, variable in pairs:
            if (proxy := self._find(variable)) and gradient is not None:
                indices, gradient = proxy.gradient(gradient, optimizer)
                if proxy.rule:
                    in_place[proxy.number] = indices
                else:
                    used.append((proxy, indices))
            seen.append((gradient, proxy.rows if proxy else variable))
        with setting(_step_in_place, _StepInPlace(in_place)):
            return self._apply_through(used, seen, apply) if used else apply(seen)

    def update_in_place(self, optimizer: Any, gradient: Tensor, variable: Any, learning_rate: Tensor) -> bool:
        """Within `step`, does the optimizer's `update_step` if libtfwire can, and returns whether it has."""
        proxy = self._find(variable)
        if proxy is None or proxy.rule is None:
            return False
        step, decays = _step_in_place.get(), _private.has_weight_decay(optimizer, proxy.rows)
        if decays not in step.parameters:
            step.parameters[decays] = _rules.parameters(proxy.rule, optimizer, learning_rate, decays)
        run(
            "table_step",
            [proxy.table, *(proxy.slots[name][0] for name in _rules.SLOTS[proxy.rule])],
            indices=step.indices[proxy.number],
            gradient=gradient,
            parameters=step.parameters[decays],
            rule=proxy.rule,
        )
        return True

    def _apply_through(
        self, used: list[tuple[_Proxy, Tensor]], seen: list[Any], apply: Callable[[list[Any]], Any]
    ) -> Any:
        assert self._mutex is not None
        is_in_session = not tf.compat.v1.executing_eagerly_outside_functions()
        with self._mutex.held(after=[gradient for gradient, _ in seen if gradient is not None]) as ends:
            with tf.control_dependencies([op for proxy, indices in used for op in proxy.open(indices)]):
                applied = apply(seen)
            with tf.control_dependencies([applied] if is_in_session else []):
                ends += [op for proxy, indices in used for op in proxy.close(indices)]
        return tf.group(applied, *ends) if is_in_session else applied


@contextlib.contextmanager
def _making_slots(proxies: Sequence[_Proxy]) -> Iterator[dict[int, float]]:
    """Lets an optimizer make slots for proxies, and yields the initial value of each slot by its id.

    Optimizers need a fixed shape, so each proxy has one row meanwhile. Its slots are made to take any number
    of rows.
    """
    first_values = {}

    def create(make: Callable[..., Any], **options: Any) -> Any:
        if _PREFIX not in (options.get("name") or ""):
            return make(**options)
        first = options["initial_value"]
        first = tf.convert_to_tensor(first() if callable(first) else first)
        values = tf.get_static_value(first)
        if values is None or values.ndim != 2 or np.ptp(values) != 0:
            raise ValueError(
                "OptimizerWrapper needs an optimizer with one constant to start each element's state"
            )
        slot = make(**options | {"initial_value": first, "shape": [None, values.shape[1]]})
        mark_sharded(slot)
        first_values[id(slot)] = float(values[0, 0])
        return slot

    def set_rows(count: int | None) -> None:
        for proxy in proxies:
            _private.set_static_shape(proxy.rows, [count, proxy.table.dimension])

    set_rows(1)
    try:
        with tf.variable_creator_scope(create):
            yield first_values
    finally:
        set_rows(None)
