"""The inputs of each collective, and the results that NumPy computes for them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfwire._library import Error

OPERATIONS = ("all_reduce", "reduce_scatter", "all_gather", "broadcast", "all_to_all")
_REDUCERS: dict[str, Any] = {"sum": np.add, "min": np.minimum, "max": np.maximum, "product": np.multiply}
# As float32, this fills more than two staging chunks.
_LARGE = 2_300_001


@dataclass(frozen=True)
class Case:
    x: np.ndarray
    expected: np.ndarray
    options: dict[str, Any] = field(default_factory=dict)


def noise(rank: int, size: int) -> np.ndarray:
    return np.random.default_rng([rank, size]).integers(0, 256, size, np.uint8)


def compare(found: np.ndarray, expected: np.ndarray) -> None:
    described = f"{expected.dtype}{list(expected.shape)}"
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        raise Error(f"the result is {found.dtype}{list(found.shape)}, and not {described}")
    if found.tobytes() != expected.tobytes():
        wrong = np.flatnonzero(
            np.frombuffer(found.tobytes(), "u1") != np.frombuffer(expected.tobytes(), "u1")
        )
        raise Error(f"{len(wrong)} bytes of {described} are wrong, from byte {wrong[0]} on")


def cases(operation: str, rank: int, size: int) -> Iterator[Case]:
    """All numbers are small and whole, so that the order of the ranks changes no bit."""

    def numbers(dtype: str, rows: int, of: int) -> np.ndarray:
        return np.array(noise(of, 3 * rows) % 8, dtype).reshape(rows, 3)

    def reduced(dtype: str, rows: int, op: str) -> Case:
        inputs = [numbers(dtype, rows, of) for of in range(size)]
        return Case(inputs[rank], _REDUCERS[op].reduce(inputs, dtype=dtype), {"op": op})

    if operation == "all_reduce":
        yield from (reduced("float32", rows, "sum") for rows in (1, _LARGE // 3))
        yield from (reduced(dtype, 1001, "sum") for dtype in ("float16", "float64", "int16", "complex64"))
        yield from (reduced(dtype, 1001, op) for dtype in ("int32", "uint8", "int64") for op in _REDUCERS)
        # Dividing by any other number of ranks rounds.
        if size & (size - 1) == 0:
            total = reduced("float32", 1001, "sum")
            yield Case(total.x, total.expected / np.float32(size), {"op": "average"})
        return
    for rows in (size, 50_000 * size):
        if operation == "reduce_scatter":
            for total in (reduced("float32", rows + extra, "sum") for extra in (0, 1)):
                yield Case(total.x, np.array_split(total.expected, size)[rank], total.options)
        elif operation == "all_gather":
            for inputs in ([numbers("int32", rows + step * of, of) for of in range(size)] for step in (0, 1)):
                yield Case(inputs[rank], np.concatenate(inputs))
        elif operation == "broadcast":
            yield Case(numbers("float64", rows, rank), numbers("float64", rows, size - 1), {"root": size - 1})
        else:
            splits = [[(of + to) % 3 * rows // size for to in range(size)] for of in range(size)]
            inputs = [numbers("float32", sum(splits[of]), of) for of in range(size)]
            blocks = [np.split(x, np.cumsum(own))[rank] for x, own in zip(inputs, splits, strict=True)]
            yield Case(inputs[rank], np.concatenate(blocks), {"splits": splits[rank]})
