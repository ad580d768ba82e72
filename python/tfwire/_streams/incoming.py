"""An element of the C ABI, as lists and dicts of arrays in the pool's memory."""

import functools
import importlib
import json
from collections.abc import Sequence
from ctypes import POINTER, byref, c_size_t, c_void_p, string_at
from typing import Any

import numpy as np

from tfwire._bindings import tfwire_component
from tfwire._streams import abi
from tfwire._streams.abi import lib

Path = Sequence[int | str]


def unpack(element: c_void_p) -> list[Any] | dict[str, Any]:
    """Converts the element, and frees it."""
    try:
        components, count = POINTER(tfwire_component)(), c_size_t()
        lib.tfwire_element_components(element, byref(components), byref(count))
        leaves = [
            (_path(string_at(component.path.data, component.path.len)), _array(element, index, component))
            for index, component in enumerate(components[: count.value])
        ]
    finally:
        lib.tfwire_element_free(element)
    nested = _nest(leaves)
    return nested if isinstance(nested, list | dict) else [nested]


@functools.lru_cache(maxsize=1024)
def _path(text: bytes) -> Path:
    return tuple(json.loads(text))


@functools.cache
def _dtype(name: bytes) -> np.dtype:
    if name != b"bfloat16":
        return np.dtype(name.decode())
    try:
        bfloat16: type[np.generic] = importlib.import_module("ml_dtypes").bfloat16
        return np.dtype(bfloat16)
    except ImportError:
        raise abi.BadValueError(
            "a message holds bfloat16, for which NumPy needs: pip install ml_dtypes"
        ) from None


def _array(element: c_void_p, index: int, component: Any) -> np.ndarray:
    name, shape = string_at(component.dtype.data, component.dtype.len), component.shape[: component.rank]
    if component.len:
        buffer = abi.Handle(lib.tfwire_buffer_free)
        lib.tfwire_element_keep(element, index, byref(buffer))
        data = abi.view(buffer, component.data, component.len)
    else:
        data = np.empty(0, "uint8")
    if name != b"string":
        return data.view(_dtype(name)).reshape(shape)
    strings = np.empty(shape, object)
    start = 8 * strings.size
    for at, length in enumerate(data[:start].view("uint64").tolist()):
        strings.flat[at] = data[start : start + length].tobytes()
        start += length
    return strings


def _nest(leaves: list[tuple[Path, np.ndarray]]) -> Any:
    if len(leaves) == 1 and not leaves[0][0]:
        return leaves[0][1]
    children: dict[Any, list[tuple[Path, np.ndarray]]] = {}
    for path, array in leaves:
        if not path:
            raise abi.BadValueError("a message has several tensors under one key")
        children.setdefault(path[0], []).append((path[1:], array))
    nested = {step: _nest(below) for step, below in children.items()}
    return list(nested.values()) if all(isinstance(step, int) for step in nested) else nested
