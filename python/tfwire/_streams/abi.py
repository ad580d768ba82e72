"""The streams of the C ABI, through ctypes, which releases the GIL for each call."""

import ctypes
import json
import numbers
import weakref
from collections.abc import Callable, Iterable
from ctypes import POINTER, byref, c_bool, c_char_p, c_double, c_size_t, c_ssize_t, c_void_p
from typing import Any

from tfwire import _library
from tfwire._library import Error

Urls = str | Iterable[str]


class BadValueError(Error, ValueError):
    """An argument or a message is wrong."""


class TimedOutError(Error, TimeoutError):
    """A timeout has passed."""


class PeerLostError(Error, ConnectionError):
    """The other side has gone."""


class EndOfStreamError(Error, EOFError):
    """Every publisher has closed, or has ended the epoch."""


_ERRORS = {
    3: BadValueError,
    4: TimedOutError,
    8: BadValueError,
    10: PeerLostError,
    14: PeerLostError,
    15: BadValueError,
}


class Component(ctypes.Structure):
    _fields_ = (
        ("path", c_void_p),
        ("path_len", c_size_t),
        ("dtype", c_void_p),
        ("dtype_len", c_size_t),
        ("rank", c_size_t),
        ("shape", POINTER(c_size_t)),
        ("strides", POINTER(c_ssize_t)),
        ("data", c_void_p),
        ("len", c_size_t),
        ("is_literal", c_bool),
    )


class _Wait(ctypes.Structure):
    _fields_ = (("timeout", c_double), ("waited", c_double), ("is_pending", c_bool))


def call(function: str, *arguments: Any) -> None:
    library = _library.load()
    if status := getattr(library, function)(*arguments):
        raise _ERRORS.get(status, Error)(library.tfwire_last_error().decode())


def wait(timeout: float | None, attempt: Callable[[Any], None]) -> None:
    """Repeats a call that takes a `tfwire_wait`. Signal handlers run in between."""
    progress = _Wait(seconds(timeout), 0, True)
    while progress.is_pending:
        attempt(byref(progress))


def seconds(timeout: float | None) -> float:
    """A timeout as the C ABI takes it."""
    if timeout is None:
        return -1.0
    if not isinstance(timeout, numbers.Real) or not timeout >= 0:
        raise BadValueError(f"timeout is a number of seconds or None, not {timeout!r}")
    return float(timeout)


def report(function: str, handle: c_void_p) -> Any:
    text = c_char_p()
    call(function, handle, byref(text))
    try:
        return json.loads(ctypes.string_at(text))
    finally:
        _library.load().tfwire_report_free(text)


def freer(kind: str) -> Callable[[c_void_p], None]:
    function: Callable[[c_void_p], None] = getattr(_library.load(), f"tfwire_{kind}_free")
    return function


def free_with(owner: object, kind: str, handle: c_void_p) -> None:
    """Frees a handle with its owner. Not at exit, when another thread may still be using it."""
    weakref.finalize(owner, freer(kind), handle).atexit = False


def options(urls: Urls, bind: bool | None = None, **others: str | float | None) -> str:
    """The options that are not None, as JSON. All but the words and switches are counts."""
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
