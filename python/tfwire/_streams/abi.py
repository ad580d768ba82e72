"""What both ends of a stream need to call libtfwire: errors, handles, waits and options."""

import json
import numbers
import sys
from collections.abc import Callable, Iterable
from ctypes import c_void_p
from typing import Any

import numpy as np

from tfwire import _bindings, _library
from tfwire._library import Error

Urls = str | Iterable[str]


class BadValueError(Error, ValueError):
    """An argument is wrong, or a message is malformed or too large."""


class TimedOutError(Error, TimeoutError):
    """A timeout has passed."""


class PeerLostError(Error, ConnectionError):
    """The other side has gone."""


class EndOfStreamError(Error, EOFError):
    """Every publisher has closed, or has ended the epoch."""


lib = _library.Functions(
    {
        _bindings.TFWIRE_INVALID_ARGUMENT: BadValueError,
        _bindings.TFWIRE_RESOURCE_EXHAUSTED: BadValueError,
        _bindings.TFWIRE_DATA_LOSS: BadValueError,
        _bindings.TFWIRE_DEADLINE_EXCEEDED: TimedOutError,
        _bindings.TFWIRE_ABORTED: PeerLostError,
        _bindings.TFWIRE_UNAVAILABLE: PeerLostError,
    }
)


class Handle(c_void_p):
    """A pointer that is null until libtfwire fills it in, and is freed with its last reference."""

    def __init__(self, free: Callable[["Handle"], None]) -> None:
        self._free = free

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit another thread may still be using it.
        if not is_exiting():
            self._free(self)


class _Memory:
    """The base of an array, which keeps the owner of its memory alive."""

    def __init__(self, owner: Handle, address: int | None, length: int) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (length,),
            "data": (address, False),
        }


def view(owner: Handle, address: int | None, length: int) -> np.ndarray:
    """A writable array of the bytes at `address`. `owner` lives until the last view of them has gone."""
    return np.asarray(_Memory(owner, address, length))


def wait(timeout: float | None, attempt: Callable[[Any], None]) -> None:
    """Repeats a call that takes a `tfwire_wait` until it is done. Signal handlers run between attempts."""
    progress = _bindings.tfwire_wait()
    progress.timeout, progress.is_pending = seconds(timeout), True
    while progress.is_pending:
        attempt(progress)


def seconds(timeout: float | None) -> float:
    """A timeout as the C ABI takes it."""
    if timeout is None:
        return -1.0
    if not isinstance(timeout, numbers.Real) or not timeout >= 0:
        raise BadValueError(f"timeout is a number of seconds or None, not {timeout!r}")
    return float(timeout)


def report(function: Callable[..., Any], handle: Handle) -> Any:
    return json.loads(_library.text_from(function, handle))


def options(urls: Urls, bind: bool | None = None, **others: str | float | None) -> str:
    """The options that are not None, as JSON. Any that is not a string or a bool must be a count."""
    listed = [urls] if isinstance(urls, str) or not isinstance(urls, Iterable) else list(urls)
    if not all(isinstance(url, str) for url in listed):
        raise TypeError(f"expected a URL or a list of URLs, not {urls!r}")
    found: dict[str, object] = {"urls": listed, "bind": None if bind is None else bool(bind)}
    for name, value in others.items():
        if value is None:
            continue
        if name in ("format", "on_error", "on_lost", "shared_as"):
            found[name] = str(value)
        elif name in ("equal_shares", "epochs"):
            if value not in (True, False):
                raise BadValueError(f"{name} is True or False, not {value!r}")
            found[name] = bool(value)
        elif isinstance(value, numbers.Real) and 1 <= value < 2**64 and value == int(value):
            found[name] = int(value)
        else:
            raise BadValueError(f"{name} is a whole number from 1 up, not {value!r}")
    return json.dumps(found)
