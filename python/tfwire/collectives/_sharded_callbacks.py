"""Keras's own callbacks, for a model with sharded tables."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfwire.collectives._shards import tables_of
from tfwire.collectives._state import gather_by_rank
from tfwire.collectives._sync import listed


def check(model: Any, callbacks: Sequence[Any]) -> bool:
    """Refuses callbacks that would save or restore only some shards. All ranks must call this.

    It returns whether any rank has one that decides by a metric, which all must then see alike.
    """
    own = {name for it in callbacks if (name := _saver(it)) and tables_of(model)}
    found = gather_by_rank((own, any(hasattr(it, "monitor") for it in callbacks)), "kinds of callbacks")
    for name in sorted(set.union(*(savers for savers, _ in found.values()))):
        if lacking := [rank for rank, (savers, _) in found.items() if name not in savers]:
            raise ValueError(
                f"{name} is missing at {listed(lacking)}, and each rank has only its shard of the tables: "
                "give it to every rank, with a path of its own if it takes one, or use tfwire.embedding.save"
            )
    return any(has_monitor for _, has_monitor in found.values())


def _saver(callback: Any) -> str | None:
    if getattr(callback, "restore_best_weights", False):
        return "EarlyStopping(restore_best_weights=True)"
    kinds = (tf.keras.callbacks.ModelCheckpoint, tf.keras.callbacks.BackupAndRestore)
    return next((it.__name__ for it in kinds if isinstance(callback, it)), None)
