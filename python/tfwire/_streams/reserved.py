"""An element whose arrays lie in the message that will carry them."""

import numbers
import sys
from collections.abc import Callable, Mapping
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import numpy as np

from tfwire._streams import abi
from tfwire._streams.outgoing import Path, describe_layout

Blank = tuple[tuple[int, ...], np.dtype]


class _Handle:
    """Keeps a message's memory for as long as any of its arrays lives."""

    def __init__(self) -> None:
        self.pointer, self._free = c_void_p(), abi.freer("reserved")

    def __del__(self) -> None:
        self._free(self.pointer)


class _Items:
    """The base of one array."""

    def __init__(self, handle: _Handle, index: int) -> None:
        self._handle, data, size = handle, c_void_p(), c_size_t()
        abi.call("tfwire_reserved_items", handle.pointer, c_size_t(index), byref(data), byref(size))
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size.value,),
            "data": (data.value, False),
        }


class Reserved:
    """Waits for room. `arrays` then has the structure of `layout`."""

    def __init__(self, publisher: c_void_p, layout: Any, timeout: float | None) -> None:
        blanks: dict[Path, Blank] = {}
        _map(layout, (), blanks.__setitem__)
        layouts = [
            describe_layout(path, dtype.name if dtype.kind == "V" else dtype.str, shape, None)
            for path, (shape, dtype) in blanks.items()
        ]
        components = (abi.Component * len(layouts))(*(component for component, _ in layouts))
        self._owner = _Handle()
        self.handle = self._owner.pointer
        arguments = (publisher, components, c_size_t(len(components)))
        abi.wait(
            timeout, lambda wait: abi.call("tfwire_publisher_reserve", *arguments, wait, byref(self.handle))
        )

        self._bases = [np.asarray(_Items(self._owner, index)) for index in range(len(blanks))]
        self._given: list[np.ndarray] = []
        self.arrays = _map(layout, (), self._give)
        self._references = self._count_references()

    def freeze(self) -> bool:
        """Makes the arrays read-only, and says whether no other view of them is left."""
        for array in self._given + self._bases:
            array.flags.writeable = False
        del array
        return self._count_references() == self._references

    def abandon(self) -> None:
        abi.call("tfwire_reserved_abandon", self.handle)

    def _give(self, path: Path, blank: Blank) -> np.ndarray:
        shape, dtype = blank
        self._given.append(self._bases[len(self._given)].view(dtype).reshape(shape))
        return self._given[-1]

    def _count_references(self) -> list[int]:
        # NumPy has every view refer to the first array, and not to the view that it was taken from.
        return [sys.getrefcount(base) for base in self._bases]


def _map(layout: Any, path: Path, action: Callable[[Path, Blank], Any]) -> Any:
    if hasattr(layout, "shape") and hasattr(layout, "dtype"):
        return action(path, _blank(path, layout.shape, layout.dtype))
    if isinstance(layout, Mapping):
        return {key: _map(item, (*path, str(key)), action) for key, item in layout.items()}
    if not isinstance(layout, list | tuple):
        raise TypeError(f"cannot reserve component {list(path)}: {layout!r:.40} is no (shape, dtype)")
    if len(layout) == 2 and _is_dtype(layout[1]):
        return action(path, _blank(path, *layout))
    items = [_map(item, (*path, index), action) for index, item in enumerate(layout)]
    return items if isinstance(layout, list) else tuple(items)


def _is_dtype(value: Any) -> bool:
    return isinstance(value, str | type | np.dtype) or hasattr(value, "as_numpy_dtype")


def _blank(path: Path, shape: Any, dtype: Any) -> Blank:
    try:
        sizes = (shape,) if isinstance(shape, numbers.Integral) else tuple(shape)
        if not all(isinstance(size, numbers.Integral) and 0 <= int(size) < 2**63 for size in sizes):
            raise ValueError(f"its shape is {sizes}, but every size must be a number from 0 up")
        dtype = np.dtype(getattr(dtype, "as_numpy_dtype", dtype))
        if dtype.kind in "SUTO":
            raise ValueError("strings cannot be filled in place, so use send")
    except (TypeError, ValueError) as cause:
        raise TypeError(f"cannot reserve component {list(path)}: {cause}") from None
    return tuple(map(int, sizes)), dtype
