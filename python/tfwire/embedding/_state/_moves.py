"""Moving a table's rows, with its optimizers' state, from one generation of an elastic job to the next."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import tfwire.collectives as hvd
from tfwire import _private
from tfwire._library import log
from tfwire.embedding._all_ranks import gather_or_raise, run_or_raise
from tfwire.embedding._dynamic import DynamicVariable
from tfwire.embedding._state._all_to_all import Chunk, redistribute
from tfwire.embedding._state._contents import TableState
from tfwire.embedding._static import StaticTable
from tfwire.embedding._table import Table


class Move:
    """One rank's rows of one table, between the two generations. It is created in the old generation."""

    def __init__(self, state: TableState, has_rows: bool = True) -> None:
        self._state, self._what = state, f"table {state.table.name!r}"
        self._ids = state.own_ids() if has_rows else range(0)
        # Copies of rows, with their slots: at first those of ranks that leave.
        self._chunks: list[Chunk] = []
        self._sums: dict[str, list[Chunk]] = {
            name: [list(state.read_sum(name))] if has_rows else [] for name in state.sums
        }

    def hand_over(self, staying: Sequence[int]) -> None:
        """Runs in the old group, and spreads the rows of the ranks that leave over those that stay."""
        is_leaving = hvd.rank() not in staying

        def spread(ids: np.ndarray) -> np.ndarray:
            return np.array(staying, np.int64)[np.arange(len(ids)) % len(staying)]

        def send(chunks: Iterator[Chunk], planes: int) -> list[Chunk]:
            given = chunks if is_leaving else iter([])
            return list(redistribute(given, planes, self._state.table, "hand over", self._what, spread))

        self._chunks = send(self._own_chunks(), len(self._state.planes))
        for chunks in self._sums.values():
            chunks += send(iter(chunks), 1)

    def finish(self, holders: Sequence[Any]) -> None:
        """Runs in the new group, and sends each row to its new owner.

        The old shard is copied first, and each chunk of the copy is freed once it is sent.
        """
        state, table = self._state, self._state.table
        run_or_raise("move", lambda: self._copy_out(holders), self._what)
        arrived = 0
        for ids, *rows in redistribute(_drained(self._chunks), len(state.planes), table, "move", self._what):
            planes = dict(zip(state.planes, rows, strict=True))
            run_or_raise("move", functools.partial(state.write, ids, planes), self._what)
            arrived += len(ids)
        for name, chunks in self._sums.items():
            for ids, sums in redistribute(_drained(chunks), 1, table, "move", self._what):
                run_or_raise("move", functools.partial(state.write_sum, name, ids, sums), self._what)
        if isinstance(table, DynamicVariable):
            evicted = sum(gather_or_raise("move", lambda: arrived - int(table.size[0]), self._what))
            if evicted and hvd.rank() == 0:
                log(f"{self._what} has evicted {evicted} keys, to fit its max_capacity on {hvd.size()} ranks")

    def _own_chunks(self) -> Iterator[Chunk]:
        for ids in self._state.in_chunks(self._ids):
            yield [ids, *(self._state.read(it, ids) for it in self._state.planes)]

    def _copy_out(self, holders: Sequence[Any]) -> None:
        # A dynamic table can be read only in its own generation, and its rows do not depend on that.
        for variable in tables_in(self._state):
            if isinstance(variable, DynamicVariable):
                variable._set_owner(variable._named_owner, hvd.size())
        # They are interleaved, so that a bounded table roughly keeps its order of eviction.
        interleaved = itertools.zip_longest(self._own_chunks(), self._chunks)
        self._chunks = [chunk for pair in interleaved for chunk in pair if chunk is not None]
        lay_out(self._state, holders)


def tables_in(state: TableState) -> list[Table]:
    """The table, and those in which optimizers keep their state for it."""
    variables = [*state.planes.values(), *(it.rows for it in state.sums.values())]
    return [it for it in variables if isinstance(it, Table)]


def lay_out(state: TableState, holders: Sequence[Any]) -> None:
    """Empties a table and its slots, and resizes them for this rank in the present group.

    `holders` include the variables of Keras 3 that wrap them.
    """
    table = state.table
    for variable in tables_in(state):
        variable._set_owner(variable._named_owner, hvd.size())
        if isinstance(variable, StaticTable):
            variable._rank, variable._ranks = hvd.rank(), hvd.size()
    for total in state.sums.values():
        total.clear()
    if isinstance(table, DynamicVariable):
        table._clear()
        return
    shape = (len(state.own_ids()), table.dimension)
    for plane in state.planes.values():
        _private.resize(plane, shape, holders)


def _drained(chunks: list[Chunk]) -> Iterator[Chunk]:
    while chunks:
        yield chunks.pop(0)
