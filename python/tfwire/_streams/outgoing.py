"""Lists and dicts of arrays, as the components that the C ABI sends. No item is copied here."""

import functools
import json
from collections.abc import Iterator, Mapping
from ctypes import addressof, c_size_t, c_ssize_t, create_string_buffer
from typing import Any

import numpy as np

from tfwire import _dlpack
from tfwire._streams.abi import Component

Path = tuple[int | str, ...]
_PLAIN = (bool, int, float, complex, str, bytes)


class Components:
    """What to pass to the C ABI, and all that it points to."""

    def __init__(self, element: Any) -> None:
        self._kept: list[object] = []
        described = [self._describe(path, leaf) for path, leaf in _leaves(element, ())]
        self.arguments = ((Component * len(described))(*described), c_size_t(len(described)))

    def _describe(self, path: Path, leaf: Any) -> Component:
        try:
            array, dtype = _as_array(leaf)
        except (TypeError, ValueError, OverflowError) as cause:
            raise TypeError(f"cannot send component {list(path)}: {cause}") from None
        is_packed = dtype == "string" or array.flags.c_contiguous
        layout = _layout(path, dtype, array.shape, None if is_packed else array.strides)
        if dtype == "string":
            array = _pack(array)
        self._kept += array, layout
        component = Component.from_buffer_copy(layout[0])
        component.data, component.len = array.ctypes.data, array.nbytes
        component.is_literal = _is_plain(leaf)
        return component


@functools.lru_cache(maxsize=1024)
def _layout(
    path: Path, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...] | None
) -> tuple[Component, object]:
    """A component without its items, and the texts that it points to. Most elements repeat the last's."""
    texts = [create_string_buffer(text.encode()) for text in (json.dumps(path), dtype)]
    component = Component(*(field for text in texts for field in (addressof(text), len(text) - 1)))
    component.rank, component.shape = len(shape), (c_size_t * len(shape))(*shape)
    if strides is not None:
        component.strides = (c_ssize_t * len(shape))(*strides)
    return component, texts


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, np.ndarray) or (path and _is_plain(value)):
        yield path, value
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, index))
    elif hasattr(value, "tocoo"):
        matrix = value.tocoo(copy=True)
        matrix.sum_duplicates()
        indices = np.stack(getattr(matrix, "coords", None) or (matrix.row, matrix.col), axis=1)
        yield from _leaves((indices.astype("int64"), matrix.data, np.array(matrix.shape, "int64")), path)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, (*path, str(key)))
    elif hasattr(value, "dense_shape"):
        yield from _leaves((value.indices, value.values, value.dense_shape), path)
    elif hasattr(value, "nested_row_splits"):
        yield from _leaves((value.flat_values, *value.nested_row_splits), path)
    else:
        yield path, value


def _is_plain(value: Any) -> bool:
    """Whether it is a value of Python's own, or a list of nothing else. A tuple is never a tensor."""
    return type(value) in _PLAIN or (type(value) is list and all(map(_is_plain, value)))


def _as_array(leaf: Any) -> tuple[np.ndarray, str]:
    if isinstance(leaf, np.ndarray | np.generic):
        array = np.asarray(leaf)
    elif hasattr(leaf, "__dlpack__") and getattr(getattr(leaf, "dtype", None), "name", None) != "string":
        return _dlpack.view(leaf)
    else:
        array = np.asarray(leaf)
        if array.dtype.kind in "SU":
            # A type of fixed width would drop the zeros at a string's end.
            array = np.asarray(leaf, object)
    if array.dtype.kind not in "SUTO":
        return array, array.dtype.name if array.dtype.kind == "V" else array.dtype.str
    if array.dtype.kind == "O":
        for item in array.flat:
            if not isinstance(item, str | bytes):
                raise TypeError(
                    f"it holds {item!r:.40}, which is no array, string or number of up to 64 bits"
                )
    return array, "string"


def _pack(strings: np.ndarray) -> np.ndarray:
    encoded = [item.encode() if isinstance(item, str) else item for item in strings.ravel().tolist()]
    lengths = np.fromiter(map(len, encoded), "uint64", len(encoded))
    return np.frombuffer(b"".join([lengths.tobytes(), *encoded]), "uint8")
