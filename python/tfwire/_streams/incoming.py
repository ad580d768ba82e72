"""An element of the C ABI, as lists and dicts of arrays in the pool's memory."""

import functools
import importlib
import json
from collections.abc import Sequence
from ctypes import POINTER, byref, c_size_t, c_void_p, string_at
from typing import Any

import numpy as np

from tfwire._streams import abi

Path = Sequence[int | str]


class _Memory:
    """The base of an array. The pool has its bytes back when the last view has gone."""

    def __init__(self, element: c_void_p, index: int, component: abi.Component) -> None:
        self._buffer, self._free = c_void_p(), abi.freer("buffer")
        abi.call("tfwire_element_keep", element, c_size_t(index), byref(self._buffer))
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (component.len,),
            "data": (component.data, False),
        }

    def __del__(self) -> None:
        self._free(self._buffer)


def unpack(element: c_void_p) -> list[Any] | dict[str, Any]:
    """Takes the element over."""
    try:
        components, count = POINTER(abi.Component)(), c_size_t()
        abi.call("tfwire_element_components", element, byref(components), byref(count))
        leaves = [
            (_path(string_at(component.path, component.path_len)), _array(element, index, component))
            for index, component in enumerate(components[: count.value])
        ]
    finally:
        abi.freer("element")(element)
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


def _array(element: c_void_p, index: int, component: abi.Component) -> np.ndarray:
    name, shape = string_at(component.dtype, component.dtype_len), component.shape[: component.rank]
    data = np.asarray(_Memory(element, index, component)) if component.len else np.empty(0, "uint8")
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
