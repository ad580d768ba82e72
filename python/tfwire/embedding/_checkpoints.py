"""Keeping the ranks' checkpoints at one step."""

import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

import tfwire.collectives as hvd
from tfwire._library import Error

T = TypeVar("T")


class CheckpointManager:
    """Saves and restores a `tf.train.Checkpoint` that has tables in it. All ranks make each call.

    Each rank has its own folder in `directory`, which need not be shared. A step counts only if every rank
    has finished writing it, so a crash never leaves tables and dense weights at different steps.
    """

    def __init__(self, checkpoint: Any, directory: str | os.PathLike[str], max_to_keep: int = 2) -> None:
        if max_to_keep < 1:
            raise ValueError(f"max_to_keep is {max_to_keep}, and the least is 1")
        self._checkpoint, self._directory, self._most = checkpoint, os.fspath(directory), max_to_keep
        self._folder = f"{self._directory}/rank-{hvd.rank()}-of-{hvd.size()}"

    def save(self, step: int) -> None:
        """Writes the checkpoint of a step, and then deletes the oldest ones."""
        step = int(step)
        steps = hvd.allgather_object(step, name="step of a checkpoint")
        if set(steps) != {step} or step < 0:
            raise ValueError(f"the ranks must save one step, from 0 up, and are at {steps}")
        # First at all ranks, or a crash could leave some with the old checkpoint of this step.
        _together("clear", lambda: self._delete([it for it in self._steps() if it >= step]))
        _together("write", lambda: self._checkpoint.write(self._prefix(step)))
        self._delete(self._steps()[: -self._most])

    def restore(self) -> int | None:
        """Restores the latest step that all ranks have, and returns it. None means that there is none."""
        of_ranks = _together("list", self._steps)
        common = set.intersection(*map(set, of_ranks))
        if not common:
            self._refuse_to_start_anew(of_ranks)
            return None
        step: int = max(common)
        _together("read", lambda: self._read(step))
        return step

    def _read(self, step: int) -> None:
        self._checkpoint.read(self._prefix(step)).assert_existing_objects_matched()

    def _refuse_to_start_anew(self, of_ranks: list[list[int]]) -> None:
        # A crash during the very first save leaves one step at some ranks, and nothing is lost by that.
        if len(set().union(*of_ranks)) > 1:
            raise Error(f"{self._directory} has no step that all ranks share: they have {of_ranks}")
        found = _together("list", lambda: tf.io.gfile.glob(f"{self._directory}/rank-*-of-*/step-*.index"))
        sizes = {
            int(it) for paths in found for path in paths for it in re.findall(r"-of-(\d+)/step-[^/]*$", path)
        }
        if others := sizes - {hvd.size()}:
            raise Error(
                f"{self._directory} has checkpoints of {min(others)} ranks, and this job has {hvd.size()}: "
                "to change their number, use dump and load"
            )

    def _prefix(self, step: int) -> str:
        return f"{self._folder}/step-{step}"

    def _steps(self) -> list[int]:
        """TensorFlow renames the index into place last."""
        names = tf.io.gfile.listdir(self._folder) if tf.io.gfile.isdir(self._folder) else []
        return sorted(int(found[1]) for it in names if (found := re.fullmatch(r"step-(\d+)\.index", it)))

    def _delete(self, steps: list[int]) -> None:
        for prefix in map(self._prefix, steps):
            for path in [f"{prefix}.index", *tf.io.gfile.glob(f"{prefix}.data-*")]:
                tf.io.gfile.remove(path)


def _together(doing: str, work: Callable[[], T]) -> list[T]:
    """What `work` gives at each rank. If it fails at any, this fails at all."""
    own: tuple[Any, str | None]
    try:
        own = work(), None
    except Exception as cause:
        own = None, f"rank {hvd.rank()} cannot {doing} its checkpoints: {cause}"
    outcomes: list[tuple[Any, str | None]] = hvd.allgather_object(own, name=f"{doing} checkpoints")
    if failures := [failure for _, failure in outcomes if failure]:
        raise Error(failures[0])
    return [result for result, _ in outcomes]
