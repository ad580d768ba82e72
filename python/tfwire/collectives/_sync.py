"""Finding out whether the ranks' variables are equal, by their hashes."""

import hashlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from tfwire.collectives import _identity, _kernel
from tfwire.collectives._models import is_own, read
from tfwire.collectives._state import gather_by_rank
from tfwire.collectives._world import ProcessSet, global_process_set

K = TypeVar("K", bound=Hashable)

_MOST_LISTED = 8


class Difference(NamedTuple):
    key: Any
    groups: list[list[int]]
    """The ranks that have each of the values."""

    def __str__(self) -> str:
        first, *others = self.groups
        return f"{listed(first)} and {listed(sorted(it for group in others for it in group))}"


def assert_in_sync(variables: Iterable[Any], process_set: ProcessSet = global_process_set) -> None:
    """Checks that the variables, or tensors, have the same bits at every rank, by one small collective.

    Local variables and embedding tables are skipped. In a `tf.function` it raises `UnknownError`.

    Raises:
        tf.errors.FailedPreconditionError: at every rank, naming the first that differs, and the ranks.
    """
    given = tf.nest.flatten(
        variables if tf.nest.is_nested(variables) or tf.is_tensor(variables) else [*variables]
    )
    named = [
        (_identity.quoted(_identity.path_of(it)) if _identity.is_variable(it) else f"tensor {index}", it)
        for index, it in enumerate(given)
        if not (_identity.is_variable(it) and is_own(it))
    ]

    def check(*values: Any) -> None:
        if found := differences(by_place(values), "assert_in_sync", process_set):
            difference = found[0]
            subject = "the number of variables" if difference.key == "count" else named[difference.key][0]
            raise out_of_sync(f"{subject} differs between {difference}")

    if tf.inside_function():
        _kernel.refuse_xla("assert_in_sync")
        tf.numpy_function(check, [tf.convert_to_tensor(it) for _, it in named], [])
    else:
        check(*read([it for _, it in named]))


def by_place(values: Sequence[Any]) -> dict[int | str, np.ndarray]:
    """The values by their index, after their number under the key "count"."""
    entries: dict[int | str, np.ndarray] = {"count": np.asarray(len(values))}
    entries.update(enumerate(map(np.asarray, values)))
    return entries


def differences(values: Mapping[K, np.ndarray], name: str, process_set: ProcessSet) -> list[Difference]:
    """The keys whose values differ between the ranks.

    Every rank gets the same list, in the first rank's order. A key that only one rank has does not count as
    different.
    """
    own = {key: _digest(value) for key, value in values.items()}
    if len(set(gather_by_rank(_combined(own.values()), name, process_set).values())) == 1:
        return []
    ranks_with: dict[K, dict[bytes, list[int]]] = {}
    for rank, digests in gather_by_rank(own, f"{name}: each hash", process_set).items():
        for key, digest in digests.items():
            ranks_with.setdefault(key, {}).setdefault(digest, []).append(rank)
    return [Difference(key, list(groups.values())) for key, groups in ranks_with.items() if len(groups) > 1]


def summary(values: Iterable[np.ndarray]) -> bytes:
    return _combined(map(_digest, values))


def out_of_sync(problem: str) -> Exception:
    error: Exception = tf.errors.FailedPreconditionError(None, None, f"tfwire: {problem}")
    return error


def listed(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    more = [f"{len(ranks) - _MOST_LISTED} more"] if len(ranks) > _MOST_LISTED else []
    return "ranks " + ", ".join([*map(str, ranks[:_MOST_LISTED]), *more])


def _combined(digests: Iterable[bytes]) -> bytes:
    return hashlib.sha256(b"".join(digests)).digest()[:16]


def _digest(value: np.ndarray) -> bytes:
    digest = hashlib.sha256(f"{value.dtype.name}{value.shape}".encode())
    digest.update(
        repr(value.tolist()).encode() if value.dtype.hasobject else value.ravel().view("uint8").data
    )
    return digest.digest()[:16]
