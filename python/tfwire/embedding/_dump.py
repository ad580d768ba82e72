"""Tables on disk, in SparseOperationKit's format."""

import json
import os
from datetime import datetime
from typing import Any

import numpy as np
import tensorflow as tf

import tfwire.collectives as hvd
from tfwire import _private
from tfwire._library import log
from tfwire.embedding import _slots
from tfwire.embedding._dynamic import as_dynamic
from tfwire.embedding._sgd import SGD
from tfwire.embedding._table import Table, View, as_table, listed, matching, run

Path = str | os.PathLike[str]


def dump(path: Path, dump_vars: Any, optimizer: Any = None) -> None:
    """Writes a table or a list of them, and the optimizer's state for them, into a shared folder.

    The tables' files are replaced all at once or not at all. Other files in the folder stay. Of URLs, only
    `file://` is accepted.
    """
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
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
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    counters = _prepare(optimizer, listed(load_vars))
    saved = _counters_in(_exchange("load", path, listed(load_vars), optimizer))
    for name in counters.keys() & saved.keys():
        counters[name].assign(saved[name])
    if counters and not saved:
        log(f"{os.fsdecode(path)} has no manifest with a step count, so the optimizer keeps its own")


def incremental_model_dump(
    sok_vars: Any, time_threshold: Any, sess: Any = None
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each dynamic table, the keys and the rows that any rank has inserted or written since a time.

    All ranks call it, and all get the result. Keys that have been evicted meanwhile are not reported.

    Args:
        sok_vars: a table or a list of them, each made with `track_changes=True` or `var_type="hybrid"`.
        time_threshold: a `datetime`, or one for each table. Each rank compares it with its own clock.
        sess: ignored, since the rows are in no session.
    """
    tables, times = [as_dynamic(it) for it in listed(sok_vars)], listed(time_threshold)
    if len(times) not in (1, len(tables)) or not all(isinstance(it, datetime) for it in times):
        raise ValueError(f"time_threshold is a datetime, or one for each of the {len(tables)} tables")
    if untracked := [it.name for it in tables if not it._tracks_changes]:
        raise ValueError(f'table {untracked[0]!r} needs track_changes=True or var_type="hybrid" for this')
    all_keys, all_rows = [], []
    with _private.eagerly():
        for table, time in zip(tables, times * len(tables), strict=False):
            keys, rows = table._changes(max(round(time.timestamp() * 1e6) * 1000, 1))
            if hvd.is_initialized():
                keys, rows = hvd.grouped_allgather([keys, rows], name=f"changes of {table.name}")
            all_keys.append(keys.numpy())
            all_rows.append(rows.numpy())
    return all_keys, all_rows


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
    _private.build_optimizer(optimizer, variables)
    return _private.optimizer_counters(optimizer)


def _exchange(direction: str, path: Path, variables: list[Any], optimizer: Any, notes: str = "") -> bytes:
    views: list[Any] = []
    names = []
    for table in map(as_table, variables):
        views.append(table)
        names.append("")
        slots = _slots.named_slots(optimizer, table) if _has_state(optimizer) else {}
        for name, slot in sorted(slots.items()):
            views.append(slot if isinstance(slot, Table) else View(table, slot))
            names.append(f"{_slots.family(optimizer)}-{name}")
    if not views:
        raise ValueError(f"there are no tables to {direction}")
    options = {"folder": os.fsencode(path), "notes": notes, "slots": names, "is_load": direction == "load"}
    return bytes(run("dump", views, **options, **matching(direction)).numpy())
