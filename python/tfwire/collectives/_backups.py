"""Keras's BackupAndRestore on several ranks."""

import os
import secrets
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfwire import _private
from tfwire.collectives._models import is_own
from tfwire.collectives._state import gather_by_rank
from tfwire.collectives._world import rank


def surplus_writer(model: Any, callbacks: Sequence[Any]) -> Any:
    """This rank's BackupAndRestore, if an earlier rank has one with the same folder. All must call this.

    Equal paths may be on different machines, so the ranks look for each other's files.
    """
    kinds = tuple(package.callbacks.BackupAndRestore for package in _private.keras_packages())
    backup = next((it for it in callbacks if isinstance(it, kinds)), None)
    tokens = gather_by_rank(backup and secrets.token_hex(8), "who has a backup folder")
    markers = {owner: f".tfwire-{token}" for owner, token in tokens.items() if token}
    if len(markers) < 2:
        return None

    folder = backup and os.fspath(backup.backup_dir)
    if backup:
        tf.io.gfile.makedirs(folder)
        tf.io.write_file(tf.io.gfile.join(folder, markers[rank()]), "")
    gather_by_rank(None, "markers in the backup folders")
    found = set(tf.io.gfile.listdir(folder)) if backup else set()
    is_surplus = any(marker in found for owner, marker in markers.items() if owner < rank())
    is_any_shared = any(gather_by_rank(is_surplus, "who shares a backup folder").values())
    if backup:
        tf.io.gfile.remove(tf.io.gfile.join(folder, markers[rank()]))
    if is_any_shared and any(map(is_own, model.weights)):
        raise ValueError(
            "the ranks share the folder of BackupAndRestore, but each has variables of its own: "
            'give each a folder, such as f"backup/{hvd.rank()}"'
        )
    return backup if is_surplus else None
