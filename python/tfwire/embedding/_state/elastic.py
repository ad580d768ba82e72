"""The tables of an elastic state: moved at a planned change, and restored from a save after a loss.

No commit copies a table. So its rows are known to belong to a commit only between a planned change and the
next step, and only if every rank that has them is still there.
"""

import base64
import functools
import os
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

import tfwire.collectives as hvd
from tfwire import _job, _private
from tfwire._library import Error, log
from tfwire.collectives import _traces
from tfwire.embedding._all_ranks import run_or_raise
from tfwire.embedding._folders import folder_at
from tfwire.embedding._state._contents import Contents, TableState
from tfwire.embedding._state._moves import Move, lay_out, tables_in
from tfwire.embedding._state._restore import restore_contents
from tfwire.embedding._state._save import save_contents
from tfwire.embedding._table import NO_GENERATION

_SAVES_TO_KEEP = 2


@dataclass(frozen=True)
class _Holders:
    """The ranks that have all rows between them, after a planned change."""

    generation: int
    count: int


@dataclass(frozen=True)
class _Report:
    """What a rank tells the others in a new group."""

    is_laid_out: bool
    has_begun: bool
    holders: _Holders | None
    commits: int
    saved_commits: int
    trained: list[list[int]]


class ElasticTables:
    def __init__(
        self,
        contents: Callable[[], Any],
        folder: str | os.PathLike[str] | None,
        commits_per_save: int,
        get_attributes: Callable[[], Any],
        set_attributes: Callable[[Any], None],
    ) -> None:
        """`contents` gives the whole state, as `save` takes it."""
        if not tf.executing_eagerly():
            raise ValueError("an elastic state cannot have embedding tables in graph mode")
        self._state = contents
        self._folder = None if folder is None else folder_at(folder)
        self._commits_per_save = commits_per_save
        self._get_attributes, self._set_attributes = get_attributes, set_attributes
        self._has_begun = False
        self._commits = self._saved_commits = 0
        self._holders: _Holders | None = None
        self._moves: list[Move] = []

    def slots(self) -> list[Any]:
        """The variables in which the optimizers keep their state for the tables."""
        return [plane for _, it in self._contents().tables() for plane in it.planes.values()]

    def after_commit(self) -> None:
        self._commits += 1
        if self._commits - self._saved_commits >= self._commits_per_save:
            self._save()

    def before_change(self, leaving: Sequence[int]) -> None:
        self._commits += 1
        staying = [rank for rank in range(hvd.size()) if rank not in leaving]
        if not staying:
            self._save()
            return
        moves = run_or_raise("read", lambda: [Move(it) for _, it in self._contents().tables()], "its tables")
        if leaving:
            for move in moves:
                move.hand_over(staying)
        self._moves, self._holders = moves, _Holders(_job.generation().number, len(staying))

    def after_change(self) -> bool:
        """Returns whether it has restored a save."""
        contents = self._contents()
        reports = hvd.allgather_object(self._report(contents), name="tables of the elastic state")
        first = reports[0]
        self._commits, self._saved_commits = first.commits, first.saved_commits
        was_restored = False
        if not all(it.is_laid_out for it in reports):
            was_restored = self._follow_change(contents, reports)
        elif not first.has_begun:
            was_restored = self._begin(contents)
        self._has_begun = True
        return was_restored

    def _contents(self) -> Contents:
        return Contents(self._state())

    def _report(self, contents: Contents) -> _Report:
        generation = _job.generation().number
        is_laid_out = all(it.table._generation == generation for _, it in contents.tables())
        trained = [contents.trained_by(it) for _, it in contents.optimizers]
        return _Report(
            is_laid_out, self._has_begun, self._holders, self._commits, self._saved_commits, trained
        )

    def _begin(self, contents: Contents) -> bool:
        """Resumes from an earlier job's save, or writes a first one, so that there is always a save."""
        was_restored = self._restore(contents, "resuming")
        if not was_restored:
            self._save()
        return was_restored

    def _follow_change(self, contents: Contents, reports: Sequence[_Report]) -> bool:
        holders = [it.holders for it in reports if it.holders]
        is_whole = bool(holders) and holders == [holders[0]] * holders[0].count
        # From here on a rank's rows are no longer those of the commit, so a further loss needs a save.
        moves, self._moves, self._holders = self._moves, [], None
        tables = [it for _, it in contents.tables()]
        try:
            _traces.renew()
            run_or_raise("build", lambda: _build_optimizers(contents, reports[0].trained), "its optimizers")
            tables = [it for _, it in contents.tables()]
            _check_alike(tables)
            if is_whole:
                for move in moves or [Move(it, has_rows=False) for it in tables]:
                    move.finish(_keras_variables(contents))
            else:
                self._return_to_save(contents, tables)
        except BaseException:
            for state in tables:
                for table in tables_in(state):
                    table._generation = NO_GENERATION
            raise
        return not is_whole

    def _return_to_save(self, contents: Contents, tables: Sequence[TableState]) -> None:
        problem = "the embedding tables cannot return to the last commit, since no commit copies them"
        if self._folder is None:
            raise Error(
                f"a rank was lost or a step has failed, and {problem}. Give the state a checkpoint_dir"
            )
        for it in tables:
            run_or_raise("lay out", functools.partial(lay_out, it, _keras_variables(contents)), "its tables")
        if not self._restore(contents, f"{problem}: restoring all state"):
            raise Error(f"{problem}, and {self._folder.name} has no save")

    def _save(self) -> None:
        if self._folder is None:
            return
        notes = base64.b64encode(pickle.dumps(self._get_attributes())).decode()
        save_contents(self._folder, self._contents(), self._commits, _SAVES_TO_KEEP, notes)
        self._saved_commits = self._commits

    def _restore(self, contents: Contents, doing: str) -> bool:
        found = None if self._folder is None else restore_contents(self._folder, contents)
        if self._folder is None or found is None:
            return False
        self._commits, notes = found
        self._saved_commits = self._commits
        if not notes:
            raise Error(f"{self._folder.name} has a save that no elastic state has made: use another folder")
        self._set_attributes(pickle.loads(base64.b64decode(notes)))
        if hvd.rank() == 0:
            log(f"{doing} from the save of commit {self._commits} in {self._folder.name}")
        return True


def _build_optimizers(contents: Contents, trained: Sequence[Sequence[int]]) -> None:
    """Builds them as they are at rank 0, since a newcomer's may not have taken a step."""
    for (_, optimizer), places in zip(contents.optimizers, trained, strict=True):
        if places:
            _private.build_optimizer(optimizer, [contents.variables[at][1] for at in places])


def _check_alike(tables: Sequence[TableState]) -> None:
    own = [it.description() | {"owner": it.table._named_owner} for it in tables]
    found = hvd.allgather_object(own, name="kinds of the elastic state's tables")
    if odd := [rank for rank, it in enumerate(found) if it != found[0]]:
        raise Error(f"rank 0 has the tables {found[0]}, and rank {odd[0]} has {found[odd[0]]}")


def _keras_variables(contents: Contents) -> list[Any]:
    """All Keras variables of the state. Those that wrap a table or a slot have a shape to update."""
    optimizers = [it for _, it in contents.optimizers if _private.is_keras3_optimizer(it)]
    return [
        *(it for _, it in contents.variables),
        *(variable for it in optimizers for variable in it.variables),
    ]
