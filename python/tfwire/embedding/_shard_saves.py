"""Refuses a save by Keras or TensorFlow that would keep only some ranks' shards of the tables.

Each file has one rank's rows. So all ranks must save, each to a path of its own.
"""

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

import tfwire.collectives as hvd
from tfwire._context import setting
from tfwire.collectives import _backups, _kernel
from tfwire.collectives._shards import tables_of

Function = Callable[..., Any]

# Only a timeout can tell a rank that saves alone from one that is merely early.
WAIT_SECONDS = 20.0
_ADVICE = (
    "Save at every rank, each to a path of its own. Or use save of tfwire.embedding, which any number of "
    "ranks can restore, or export_model for serving"
)

# What checks the checkpoint that is being written, once it turns out to have a table.
_check = contextvars.ContextVar[Callable[[], None] | None]("check", default=None)
_is_agreed = contextvars.ContextVar("is_agreed", default=False)


def agreed() -> contextlib.AbstractContextManager[None]:
    """For a save that all ranks are known to make."""
    return setting(_is_agreed, True)


def around_model_save(original: Function, model: Any, filepath: Any, *arguments: Any, **options: Any) -> Any:
    if _is_divided() and hasattr(model, "weights") and tables_of(model):
        if str(filepath).endswith((".h5", ".hdf5")) and not str(filepath).endswith(".weights.h5"):
            raise ValueError(f"Keras's legacy format cannot say whose shard of a table it has. {_ADVICE}")
        _check_all_save(filepath)
    return original(model, filepath, *arguments, **options)


def around_checkpoint_write(
    original: Function, checkpoint: Any, file_prefix: Any, *arguments: Any, **options: Any
) -> Any:
    with setting(_check, functools.cache(lambda: _check_all_save(file_prefix))):
        return original(checkpoint, file_prefix, *arguments, **options)


def check_checkpoint() -> None:
    check = _check.get()
    if check is not None and _is_divided() and tf.executing_eagerly():
        check()


def _is_divided() -> bool:
    return hvd.is_initialized() and hvd.size() > 1 and not _is_agreed.get()


def _check_all_save(path: Any) -> None:
    try:
        _wait_for_all()
    except tf.errors.OpError as error:
        raise ValueError(
            f"rank {hvd.rank()} has only its shard of the tables, and not all ranks are saving theirs. "
            + _ADVICE
        ) from error
    folder, file = os.path.split(os.fspath(path)) if isinstance(path, str | os.PathLike) else (None, "")
    if _backups.ranks_sharing(None if folder is None else folder or ".", file):
        raise ValueError(
            f"several ranks would save their shards of the tables to one file, {path}. {_ADVICE}"
        )


def _wait_for_all() -> None:
    """A barrier with a timeout, which only a session offers."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        _, met = _kernel.run("barrier", [tf.zeros([0])], name="saving the shards")
        session.run(met, options=tf.compat.v1.RunOptions(timeout_in_ms=int(WAIT_SECONDS * 1000)))
