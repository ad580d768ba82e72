"""A fast tensor transport for distributed TensorFlow.

Call `register()`, and then give TensorFlow the protocol "grpc+wire" where you would give "grpc".
Only `register` imports TensorFlow. Settings are TFWIRE_* environment variables, read at the first
call of any function here; `tfwire info` lists them.
"""

from importlib import metadata
from typing import TYPE_CHECKING, TypedDict, cast

from tfwire import _library, _shim
from tfwire._library import Error

if TYPE_CHECKING:
    from tfwire._streams import Publisher, Subscriber

__all__ = ["Error", "PoolStats", "Stats", "Transport", "pool_stats", "register", "stats", "transports"]
__all__ += ["Publisher", "Subscriber"]
__version__ = metadata.version("tfwire")


def __getattr__(name: str) -> object:
    # They import NumPy, which reads variables that a script under `tfwire run` has yet to set.
    if name in ("Publisher", "Subscriber"):
        from tfwire import _streams

        return getattr(_streams, name)
    raise AttributeError(f"module 'tfwire' has no attribute {name!r}")


class Stats(TypedDict):
    """What one transport has carried: the bytes of tensors, without headers."""

    bytes_sent: int
    bytes_received: int
    bytes_read: int
    """The part of `bytes_received` that was read straight from the sender's memory."""
    tensors_sent: int
    tensors_received: int


class PoolStats(TypedDict):
    """Where the buffer pool's memory is, in bytes."""

    cap: int
    """The limit for `idle` and `staging` together."""
    idle: int
    staging: int
    tensors: int
    """In tensors that have been received and are still in use."""


class Transport(TypedDict):
    """Whether a transport can be used on this machine."""

    usable: bool
    reason: str | None
    """Why not, and what to do about it."""
    plugin: str | None
    """The file that it was loaded from, unless it is built in."""


def register() -> None:
    """Adds the protocols "grpc+wire", "grpc+tcp", "grpc+shm" and so on to TensorFlow.

    It may be called again, from any thread, and after TensorFlow has run ops. The first call on a
    new version of TensorFlow may compile for a minute or two; `tfwire build` does that ahead of time.

    Raises:
        Error: if a setting is wrong, or the shim cannot be compiled or loaded.
    """
    _library.report("pool")  # A bad setting should not have to wait for a compiler.
    _shim.load()


def stats() -> dict[str, Stats]:
    """What each transport has carried in this process, by name.

    "grpc" counts the rendezvous and collective tensors that went round tfwire under one of its
    protocols, as they do to and from a peer that runs without it.
    """
    counted = cast(dict[str, Stats], _library.report("stats"))
    counted.setdefault("grpc", cast(Stats, dict.fromkeys(Stats.__annotations__, 0)))
    return counted


def pool_stats() -> PoolStats:
    """How much memory the pool of receive buffers holds now."""
    return cast(PoolStats, _library.report("pool"))


def transports() -> dict[str, Transport]:
    """Tries every transport, and says of each whether it can be used here and, if not, why."""
    return cast(dict[str, Transport], _library.report("transports"))
