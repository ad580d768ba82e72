"""`tfwire.compat.horovod` with the arguments of Horovod's Keras modules, and ops that give values."""

from typing import Any, TypeVar

import tensorflow as tf

from tfwire.collectives import Average, Compression, ProcessSet, Reduction, _models, global_process_set
from tfwire.collectives._kernel import Tensor
from tfwire.collectives._ops import Compressor
from tfwire.compat import horovod
from tfwire.compat.horovod._ops import sum_or_average

T = TypeVar("T")

__all__ = list(horovod.__all__)
# So that `callbacks` can be imported from it, as from a package.
__path__: list[str] = []


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(horovod, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def DistributedOptimizer(
    optimizer: T,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: Reduction = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    **options: Any,
) -> T:
    """Like the function in `tfwire.compat.horovod`, for `Average` and `Sum`."""
    first = (
        compression,
        sparse_as_dense,
        backward_passes_per_step,
        sum_or_average(op),
        gradient_predivide_factor,
    )
    last = (average_aggregated_gradients, num_groups, groups, process_set, scale_local_gradients)
    return horovod.DistributedOptimizer(optimizer, name, False, "", "", *first, *last, **options)


def PartialDistributedOptimizer(
    optimizer: T,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: Reduction = Average,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
    **options: Any,
) -> T:
    """A `DistributedOptimizer` for a model whose `local_layers` are not shared between the ranks."""
    options |= {"groups": groups, "process_set": process_set, "scale_local_gradients": scale_local_gradients}
    shared = (compression, sparse_as_dense, gradient_predivide_factor, op)
    distributed: Any = DistributedOptimizer(optimizer, name, "", "", *shared, **options)
    for variable in _models.variables_of_layers(local_layers):
        distributed.register_local_var(variable)
    result: T = distributed
    return result


def allreduce(
    value: Tensor,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: Reduction | None = None,
    compression: Compressor = Compression.none,
) -> Tensor:
    """Reduces a value over the ranks."""
    options = (compression, op, prescale_factor, postscale_factor, name)
    return _evaluated(horovod.allreduce(value, average, "", "", *options))


def allgather(value: Tensor, name: str | None = None) -> Tensor:
    """Concatenates the ranks' values along the first dimension."""
    return _evaluated(horovod.allgather(value, name))


def broadcast(value: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    """The value of `root_rank`."""
    return _evaluated(horovod.broadcast(value, root_rank, name))


def reducescatter(value: Tensor, name: str | None = None, op: Reduction = Average) -> Tensor:
    """Reduces a value over the ranks, and returns this rank's block of its rows."""
    return _evaluated(horovod.reducescatter(value, op=op, name=name))


def broadcast_global_variables(root_rank: int) -> None:
    """Broadcasts all the variables of tf-keras's graph, now."""
    _evaluated(horovod.broadcast_global_variables(root_rank))


def _evaluated(result: Any) -> Any:
    return result if tf.compat.v1.executing_eagerly_outside_functions() else _models.read([result])[0]
