"""Tables on disk, in SparseOperationKit's format."""

import json
import os
from typing import Any

import tensorflow as tf

from tfwire import _private
from tfwire._library import say
from tfwire.embedding import _slots
from tfwire.embedding._sgd import SGD
from tfwire.embedding._table import Table, as_table, listed, matching, run

Path = str | os.PathLike[str]


def dump(path: Path, dump_vars: Any, optimizer: Any = None) -> None:
    """Writes a table or a list of them, with the optimizer's state for them, into a folder that all share.

    The tables' files are replaced all at once or not at all. Other files in the folder stay. Of URLs, only
    `file://` is accepted.
    """
    counters = _prepare(optimizer, listed(dump_vars))
    notes = json.dumps({name: it.numpy().item() for name, it in counters.items()})
    _exchange("dump", path, listed(dump_vars), optimizer, notes)


def load(path: Path, load_vars: Any, optimizer: Any = None) -> None:
    """Fills tables, and the optimizer's state for them, from a dump by any number of ranks.

    A dynamic table keeps the keys that the dump lacks, as far as its `max_capacity` allows. A Keras
    optimizer that is to train other variables too must have been built, with all of them.

    Raises:
        tf.errors.DataLossError: at every rank, if a file is cut short, damaged or foreign. Nothing changes.
        tf.errors.NotFoundError: likewise, if one is missing.
        tf.errors.FailedPreconditionError: likewise, if the ranks have found different dumps.
        tf.errors.ResourceExhaustedError: likewise, if a table cannot hold the dump's keys.
    """
    counters = _prepare(optimizer, listed(load_vars))
    saved = _counters_in(_exchange("load", path, listed(load_vars), optimizer))
    for name in counters.keys() & saved.keys():
        counters[name].assign(saved[name])
    if counters and not saved:
        say(f"{os.fsdecode(path)} has no manifest with a step count, so the optimizer keeps its own")


def _counters_in(notes: bytes) -> dict[str, Any]:
    """A dump by SparseOperationKit has no notes, and one by the C ABI may have any."""
    try:
        return dict(json.loads(notes))
    except (ValueError, TypeError):
        return {}


def _has_state(optimizer: Any) -> bool:
    return optimizer is not None and not isinstance(optimizer, SGD)


def _prepare(optimizer: Any, variables: list[Any]) -> dict[str, Any]:
    if not tf.executing_eagerly():
        raise RuntimeError("dump and load run eagerly, and not in a graph")
    if not _has_state(optimizer):
        return {}
    _private.build(optimizer, variables)
    return _private.counters(optimizer)


def _exchange(direction: str, path: Path, variables: list[Any], optimizer: Any, notes: str = "") -> bytes:
    views: list[Any] = []
    names = []
    for table in map(as_table, variables):
        views.append(table)
        names.append("")
        slots = _slots.named_slots(optimizer, table) if _has_state(optimizer) else {}
        for name, slot in sorted(slots.items()):
            views.append(slot if isinstance(slot, Table) else _Slot(table, slot))
            names.append(f"{_slots.family(optimizer)}-{name}")
    if not views:
        raise ValueError(f"there are no tables to {direction}")
    options = {"folder": os.fsencode(path), "notes": notes, "slots": names, "is_load": direction == "load"}
    return bytes(run("dump", views, **options, **matching(direction)).numpy())


class _Slot:
    """An ordinary optimizer's variable for a static table, which it is like in all but its values."""

    def __init__(self, table: Table, variable: Any) -> None:
        self._table, self.handle = table, variable.handle

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)
