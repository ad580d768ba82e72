"""Keras's BackupAndRestore on several ranks."""

import contextlib
import os
import secrets
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfwire import _private
from tfwire.collectives._models import is_own
from tfwire.collectives._state import gather_by_rank
from tfwire.collectives._world import rank


def redundant_writer(model: Any, callbacks: Sequence[Any]) -> Any:
    """This rank's BackupAndRestore, if an earlier rank has one with the same folder. All must call this."""
    kinds = tuple(package.callbacks.BackupAndRestore for package in _private.keras_packages())
    backup = next((it for it in callbacks if isinstance(it, kinds)), None)
    redundant = ranks_sharing(backup and os.fspath(backup.backup_dir))
    if redundant and any(map(is_own, model.weights)):
        raise ValueError(
            "the ranks share the folder of BackupAndRestore, but each has variables of its own: "
            'give each a folder, such as f"backup/{hvd.rank()}"'
        )
    return backup if rank() in redundant else None


def ranks_sharing(folder: str | None, file: str = "") -> list[int]:
    """The ranks whose folder, and `file` in it, are those of an earlier rank too. All must call this.

    Equal paths may be on different machines, so each rank writes a marker file and looks for the others'.
    """
    tokens = gather_by_rank(folder and (secrets.token_hex(8), file), "who has a folder")
    markers = {owner: f".tfwire-{it[0]}" for owner, it in tokens.items() if it and it[1] == file}
    needs_marker = folder is not None and len(markers) > 1
    # A folder that cannot be written is left for its own writer to report, since the others wait here.
    with contextlib.suppress(tf.errors.OpError):
        if needs_marker:
            tf.io.gfile.makedirs(folder)
            tf.io.write_file(tf.io.gfile.join(folder, markers[rank()]), "")
    gather_by_rank(None, "markers in the folders")
    found = {
        it for it in markers if needs_marker and tf.io.gfile.exists(tf.io.gfile.join(folder, markers[it]))
    }
    reports = gather_by_rank(any(owner < rank() for owner in found), "who shares a folder")
    if rank() in found:
        tf.io.gfile.remove(tf.io.gfile.join(folder, markers[rank()]))
    return [owner for owner, is_shared in reports.items() if is_shared]
