"""Lists and dicts of arrays, as the components that the C ABI sends. No item is copied here."""

import functools
import json
from collections.abc import Iterator, Mapping
from ctypes import byref, c_size_t, c_ssize_t
from typing import Any

import numpy as np

from tfwire import _dlpack
from tfwire._bindings import tfwire_component
from tfwire._library import as_bytes
from tfwire._streams.abi import BadValueError, Handle, lib

Path = tuple[int | str, ...]
_PLAIN = (bool, int, float, complex, str, bytes)
_MAX_COMPONENTS, _MAX_RANK = 4096, 32


class _Cycle:
    """Replaces a list or dict that contains itself."""

    def __repr__(self) -> str:
        return "itself"


class Components:
    """What to pass to the C ABI, and all that it points to.

    With `may_omit`, a dict's value that cannot be sent is replaced by its error message. Only a reader that
    asks for that key gets the error.
    """

    def __init__(self, element: Any, *, may_omit: bool = False) -> None:
        self._kept: list[object] = []
        described, problems = [], []
        kind: type[Exception]
        for path, leaf in _leaves(element, ()):
            is_optional = may_omit and any(isinstance(step, str) for step in path)
            try:
                array, dtype = _as_array(leaf)
                if not is_optional or _is_supported(dtype):
                    described.append(self._describe(path, array, dtype, _is_plain(leaf)))
                    continue
                problem, kind = f'the dtype "{dtype}" is not supported', BadValueError
            except (TypeError, ValueError, OverflowError) as cause:
                problem, kind = str(cause), TypeError
            problems.append(kind(f"cannot send component {list(path)}: {problem}"))
            if not is_optional:
                raise problems[-1]
            described.append(self._describe(path, np.array(problem, object), "unsendable", False))
        if problems and len(problems) == len(described):
            raise problems[0]
        self.arguments = ((tfwire_component * len(described))(*described), len(described))

    def _describe(self, path: Path, array: np.ndarray, dtype: str, is_literal: bool) -> Any:
        is_text = dtype in ("string", "unsendable")
        is_packed = is_text or array.flags.c_contiguous
        layout = describe_layout(path, dtype, array.shape, None if is_packed else array.strides)
        if is_text:
            array = _pack(array)
        self._kept += array, layout
        component = tfwire_component.from_buffer_copy(layout)
        component.data, component.len = array.ctypes.data, array.nbytes
        component.is_literal = is_literal
        return component


@functools.lru_cache(maxsize=1024)
def describe_layout(path: Path, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> Any:
    """A `tfwire_component` without its data. It is cached, since a stream's layout seldom changes."""
    component = tfwire_component(path=as_bytes(json.dumps(path).encode()), dtype=as_bytes(dtype.encode()))
    component.rank, component.shape = len(shape), (c_size_t * len(shape))(*shape)
    if strides is not None:
        component.strides = (c_ssize_t * len(shape))(*strides)
    return component


def _leaves(value: Any, path: Path, parents: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, np.ndarray) or (path and _is_plain(value)) or _is_long_text(value):
        yield path, value
    elif id(value) in parents:
        yield path, _Cycle()
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, index), (*parents, id(value)))
    elif hasattr(value, "tocoo"):
        matrix = value.tocoo(copy=True)
        matrix.sum_duplicates()
        indices = np.stack(getattr(matrix, "coords", None) or (matrix.row, matrix.col), axis=1)
        yield from _leaves((indices.astype("int64"), matrix.data, np.array(matrix.shape, "int64")), path)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, (*path, str(key)), (*parents, id(value)))
    elif hasattr(value, "dense_shape"):
        yield from _leaves((value.indices, value.values, value.dense_shape), path)
    elif hasattr(value, "nested_row_splits"):
        yield from _leaves((value.flat_values, *value.nested_row_splits), path)
    else:
        yield path, value


def _is_plain(value: Any, depth: int = 0) -> bool:
    """Whether it is a built-in scalar or string, or a list of only those. A tuple is never one tensor."""
    if type(value) is not list or depth == _MAX_RANK:
        return type(value) in _PLAIN
    return all(type(item) in _PLAIN or _is_plain(item, depth + 1) for item in value)


def _is_long_text(value: Any) -> bool:
    """Whether it is a list of more strings than an element can have tensors."""
    return type(value) is list and len(value) > _MAX_COMPONENTS and _holds_text(value)


def _holds_text(value: Any) -> bool:
    """Whether it is a string, or a list whose first item is."""
    for _ in range(_MAX_RANK):
        if not isinstance(value, list) or not value:
            break
        value = value[0]
    return isinstance(value, str | bytes)


def _as_array(leaf: Any) -> tuple[np.ndarray, str]:
    if isinstance(leaf, np.ndarray | np.generic):
        array = np.asarray(leaf)
    elif hasattr(leaf, "__dlpack__") and getattr(getattr(leaf, "dtype", None), "name", None) != "string":
        return _dlpack.view(leaf)
    else:
        # NumPy's fixed-width strings would drop trailing zero bytes, and would decode bytes in a list with a
        # str.
        array = np.asarray(leaf, object if _holds_text(leaf) else None)
        if array.dtype.kind in "SU":
            array = np.asarray(leaf, object)
    if array.dtype.kind not in "SUTO":
        return array, array.dtype.name if array.dtype.kind == "V" else array.dtype.str
    if array.dtype.kind == "O":
        for item in array.flat:
            if not isinstance(item, str | bytes):
                raise TypeError(
                    f"it holds {item!r:.40}, which is not an array, string or number of up to 64 bits"
                )
    return array, "string"


@functools.cache
def _is_supported(dtype: str) -> bool:
    """Whether libtfwire can encode an empty array of it. It cannot for dates or records, for example."""
    frames = Handle(lib.tfwire_element_free)
    try:
        lib.tfwire_encode(b"wire", describe_layout((0,), dtype, (0,), None), 1, byref(frames))
    except BadValueError:
        return False
    return True


def _pack(strings: np.ndarray) -> np.ndarray:
    encoded = [item.encode() if isinstance(item, str) else item for item in strings.ravel().tolist()]
    lengths = np.fromiter(map(len, encoded), "uint64", len(encoded))
    return np.frombuffer(b"".join([lengths.tobytes(), *encoded]), "uint8")
