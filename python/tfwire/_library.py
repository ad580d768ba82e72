"""Loads libtfwire and calls it through ctypes. The shim links the same copy of the library."""

import ctypes
import functools
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict

from tfwire import _bindings

NATIVE = Path(__file__).parent / "_native"
LIBRARY = NATIVE / "libtfwire.so.0"


class StreamStats(TypedDict, total=False):
    """The counters of a publisher or a reader. `tfwire.stats()["streams"]` has their sums."""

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
    """For an error of a collective, the ranks that are known to have died, lost their network or left."""


def log(message: str) -> None:
    print(f"tfwire: {message}", file=sys.stderr, flush=True)


@functools.cache
def load() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(LIBRARY))
    except OSError as cause:
        raise Error(f"cannot load libtfwire: {cause}; install tfwire again with pip") from None


class Functions:
    """The functions of tfwire.h as attributes. They release the GIL, and raise if they return a bad status.

    `errors` gives the exception for a status. It is `Error` for any that is not listed.
    """

    def __init__(self, errors: Mapping[int, type[Error]]) -> None:
        self._errors = errors

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _bindings.FUNCTIONS:
            raise AttributeError(f"tfwire.h has no function {name}")
        function = load()[name]
        function.restype, *function.argtypes = _bindings.FUNCTIONS[name]
        if name in _bindings.RETURN_STATUS:
            function.errcheck = self._check
        # From now on it is found without this method.
        setattr(self, name, function)
        return function

    def _check(self, status: Any, _function: object, _arguments: object) -> Any:
        if status != _bindings.TFWIRE_OK:
            raise self._errors.get(status, Error)(self.tfwire_last_error().decode())


lib = Functions({})


def as_bytes(data: bytes) -> Any:
    """A `tfwire_bytes` that points to `data`, and keeps it alive."""
    return _bindings.tfwire_bytes(ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p), len(data))


def text_from(function: Callable[..., Any], *arguments: Any) -> str:
    """Calls a function whose last argument receives a new string, and returns that string."""
    text = ctypes.c_char_p()
    function(*arguments, ctypes.byref(text))
    try:
        return ctypes.string_at(text).decode()
    finally:
        lib.tfwire_report_free(text)


def report(subject: Literal["launcher", "nccl", "pool", "settings", "stats", "transports"]) -> dict[str, Any]:
    return dict(json.loads(text_from(getattr(lib, f"tfwire_report_{subject}"))))
