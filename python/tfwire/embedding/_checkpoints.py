"""Checkpoints of all ranks that are always restored at the same step."""

import os
import re
import secrets
import sys
from typing import Any

import tfwire.collectives as hvd
from tfwire._library import Error, log
from tfwire.embedding import _manifests, _shard_saves
from tfwire.embedding._all_ranks import gather_or_raise, try_at_all
from tfwire.embedding._folders import folder_at
from tfwire.embedding._saves import Inventory, Save


class CheckpointManager:
    """Saves and restores a `tf.train.Checkpoint` that has tables in it. All ranks make each call.

    Each rank has its own folder in `directory`, which need not be shared. A step counts only if every rank
    has finished writing it, so a crash never leaves tables and dense weights at different steps.
    """

    def __init__(
        self, checkpoint: Any, directory: str | os.PathLike[str], max_to_keep: int | None = 2
    ) -> None:
        max_to_keep = sys.maxsize if max_to_keep is None else max_to_keep
        if max_to_keep < 1:
            raise ValueError(f"max_to_keep must be at least 1, and is {max_to_keep}")
        self._checkpoint, self._directory, self._max_to_keep = checkpoint, folder_at(directory), max_to_keep
        self._folder = self._directory.child(f"rank-{hvd.rank()}-of-{hvd.size()}")
        self._damaged: set[Save] = set()

    def save(self, step: int) -> None:
        """Writes the checkpoint of a step. Once all ranks have, it deletes those beyond `max_to_keep`.

        Later steps are neither deleted nor counted. A save that fails deletes no other.
        """
        step = int(step)
        calls = hvd.allgather_object((step, secrets.token_hex(16)), name="step of a checkpoint")
        steps, save_id = [it[0] for it in calls], calls[0][1]
        if set(steps) != {step} or step < 0:
            raise ValueError(f"the ranks must save one step, from 0 up, and are at {steps}")
        inventory = Inventory(gather_or_raise("list", self._folder.names))
        save = inventory.new_save(step)
        # If a rank dies here, the new files are kept. Another rank may have seen all writes succeed, and may
        # already be deleting older saves.
        _, failure = try_at_all("write", lambda: self._write(save, save_id, inventory.leftovers))
        obsolete = [save] if failure else inventory.superseded_by(save, self._max_to_keep, self._damaged)
        _, undeleted = try_at_all("delete", lambda: self._delete(obsolete))
        if undeleted:
            log(undeleted)
        if failure:
            raise Error(failure)

    def restore(self) -> int | None:
        """Restores the step that was saved last, and returns it. None means that no rank has any.

        If that step is damaged or unfinished at any rank, it logs that and takes the one saved before.

        Raises:
            tfwire.Error: if something was saved, but no step is whole. No variable has changed then.
                Also if the step does not fit the checkpoint's objects, and then some may have.
        """
        problems: list[str] = []
        for save in reversed(Inventory(gather_or_raise("list", self._folder.names)).saves):
            if problem := self._find_damage(save):
                self._damaged.add(save)
                problems.append(f"step {save.step} is damaged or unfinished: {problem}")
                continue
            if problems:
                log(f"restoring step {save.step}, because {'; '.join(problems)}")
            self._read(save)
            return save.step
        if problems:
            raise Error(
                f"{self._directory.name} has no step that all ranks share: {'; '.join(problems)}. "
                "To start anew, delete it or use another folder"
            )
        self._refuse_other_ranks_checkpoints()
        return None

    def _write(self, save: Save, save_id: str, leftovers: list[Save]) -> None:
        self._folder.create()
        # The leftovers of failed saves go first, since they may be what fills the disk.
        self._delete(leftovers)
        self._folder.write(save.marker, "")
        with _shard_saves.agreed():
            self._checkpoint.write(self._folder.path(save.prefix))
        _manifests.write(self._folder, save, hvd.rank(), save_id)

    def _delete(self, saves: list[Save]) -> None:
        names = self._folder.names()
        for save in saves:
            # The marker goes last, or what a crash leaves would pass for a save without a manifest.
            for file in sorted(save.files_among(names), key=lambda it: it.endswith(".begun")):
                self._folder.remove(file)

    def _find_damage(self, save: Save) -> str | None:
        ids, failure = try_at_all("verify", lambda: _manifests.verify(self._folder, save, hvd.rank()))
        if failure:
            return failure
        odd = [rank for rank, it in enumerate(ids) if it != ids[0]]
        return f"ranks 0 and {odd[0]} have their files from different saves" if odd else None

    def _read(self, save: Save) -> None:
        def read() -> None:
            self._checkpoint.read(self._folder.path(save.prefix)).assert_existing_objects_matched()

        if failure := try_at_all("read", read)[1]:
            raise Error(f"step {save.step} is whole, but has been restored only in part: {failure}")

    def _refuse_other_ranks_checkpoints(self) -> None:
        for rank, folders in enumerate(gather_or_raise("list", self._folders_with_saves)):
            for owner, size in folders:
                if size != hvd.size():
                    raise Error(
                        f"{self._directory.name} has checkpoints of {size} ranks, and this job has "
                        f"{hvd.size()}: to change their number, use save and restore, or dump and load"
                    )
                raise Error(
                    f"{self._directory.name} has checkpoints of rank {owner} at rank {rank}, and none at "
                    f"rank {owner}: give each rank the host that it had, or copy the folders"
                )

    def _folders_with_saves(self) -> list[tuple[int, int]]:
        """The rank and the number of ranks of each."""
        found = [re.fullmatch(r"rank-([0-9]+)-of-([0-9]+)", it) for it in sorted(self._directory.names())]
        return [
            (int(it[1]), int(it[2]))
            for it in filter(None, found)
            if Inventory([self._directory.child(it[0]).names()]).saves
        ]
