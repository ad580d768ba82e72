"""The interface of tensorflow/networking's mpi_collectives, for graphs, on tfwire's collectives.

It needs no MPI. Ranks are found as by `tfwire.collectives.init`, and ops are matched by their nodes' names.
"""

from typing import Any

import tensorflow as tf

from tfwire import _shim
from tfwire.collectives import _kernel
from tfwire.collectives._kernel import Tensor

__all__ = ["DistributedOptimizer", "Session", "allgather", "allreduce", "init", "local_rank", "rank", "size"]


def init(name: str | None = None) -> Any:
    """An op that waits for the other ranks. Until it has run, all others raise FailedPreconditionError."""
    return _shim.load().tfwire_init(name=name or "MPIInit")


def size(name: str | None = None) -> Tensor:
    """The number of ranks, as an int32 tensor."""
    return _shim.load().tfwire_place(name=name or "MPISize").size


def rank(name: str | None = None) -> Tensor:
    """This process's rank, as an int32 tensor."""
    return _shim.load().tfwire_place(name=name or "MPIRank").rank


def local_rank(name: str | None = None) -> Tensor:
    """This process's rank on its host, as an int32 tensor."""
    return _shim.load().tfwire_place(name=name or "MPILocalRank").local_rank


def _allreduce(tensor: Tensor, name: str | None = None) -> Tensor:
    return _kernel.run("allreduce", [tensor], reduction="sum", node=name or "MPIAllreduce")[0][0]


def allgather(tensor: Tensor, name: str | None = None) -> Tensor:
    """Concatenates the ranks' tensors along the first dimension, in which they may differ."""
    return _kernel.run("allgather", [tensor], node=name or "allgather")[0][0]


def allreduce(tensor: Tensor, average: bool = True) -> Tensor:
    """The average of the ranks' tensors, rounded down for integers, or their sum."""

    def finish(total: Tensor) -> Tensor:
        return tf.compat.v1.div(total, tf.cast(size(), total.dtype)) if average else total

    if isinstance(tensor, tf.IndexedSlices):
        return tf.IndexedSlices(
            finish(allgather(tensor.values)), allgather(tensor.indices), tensor.dense_shape
        )
    return finish(_allreduce(tensor))


class DistributedOptimizer(tf.compat.v1.train.Optimizer):  # type: ignore[misc]
    """Wraps an optimizer, and averages the gradients that it computes."""

    def __init__(self, optimizer: Any, name: str | None = None, use_locking: bool = False) -> None:
        super().__init__(use_locking, name or f"Distributed{type(optimizer).__name__}")
        self._optimizer = optimizer

    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[tuple[Tensor, Any]]:
        pairs = self._optimizer.compute_gradients(*args, **kwargs)
        return [(None if gradient is None else allreduce(gradient), variable) for gradient, variable in pairs]

    def apply_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.apply_gradients(*args, **kwargs)

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.get_slot(*args, **kwargs)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()


class Session(tf.compat.v1.Session):  # type: ignore[misc]
    """A session that runs `init()` when it is made."""

    def __init__(self, target: str = "", graph: Any = None, config: Any = None) -> None:
        super().__init__(target, graph, config)
        # In a graph of its own, because the caller's may be finalized.
        with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
            session.run(init())
