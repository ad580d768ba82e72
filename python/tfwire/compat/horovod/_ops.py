"""The ops whose gradients, arguments or errors differ in Horovod."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tfwire import collectives
from tfwire.collectives import Average, Compression, ProcessSet, Reduction, Sum, global_process_set
from tfwire.collectives._kernel import Tensor, place_in
from tfwire.collectives._ops import Compressor, as_reduction


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    op: Reduction | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Tensor:
    """Like the function in `tfwire.collectives`, but `IndexedSlices` take no factors."""
    options = (average, "", "", compression, op, prescale_factor, postscale_factor, process_set)
    return grouped_allreduce([tensor], *options, ignore_name_scope, name)[0]


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    op: Reduction | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Tensor]:
    """As `allreduce`, for several tensors at once."""
    factors = (prescale_factor, postscale_factor)
    if factors != (1, 1) and any(isinstance(it, tf.IndexedSlices) for it in tensors):
        raise NotImplementedError("IndexedSlices take no prescale_factor or postscale_factor")
    options = (average, "", "", compression, op, *factors, name, process_set, ignore_name_scope)
    return collectives.grouped_allreduce(tensors, *options)


def allgather(
    tensor: Tensor,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Like the function in `tfwire.collectives`, with the gradient of the mean of the ranks' losses."""
    return grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]


def grouped_allgather(
    tensors: Sequence[Tensor],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """As `allgather`, for several tensors at once."""
    inputs = [_with_gradient_scaled(it, process_set, -1) for it in tensors]
    return collectives.grouped_allgather(inputs, name, ignore_name_scope, process_set)


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Like the function in `tfwire.collectives`, with the gradient of the mean of the ranks' losses."""
    tensor = _with_gradient_scaled(tensor, process_set, -1)
    return collectives.broadcast(tensor, root_rank, name, ignore_name_scope, process_set)


def reducescatter(
    tensor: Tensor,
    device_dense: str = "",
    compression: Compressor = Compression.none,
    op: Reduction = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """As in `tfwire.collectives`, for `Sum` and `Average`, with the gradient times `size()`."""
    options = (compression, sum_or_average(op), name, process_set, ignore_name_scope)
    tensor = _with_gradient_scaled(tensor, process_set, 1)
    return collectives.reducescatter(tensor, "", *options, prescale_factor, postscale_factor)


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    device_dense: str = "",
    compression: Compressor = Compression.none,
    op: Reduction = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """As `reducescatter`, for several tensors at once."""
    options = (compression, sum_or_average(op), process_set, prescale_factor, postscale_factor)
    inputs = [_with_gradient_scaled(it, process_set, 1) for it in tensors]
    return collectives.grouped_reducescatter(inputs, "", *options)


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Like the function in `tfwire.collectives`, but no two sets may have the same ranks."""
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    if added.process_set_id is not None or added.ranks == global_process_set.ranks:
        raise ValueError(f"{added} is a duplicate process set")
    return collectives.add_process_set(added)


def sum_or_average(op: Reduction) -> Reduction:
    if as_reduction(op) not in (Sum, Average):
        raise ValueError(f"op must be Average or Sum, and not {as_reduction(op).name}")
    return op


def _with_gradient_scaled(tensor: Tensor, process_set: ProcessSet, power: int) -> Tensor:
    """The same value, whose gradient is multiplied by this power of the number of ranks."""
    tensor = tf.convert_to_tensor(tensor)
    if not (tensor.dtype.is_floating or tensor.dtype.is_complex):
        return tensor

    def gradient(upstream: Any) -> Tensor:
        size = tf.cast(place_in(process_set._ranks)[1], tensor.dtype)
        return tf.convert_to_tensor(upstream) * size if power > 0 else tf.convert_to_tensor(upstream) / size

    return tf.custom_gradient(lambda x: (tf.identity(x), gradient))(tensor)
