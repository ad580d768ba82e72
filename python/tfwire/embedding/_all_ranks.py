"""Runs work that may fail at one rank, such as writing a file, so that all ranks learn of the failure."""

from collections.abc import Callable
from typing import Any, TypeVar

import tfwire.collectives as hvd
from tfwire._library import Error

T = TypeVar("T")


def try_at_all(
    doing: str, work: Callable[[], T], what: str = "its checkpoints"
) -> tuple[list[T], str | None]:
    """Returns every rank's result of `work`, and the message of the first failure if there was one."""
    own: tuple[Any, str | None]
    try:
        own = work(), None
    except Exception as cause:
        own = None, f"rank {hvd.rank()} cannot {doing} {what}: {str(cause) or type(cause).__name__}"
    outcomes: list[tuple[Any, str | None]] = hvd.allgather_object(own, name=f"{doing} {what}")
    return [result for result, _ in outcomes], next((failure for _, failure in outcomes if failure), None)


def gather_or_raise(doing: str, work: Callable[[], T], what: str = "its checkpoints") -> list[T]:
    """Returns every rank's result of `work`. If it fails at any rank, this raises at all ranks."""
    results, failure = try_at_all(doing, work, what)
    if failure:
        raise Error(failure)
    return results


def run_or_raise(doing: str, work: Callable[[], T], what: str = "its checkpoints") -> T:
    """As `gather_or_raise`, but returns only this rank's result, which is not sent to the others."""
    results: list[T] = []

    def keep_result() -> None:
        results.append(work())

    gather_or_raise(doing, keep_result, what)
    return results[0]
