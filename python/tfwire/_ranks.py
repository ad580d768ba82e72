"""The members of a `tfwire.Group`, and how they change in an elastic job."""

import operator
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from tfwire import _extension, _job
from tfwire._library import Error

# How libtfwire's mismatch error describes the placeholder that replaces a call with a wrong argument.
_PLACEHOLDER_TEXT = "allreduce (max) of bool[0, 0, 0]"

# When one group re-forms the job, all the others must be opened again.
_groups: "weakref.WeakSet[Ranks]" = weakref.WeakSet()


class ArgumentError(Exception):
    """A call has a wrong argument and has not started, so the other ranks know nothing of it."""


class Ranks:
    def __init__(self) -> None:
        _job.join()
        self._is_newcomer = bool(_job.generation().is_newcomer)
        if self._is_newcomer:
            reform(None)
        self._open(())
        _groups.add(self)

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._size

    @property
    def step(self) -> int:
        """The last step that all ranks had finished at the last `reform`, or 0."""
        return int(_job.generation().step)

    @property
    def is_newcomer(self) -> bool:
        """Whether this process came to a job that was running already, and so needs its state from rank 0."""
        return self._is_newcomer

    def has_newcomers(self) -> bool:
        """Whether a new process is waiting to be let in by `reform`.

        All ranks must call this, and all get the same result.
        """
        _job.admit_newcomers(True)
        return is_true_anywhere(self._group, "newcomers", _job.generation().has_newcomers)

    def reform(self, step: int | None = 0) -> int:
        """Forms the group anew, without the ranks that are lost and with any newcomers.

        All living ranks must call this, each with the last step that it has finished, or None if it has yet
        to get the job's state. It returns the last step that all have finished. Rank 0 then has the state.

        Raises:
            Error: if the job has gone on without this rank, or has had too few ranks for longer than
                TFWIRE_ELASTIC_TIMEOUT.
        """
        _job.admit_newcomers(True)
        reform(None if step is None else _checked(step))
        return self.step

    def retire(self, step: int = 0) -> None:
        """Leaves the job, while the other ranks call `reform`."""
        _job.retire(_checked(step))

    def _open(self, subset: Sequence[int]) -> None:
        self._group = _extension.Group(subset, _error, lambda _, message: ArgumentError(message))
        place = _job.place()
        assert place is not None
        ranks = subset or range(place.size)
        self._rank, self._size = ranks.index(place.rank), len(ranks)


def reform(step: int | None, while_waiting: Callable[[], None] = lambda: None) -> None:
    _job.reform(step, while_waiting)
    for group in _groups:
        group._open(())


def is_true_anywhere(group: _extension.Group, name: str, is_true: bool) -> bool:
    flag = np.array([is_true], np.uint8)
    group.run(("allreduce", "max", []), (name, ()), [(flag, "uint8")], flag)
    return bool(flag[0])


def _checked(step: int) -> int:
    if not 0 <= operator.index(step) < 1 << 63:
        raise ValueError(f"a step is a whole number from 0, and not {step}")
    return int(step)


def _error(status: int, message: str) -> Error:
    error = Error(message.replace(_PLACEHOLDER_TEXT, "a call with a wrong argument"))
    error.lost_ranks = _job.lost_ranks()
    return error
