"""libtfwire, through ctypes. The shim links the same copy."""

import ctypes
import functools
import json
import sys
from pathlib import Path
from typing import Any, Literal, TypedDict

NATIVE = Path(__file__).parent / "_native"
LIBRARY = NATIVE / "libtfwire.so.0"


class StreamStats(TypedDict, total=False):
    """What one side of a stream has done. In `tfwire.stats()` only "streams" has these, as sums."""

    elements: int
    shared: int
    epochs: int
    dropped: int
    lost_producers: int
    starved_seconds: float
    blocked_seconds: float


class Error(RuntimeError):
    """tfwire cannot do what was asked. The message says why."""

    lost_ranks: tuple[int, ...] = ()
    """If it comes from a collective, the ranks that are known to have died, been cut off or left."""


def say(message: str) -> None:
    print(f"tfwire: {message}", file=sys.stderr, flush=True)


@functools.cache
def load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(LIBRARY))
    except OSError as cause:
        raise Error(f"cannot load libtfwire: {cause}; install tfwire again with pip") from None
    library.tfwire_last_error.restype = ctypes.c_char_p
    library.tfwire_report_free.restype = None
    return library


def check(status: int) -> None:
    """Raises the error of the call that this thread has just made, if it failed."""
    if status != 0:
        raise Error(load().tfwire_last_error().decode())


def text(subject: str) -> str:
    library, answer = load(), ctypes.c_char_p()
    check(getattr(library, f"tfwire_report_{subject}")(ctypes.byref(answer)))
    try:
        return ctypes.string_at(answer).decode()
    finally:
        library.tfwire_report_free(answer)


def report(subject: Literal["launcher", "nccl", "pool", "settings", "stats", "transports"]) -> dict[str, Any]:
    return dict(json.loads(text(subject)))
