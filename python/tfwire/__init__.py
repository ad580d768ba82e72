"""A fast tensor transport for distributed TensorFlow.

Call `register()`, and then give TensorFlow the protocol "grpc+wire" where you would give "grpc".
Only `register` imports TensorFlow. Settings are TFWIRE_* environment variables, read at the first
call of any function here; `tfwire info` lists them.
"""

from importlib import import_module, metadata
from typing import TYPE_CHECKING, Literal, TypedDict, cast

from tfwire import _library, _shim
from tfwire._library import Error

if TYPE_CHECKING:
    from tfwire._group import Group
    from tfwire._streams import Publisher, Subscriber

__all__ = ["Counts", "Error", "Group", "Latency", "PoolStats", "Publisher", "Stats", "Subscriber"]
__all__ += ["Transport", "pool_stats", "prometheus", "register", "stats", "transports"]
__version__ = metadata.version("tfwire")


def __getattr__(name: str) -> object:
    # They import NumPy, which reads variables that a script under `tfwire run` has yet to set.
    if name in ("Publisher", "Subscriber"):
        from tfwire import _streams

        return getattr(_streams, name)
    if name == "Group":
        from tfwire._group import Group

        return Group
    if name == "distribute":
        return import_module("tfwire.distribute")
    raise AttributeError(f"module 'tfwire' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


class Counts(TypedDict):
    """What has been carried: the bytes of tensors, without headers."""

    bytes_sent: int
    bytes_received: int
    bytes_read: int
    """The part of `bytes_received` that was read straight from the sender's memory."""
    tensors_sent: int
    tensors_received: int
    """With one empty tensor for each task that this one has greeted, before its first call there."""
    calls: int
    """This process's calls that were answered, such as those that start a step."""
    fallbacks: int
    """How often the transport gave way: a connection to the next one, or one-sided reads to messages."""
    device_bytes_direct: int
    """The bytes that the transport itself took from a GPU's memory or put there."""
    device_bytes_staged: int
    """The bytes that tfwire copied between a GPU or a Vector Engine and host memory, in either direction."""


class Latency(TypedDict):
    """Percentiles of `count` times in seconds, each rounded up by at most an eighth."""

    count: int
    p50: float
    p90: float
    p99: float


class _Waits(TypedDict, total=False):
    """Only "collectives" has these. Time in which several collectives were under way counts once."""

    count: int
    seconds: float
    """From the start of each collective until its end."""
    wait_seconds: float
    """The part of `seconds` that passed before the last rank had started."""
    waited_for: dict[str, float]
    """The same by the name of that rank."""
    gpu_path: Literal["nccl", "staged"]
    """How tensors on GPUs move, once a group has decided that."""
    gpu_path_detail: str
    """NCCL's version, or why they are staged."""


class Stats(Counts, _Waits, _library.StreamStats):
    """What one transport has carried."""

    peers: dict[str, Counts]
    """The same by the peer's name."""
    fetch_seconds: Latency
    """From asking for a tensor until it has arrived, which includes waiting for it to exist."""
    call_seconds: Latency
    """From making a call until its answer has arrived."""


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
    device: str | None
    """The kind of memory, CUDA or VE, if it reaches that and not other tasks."""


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

    "grpc" counts the tensors and the calls of steps that went round tfwire under one of its protocols,
    as they do to and from a peer that runs without it. "collectives" is there once one has ended, and says
    how long this rank has waited for which others. "streams" is there once one has been used.
    """
    return cast(dict[str, Stats], _library.report("stats"))


def prometheus() -> str:
    """`stats()` and `pool_stats()` in Prometheus's text format, to serve or to write to a file."""
    return _library.text_from(_library.lib.tfwire_report_prometheus)


def pool_stats() -> PoolStats:
    """How much memory the pool of receive buffers holds now."""
    return cast(PoolStats, _library.report("pool"))


def transports() -> dict[str, Transport]:
    """Tries every transport, and says of each whether it can be used here and, if not, why."""
    return cast(dict[str, Transport], _library.report("transports"))
