"""Sends rows to the ranks that are to own them, one chunk at a time."""

from collections.abc import Callable, Iterator

import numpy as np

import tfwire.collectives as hvd
from tfwire.embedding._all_ranks import gather_or_raise
from tfwire.embedding._table import Table

Chunk = list[np.ndarray]
"""Ids, and then their rows in each plane. A plane is the table itself or one of its optimizers' slots."""


def redistribute(
    chunks: Iterator[Chunk],
    planes: int,
    table: Table,
    doing: str,
    what: str,
    receivers: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Iterator[Chunk]:
    """Yields what this rank receives, in rounds of at most one chunk from each rank.

    All ranks must take every round.

    `receivers` gives the rank for each id, which is by default its owner. `doing` and `what` are for errors.
    """
    size = hvd.size()
    nothing: Chunk = [np.zeros(0, np.int64), *[np.zeros([0, table.dimension], np.float32)] * planes]
    splits, arrays = np.zeros(size, np.int64), nothing

    def sort_next() -> bool:
        nonlocal splits, arrays
        chunk = next(chunks, nothing)
        ids, *rows = chunk
        ranks = receivers(ids) if receivers else table._owners(ids, size)
        order = np.argsort(ranks, kind="stable")
        arrays = [ids[order], *(it[order].astype(np.float32, copy=False) for it in rows)]
        splits = np.bincount(ranks, minlength=size)
        return chunk is not nothing

    while True:
        if not any(gather_or_raise(doing, sort_next, what)):
            return
        yield [hvd.alltoall(it, splits, name="dealt rows")[0].numpy() for it in arrays]
