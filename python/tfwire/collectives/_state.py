"""Passing variables and Python objects between the ranks."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tfwire import _private
from tfwire.collectives import _identity, _kernel, _ops
from tfwire.collectives._kernel import Tensor
from tfwire.collectives._shards import is_sharded
from tfwire.collectives._world import ProcessSet, global_process_set, rank

T = TypeVar("T")


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """Gives the variables the values that they have at `root_rank`. For a session it returns its op.

    It leaves out the tables of `tfwire.embedding`, of which each rank has its own rows.
    """
    assigned = _assign_broadcast([it for it in variables if not is_sharded(it)], root_rank, process_set)
    return None if tf.compat.v1.executing_eagerly_outside_functions() else tf.group(assigned)


def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """As `broadcast_variables`, and returns the variables' new values."""
    variables = list(variables)
    assigned = _assign_broadcast([it for it in variables if not is_sharded(it)], root_rank, process_set, name)
    with tf.control_dependencies([it for it in assigned if tf.is_tensor(it)]):
        return [tf.identity(it) for it in variables]


def _assign_broadcast(
    variables: Sequence[Any], root: int, process_set: ProcessSet, name: str | None = None
) -> list[Any]:
    if not variables:
        return []
    values = _ops.grouped_broadcast(variables, root, process_set, name=name)
    if tf.executing_eagerly() and process_set is global_process_set:
        # A broadcast says which variables are replicas of each other, whatever each rank calls them.
        names = _identity.distinct_names(variables) if rank() == root else []
        _identity.adopt(variables, broadcast_object(names, int(root), name="names of the variables"))
    return [variable.assign(value) for variable, value in zip(variables, values, strict=True)]


def broadcast_global_variables(root_rank: int) -> Any:
    """An op that broadcasts all the variables of a TensorFlow 1 graph."""
    if tf.executing_eagerly():
        raise RuntimeError("there are no global variables in eager mode: use broadcast_variables")
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):  # type: ignore[misc]
    """Runs `broadcast_global_variables` when a monitored session starts. The device is ignored."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank = root_rank

    def begin(self) -> None:
        self._broadcast = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self._broadcast)


def broadcast_object(
    obj: T,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> T:
    """The object of `root_rank`, by pickle. It runs at once, in graph mode too, and needs no session."""
    if root_rank not in process_set.ranks:
        raise ValueError(f"the root, rank {root_rank}, is not among the ranks {process_set.ranks}")
    # It uses an all-gather, which unlike a broadcast needs no earlier round for the length.
    found = _gather_pickles(obj if rank() == root_rank else _NOTHING, name, process_set)
    senders = [sender for sender, it in zip(process_set.ranks, found, strict=True) if len(it)]
    if senders != [root_rank]:
        raise ValueError(
            f"the root of broadcast_object is rank {root_rank} here, but ranks {senders} gave one"
        )
    result: T = _unpickle(found[process_set.ranks.index(root_rank)])
    return result


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[T], T]:
    """A function that does `broadcast_object` with these arguments."""
    return lambda obj: broadcast_object(obj, root_rank, session, name, process_set)


def allgather_object(
    obj: T, session: Any = None, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[T]:
    """The objects of all ranks, in order, as in `broadcast_object`.

    A rank that is waiting in `join` contributes no object.
    """
    return [_unpickle(it) for it in _gather_pickles(obj, name, process_set) if len(it)]


def gather_by_rank(obj: T, name: str, process_set: ProcessSet = global_process_set) -> dict[int, T]:
    return dict(allgather_object((rank(), obj), name=name, process_set=process_set))


_NOTHING = object()


class _Unpicklable(str):
    """Sent in an object's place, so that every rank gets the error and none waits."""


def _gather_pickles(obj: object, name: str | None, process_set: ProcessSet) -> list[Any]:
    try:
        pickled = b"" if obj is _NOTHING else pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    except Exception as cause:
        pickled = pickle.dumps(_Unpicklable(f"rank {rank()} cannot pickle its object: {cause}"))
    with _private.eagerly():
        own = np.frombuffer(pickled, np.uint8)
        (gathered,), counts = _kernel.run("allgather", [own], ranks=process_set._ranks, name=name)
        return list(np.split(gathered.numpy(), np.cumsum(counts)[:-1]))


def _unpickle(pickled: Any) -> Any:
    obj = pickle.loads(pickled.data)
    if isinstance(obj, _Unpicklable):
        raise pickle.PicklingError(obj)
    return obj
