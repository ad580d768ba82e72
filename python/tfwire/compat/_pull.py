"""A stream as a TensorFlow resource, from which each evaluation of an op takes one message."""

import json
import uuid
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfwire import _interrupts, _shim
from tfwire._streams import abi


def open_stream(
    url: str, *, hwm: int, name: str | None = None, bind: bool | None = None, **others: Any
) -> Any:
    """An `hwm` of 0 leaves only the cap on bytes."""
    _interrupts.prepare()
    shared_as = name or uuid.uuid4().hex
    options = abi.options(url, bind, buffer_elements=hwm or 2**63, shared_as=shared_as, **others)
    return _shim.load().tfwire_stream_handle(options=options, is_kept=not tf.executing_eagerly())


def dtypes(types: Sequence[Any]) -> list[Any]:
    """Raises what a graph would, also where the op runs eagerly."""
    if not isinstance(types, list | tuple):
        raise TypeError(f"types is a list of dtypes, not {types!r}")
    if not types:
        raise ValueError("types needs at least one dtype")
    return [tf.as_dtype(dtype) for dtype in types]


def pull(handle: Any, types: list[Any]) -> list[Any]:
    leaves = [{"path": [at], "position": at, "dtype": dtype.name} for at, dtype in enumerate(types)]
    return list(_shim.load().tfwire_stream_pull(handle, signature=json.dumps(leaves), types=types))
