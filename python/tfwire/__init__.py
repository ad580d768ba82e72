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
    # These are imported late because they import NumPy, which reads environment variables that a script under
    # `tfwire run` may not have set yet.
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
    """Counters of transfers. The bytes are those of tensors, without headers."""

    bytes_sent: int
    bytes_received: int
    bytes_read: int
    """The part of `bytes_received` that was read straight from the sender's memory."""
    tensors_sent: int
    tensors_received: int
    """It includes one empty tensor for each task that this one has probed for tfwire before calling it."""
    calls: int
    """The remote calls of this process that have got a response, such as those that start a step."""
    fallbacks: int
    """How often a connection fell back to another transport, or one-sided reads fell back to messages."""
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
    """The keys that only `stats()["collectives"]` has. Time in which several were running counts once."""

    count: int
    seconds: float
    """From the start of each collective until its end."""
    wait_seconds: float
    """The part of `seconds` that passed before the last rank had started."""
    waited_for: dict[str, float]
    """`wait_seconds`, split by the name of the rank that started last."""
    gpu_path: Literal["nccl", "staged"]
    """How tensors on GPUs move, once a group has decided that."""
    gpu_path_detail: str
    """NCCL's version, or why they are staged."""


class Stats(Counts, _Waits, _library.StreamStats):
    """What one transport has carried."""

    peers: dict[str, Counts]
    """The same counters for each peer, by its name."""
    fetch_seconds: Latency
    """From asking for a tensor until it has arrived, which includes waiting for it to exist."""
    call_seconds: Latency
    """From making a call until its response has arrived."""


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
    """CUDA or VE if the transport copies to a device's memory, and None if it connects tasks."""


def register() -> None:
    """Adds the protocols "grpc+wire", "grpc+tcp", "grpc+shm" and so on to TensorFlow.

    It may be called again, from any thread, and after TensorFlow has run ops. The first call on a
    new version of TensorFlow may compile for a minute or two; `tfwire build` does that ahead of time.

    Raises:
        Error: if a setting is wrong, or the shim (tfwire's library of TensorFlow ops) cannot be compiled or
            loaded.
    """
    _library.report("pool")  # Reports a bad setting before the shim is compiled.
    _shim.load()


def stats() -> dict[str, Stats]:
    """What each transport has carried in this process, by name.

    Beside the transports there are three more entries. "grpc" counts the tensors and calls that bypass tfwire
    and use gRPC although a tfwire protocol was chosen, which happens when a peer runs without tfwire.
    "collectives" appears after the first collective, and says how long this rank has waited for each other
    rank. "streams" appears once a stream has been used.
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
