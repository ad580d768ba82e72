"""tensorpack's zmq_ops: `from tfwire.compat import zmq_ops`. `dump_arrays` needs no TensorFlow."""

import itertools
from collections.abc import Sequence
from ctypes import byref, c_void_p
from typing import Any, cast

import numpy as np

from tfwire._streams import abi, incoming
from tfwire._streams.outgoing import Components

__all__ = ["ZMQPullSocket", "dump_arrays"]

_numbers = itertools.count()


class ZMQPullSocket:
    """A PULL socket that takes the messages of `dump_arrays`.

    Args:
        end_point: such as "tcp://0.0.0.0:5555" or "ipc://@name".
        types: the dtypes of each message's tensors.
        hwm: the most messages to hold; 10 by default.
        bind: whether to listen or to connect.
        name: sockets with the same name and end point are one.
    """

    def __init__(
        self,
        end_point: str,
        types: Sequence[Any],
        hwm: int | None = None,
        bind: bool = True,
        name: str | None = None,
    ) -> None:
        from tfwire.compat import _pull

        _require(isinstance(bind, bool), f"bind is True or False, not {bind!r}")
        if hwm is not None and hwm < 1:
            raise ValueError(f"hwm is at least 1, not {hwm}")
        if name is None:
            name = f"ZMQPullSocket_{next(_numbers)}".removesuffix("_0")
        self._name, self._types = name, types
        self._handle = _pull.open_stream(end_point, hwm=hwm or 10, name=name, bind=bind, format="zmq-ops")

    @property
    def name(self) -> str:
        """The name that it was given, or else one that was made for it."""
        return self._name

    def pull(self) -> list[Any]:
        """Tensors of unknown shapes. Each evaluation takes one message.

        One with other dtypes, or another number of tensors, is a `tf.errors.InvalidArgumentError`.
        """
        from tfwire.compat import _pull

        return _pull.pull(self._handle, _pull.dtypes(self._types))


def dump_arrays(arrs: Sequence[Any]) -> bytes:
    """The message for a list of arrays, with any strides. A float is a float32, and an int an int32."""
    _require(isinstance(arrs, list | tuple), f"expected a list of arrays, not {type(arrs).__name__}")
    arrays = [
        np.asarray(it, "float32" if isinstance(it, float) else "int32" if isinstance(it, int) else None)
        for it in arrs
    ]
    components, frames = Components(arrays), c_void_p()
    abi.lib.tfwire_encode(b"zmq-ops", *components.arguments, byref(frames))
    return b"".join(cast(list[bytes], incoming.unpack(frames)))


def _require(holds: bool, problem: str) -> None:
    """Fails as the original's `assert` does."""
    if not holds:
        raise AssertionError(problem)
