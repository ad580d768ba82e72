"""Work on files that may fail at one rank, and must then fail at all."""

from collections.abc import Callable
from typing import Any, TypeVar

import tfwire.collectives as hvd
from tfwire._library import Error

T = TypeVar("T")


def attempt(doing: str, work: Callable[[], T], what: str = "its checkpoints") -> tuple[list[T], str | None]:
    """What `work` gives at each rank, and the first failure if there is any."""
    own: tuple[Any, str | None]
    try:
        own = work(), None
    except Exception as cause:
        own = None, f"rank {hvd.rank()} cannot {doing} {what}: {str(cause) or type(cause).__name__}"
    outcomes: list[tuple[Any, str | None]] = hvd.allgather_object(own, name=f"{doing} {what}")
    return [result for result, _ in outcomes], next((failure for _, failure in outcomes if failure), None)


def together(doing: str, work: Callable[[], T], what: str = "its checkpoints") -> list[T]:
    """What `work` gives at each rank. If it fails at any, this fails at all."""
    results, failure = attempt(doing, work, what)
    if failure:
        raise Error(failure)
    return results


def each(doing: str, work: Callable[[], T], what: str = "its checkpoints") -> T:
    """As `together`, but the result stays at its rank."""
    results: list[T] = []
    together(doing, lambda: results.append(work()), what)
    return results[0]
