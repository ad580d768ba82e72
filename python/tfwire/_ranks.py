"""Who is in a `tfwire.Group`."""

from collections.abc import Sequence

from tfwire import _extension, _job
from tfwire._library import Error

# How a mismatch describes the collective that takes the turn of a refused call.
_PLACEHOLDER_TEXT = "allreduce (max) of bool[0, 0, 0]"


class Refusal(Exception):
    """A call has not started, so the other ranks know nothing of it."""


class Ranks:
    def __init__(self) -> None:
        _job.join()
        self._open(())

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._size

    def _open(self, subset: Sequence[int]) -> None:
        self._group = _extension.Group(subset, _error, lambda _, message: Refusal(message))
        place = _job.place()
        assert place is not None
        ranks = subset or range(place.size)
        self._rank, self._size = ranks.index(place.rank), len(ranks)


def _error(status: int, message: str) -> Error:
    error = Error(message.replace(_PLACEHOLDER_TEXT, "a call with a wrong argument"))
    error.lost_ranks = _job.lost_ranks()
    return error
