"""Embedding tables in an elastic job. Each rank has its own rows, so they are in no copy and no broadcast."""

from collections.abc import Sequence
from typing import Any

from tfwire import _job, _library
from tfwire.collectives._shards import is_sharded


class Tables:
    def __init__(self, variables: Sequence[Any], optimizer: Any) -> None:
        self._tables = [it for it in variables if is_sharded(it)]

    def before_change(self, leaving: list[int]) -> None:
        """At every rank of the old group, at a planned change."""

    def after_change(self, was_planned: bool) -> bool:
        """At every rank of a new group, and at the start. It says whether it has restored a save."""
        if self._tables and _job.generation().number > 0:
            raise _library.Error("the job's ranks have changed, and its embedding tables cannot follow")
        return False
