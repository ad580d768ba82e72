"""The variables, tables and optimizers in what the user calls the state."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfwire import _private
from tfwire.collectives import _identity, _models
from tfwire.collectives._distribution import distribution_of
from tfwire.collectives._kernel import Tensor
from tfwire.collectives._shards import is_sharded, tables_of
from tfwire.embedding import _slots
from tfwire.embedding._dynamic import DynamicVariable
from tfwire.embedding._sgd import SGD
from tfwire.embedding._state import _files
from tfwire.embedding._table import DISTRIBUTED, Table, as_table

Named = list[tuple[str, Any]]


class Contents:
    """Each item is named by its position in the state, and by its own name."""

    def __init__(self, state: Any) -> None:
        if not tf.executing_eagerly():
            raise RuntimeError("save and restore run eagerly, and not in a graph")
        self.models: list[Any] = []
        variables: dict[int, tuple[str, Any]] = {}
        optimizers: dict[int, tuple[str, Any]] = {}
        for place, item in _leaves(state, ""):
            if _identity.is_variable(item):
                found = [item]
            elif hasattr(item, "apply_gradients"):
                found = []
                if not isinstance(item, SGD):
                    optimizers.setdefault(id(item), (place, item))
            elif hasattr(item, "weights") and hasattr(item, "built"):
                if not item.built:
                    raise ValueError(
                        f"{item.name!r} has not been built: give it a keras.Input, or call it first"
                    )
                self.models.append(item)
                found = [*item.variables, *tables_of(item)]
                for where, optimizer in _models.optimizers_of(item).items():
                    optimizers.setdefault(id(optimizer), (place + where, optimizer))
            elif isinstance(item, tf.Module):
                found = list(item.variables)
            else:
                raise TypeError(f"the state is made of models, variables and optimizers, and not of {item!r}")
            for variable in found:
                variables.setdefault(
                    id(_private.unwrapped(variable)), (place + _identity.path_of(variable), variable)
                )
        self.variables: Named = list(variables.values())
        self.optimizers: Named = list(optimizers.values())

    def trained_by(self, optimizer: Any) -> list[int]:
        """The indices in `variables` of those that the optimizer has state for, in its own order."""
        places = {id(_private.unwrapped(it)): at for at, (_, it) in enumerate(self.variables)}
        known = [_private.trained_variable(it) for it in _private.built_for(_inner(optimizer))]
        known += _inner(optimizer)._proxies.tables() if hasattr(_inner(optimizer), "_proxies") else []
        if missing := [it.name for it in known if is_sharded(it) and id(it) not in places]:
            raise ValueError(f"an optimizer trains the table {missing[0]!r}, which is not in the state")
        if not _private.is_keras3_optimizer(optimizer):
            known += [it for _, it in self.variables if _slots.named_slots(_inner(optimizer), it)]
            known += [it for _, it in self.variables if _private.slots_of(_inner(optimizer), it)]
        return list({places[id(it)]: None for it in map(_private.unwrapped, known) if id(it) in places})

    def dense(self) -> Named:
        """All the variables except the tables and their slots."""
        tables = [it for _, it in self.variables if is_sharded(it)]
        found = [(name, it) for name, it in self.variables if not is_sharded(it)]
        for place, optimizer in self.optimizers:
            if (accumulator := accumulator_of(optimizer)) is not None:
                found.append((f"{place}/passes", accumulator.counter()))
            own = [
                it
                for it in _models.state_of(optimizer, tables)
                if not accumulator or it is not accumulator.counter()
            ]
            found += [(f"{place}/{it.name}", it) for it in [*own, *_models.rate_of(optimizer)]]
        return found

    def tables(self) -> list[tuple[str, "TableState"]]:
        return [
            (name, TableState(as_table(it), self.optimizers)) for name, it in self.variables if is_sharded(it)
        ]


class TableState:
    """A table, with what the optimizers keep for it. Rows are addressed by their global ids."""

    def __init__(self, table: Table, optimizers: Named) -> None:
        self.table = table
        self.planes: dict[str, Any] = {"weight": table}
        # The gradients of an unfinished round of accumulation.
        self.sums: dict[str, Any] = {}
        for place, optimizer in optimizers:
            inner = _inner(optimizer)
            self.planes |= {f"{place}/{name}": it for name, it in _slots.named_slots(inner, table).items()}
            if hasattr(inner, "_proxies") and (total := inner._proxies.sum_for(table)):
                self.sums[f"{place}/steps"] = total
            if (accumulator := accumulator_of(optimizer)) is not None:
                self.sums[f"{place}/passes"] = accumulator.sum_for(table)

    def description(self) -> dict[str, Any]:
        """What a table must have in common with it to be restored from it."""
        rows = self.table._rows or "dynamic"
        return {
            "shape": [rows, self.table.dimension],
            "planes": sorted(self.planes),
            "sums": sorted(self.sums),
        }

    def own_ids(self) -> range | np.ndarray:
        table: Any = self.table
        table._check_is_laid_out()
        ids: range | np.ndarray = table._own_keys() if table._dynamic else table._ids(table._place()[0])
        return ids

    def in_chunks(self, ids: range | np.ndarray) -> Iterator[np.ndarray]:
        length = max(_files.CHUNK_BYTES // (8 + 4 * self.table.dimension * len(self.planes)), 1)
        for start in range(0, len(ids), length):
            chunk = ids[start : start + length]
            yield np.arange(chunk.start, chunk.stop, chunk.step) if isinstance(chunk, range) else chunk

    def read(self, plane: str, ids: np.ndarray) -> np.ndarray:
        variable = self.planes[plane]
        if isinstance(variable, DynamicVariable):
            return np.asarray(tf.cast(variable._read("peek", ids)[0], variable.dtype))
        return np.asarray(variable.sparse_read(self.table.key_map(ids)))

    def write(self, ids: np.ndarray, planes: dict[str, Tensor]) -> None:
        """`planes` starts with the table's own rows."""
        for plane, rows in planes.items():
            variable = self.planes[plane]
            if isinstance(variable, DynamicVariable):
                variable._update("insert" if plane == "weight" else "overwrite", ids, rows)
            elif len(ids):
                indices = tf.constant(self.table.key_map(ids))
                variable.scatter_update(tf.IndexedSlices(tf.cast(rows, variable.dtype), indices))

    def read_sum(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        indices, rows = (it.numpy() for it in self.sums[name].rows._export())
        rank, size = self.table._place()
        is_mapped = not self.table._dynamic and self.table.target_gpu == DISTRIBUTED
        return indices * size + rank if is_mapped else indices, rows

    def write_sum(self, name: str, ids: np.ndarray, rows: Tensor) -> None:
        self.sums[name].rows._update("insert", self.table.key_map(ids), rows)


def accumulator_of(optimizer: Any) -> Any:
    distribution = distribution_of(optimizer)
    return None if distribution is None else distribution.accumulator


def _inner(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _leaves(state: Any, place: str) -> Iterator[tuple[str, Any]]:
    if isinstance(state, Mapping | list | tuple):
        for key, item in sorted(state.items()) if isinstance(state, Mapping) else enumerate(state):
            yield from _leaves(item, f"{place}{key}/")
    else:
        yield place, state
