"""An element whose arrays are views of the message that will carry them, so that sending copies nothing."""

import numbers
import sys
from collections.abc import Callable, Mapping
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import numpy as np

from tfwire._bindings import tfwire_component
from tfwire._streams import abi
from tfwire._streams.abi import lib
from tfwire._streams.outgoing import Path, describe_layout

Spec = tuple[tuple[int, ...], np.dtype]


class Reserved:
    """Waits for room in the publisher's buffer. `arrays` then has the structure of `layout`."""

    def __init__(self, publisher: abi.Handle, layout: Any, timeout: float | None) -> None:
        specs: dict[Path, Spec] = {}
        _map(layout, (), specs.__setitem__)
        layouts = [
            describe_layout(path, dtype.name if dtype.kind == "V" else dtype.str, shape, None)
            for path, (shape, dtype) in specs.items()
        ]
        count = len(layouts)
        components = (tfwire_component * count)(*layouts)
        self.handle = abi.Handle(lib.tfwire_reserved_free)
        abi.wait(
            timeout,
            lambda wait: lib.tfwire_publisher_reserve(publisher, components, count, wait, byref(self.handle)),
        )

        self._bases = [self._bytes_of(index) for index in range(count)]
        self._views: list[np.ndarray] = []
        self.arrays = _map(layout, (), self._next_view)
        self._references = self._count_references()

    def freeze(self) -> bool:
        """Makes the arrays read-only, and returns whether the caller holds no other view of them."""
        for array in self._views + self._bases:
            array.flags.writeable = False
        del array
        return self._count_references() == self._references

    def abandon(self) -> None:
        lib.tfwire_reserved_abandon(self.handle)

    def _bytes_of(self, index: int) -> np.ndarray:
        data, length = c_void_p(), c_size_t()
        lib.tfwire_reserved_items(self.handle, index, byref(data), byref(length))
        return abi.view(self.handle, data.value, length.value)

    def _next_view(self, path: Path, spec: Spec) -> np.ndarray:
        shape, dtype = spec
        self._views.append(self._bases[len(self._views)].view(dtype).reshape(shape))
        return self._views[-1]

    def _count_references(self) -> list[int]:
        # NumPy has every view refer to the first array, and not to the view that it was taken from.
        return [sys.getrefcount(base) for base in self._bases]


def _map(layout: Any, path: Path, action: Callable[[Path, Spec], Any]) -> Any:
    if hasattr(layout, "shape") and hasattr(layout, "dtype"):
        return action(path, _spec(path, layout.shape, layout.dtype))
    if isinstance(layout, Mapping):
        return {key: _map(item, (*path, str(key)), action) for key, item in layout.items()}
    if not isinstance(layout, list | tuple):
        raise TypeError(f"cannot reserve component {list(path)}: {layout!r:.40} is not a (shape, dtype)")
    if len(layout) == 2 and _is_dtype(layout[1]):
        return action(path, _spec(path, *layout))
    items = [_map(item, (*path, index), action) for index, item in enumerate(layout)]
    return items if isinstance(layout, list) else tuple(items)


def _is_dtype(value: Any) -> bool:
    return isinstance(value, str | type | np.dtype) or hasattr(value, "as_numpy_dtype")


def _spec(path: Path, shape: Any, dtype: Any) -> Spec:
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
