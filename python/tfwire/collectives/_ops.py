"""The collectives on tensors."""

import enum
from collections.abc import Sequence
from typing import Any, Protocol

import tensorflow as tf

from tfwire.collectives import _kernel
from tfwire.collectives._kernel import Tensor
from tfwire.collectives._world import ProcessSet, global_process_set


class Reduction(enum.Enum):
    """How the ranks' elements are combined. Its members are also `hvd.Sum`, `hvd.Average` and so on."""

    Sum = "sum"
    Average = "average"
    Min = "min"
    Max = "max"
    Product = "product"


Sum, Average, Min, Max, Product = Reduction


class _Adasum:
    """Horovod's adaptive summation, which tfwire does not have. Using it raises NotImplementedError."""

    def __repr__(self) -> str:
        return "Adasum"


Adasum: Any = _Adasum()


def as_reduction(op: Any) -> Reduction:
    if op is Adasum:
        raise NotImplementedError("tfwire has no Adasum: use op=hvd.Average, and scale the learning rate")
    try:
        return Reduction(op)
    except ValueError:
        choices = ", ".join(f"hvd.{it.name}" for it in Reduction)
        raise ValueError(f"op is {op!r}, but must be one of {choices}") from None


class Compressor(Protocol):
    """Makes a tensor smaller before it is sent, and restores it afterwards."""

    def compress(self, tensor: Tensor) -> tuple[Tensor, Any]: ...
    def decompress(self, tensor: Tensor, context: Any) -> Tensor: ...


class _Narrowing:
    """A value for `compression=`: it sends wider floats as its dtype, or unchanged if that is None."""

    def __init__(self, dtype: Any) -> None:
        self._dtype = dtype

    def compress(self, tensor: Tensor) -> tuple[Tensor, Any]:
        is_wider = self._dtype is not None and tensor.dtype.is_floating and tensor.dtype.size > 2
        return (tf.cast(tensor, self._dtype), tensor.dtype) if is_wider else (tensor, None)

    def decompress(self, tensor: Tensor, context: Any) -> Tensor:
        return tensor if context is None else tf.cast(tensor, context)


class Compression:
    """The values for `compression=`. Floats are sent and reduced unchanged, as float16 or as bfloat16."""

    none: Compressor = _Narrowing(None)
    fp16: Compressor = _Narrowing(tf.float16)
    bf16: Compressor = _Narrowing(tf.bfloat16)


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
    """Reduces a tensor over the ranks, by `op`, which is `Average` by default.

    `IndexedSlices` are gathered, and stay sparse. The two factors multiply the tensor before and after the
    reduction. `average` is the older way to choose between Average and Sum. The devices are ignored.
    """
    options = (average, "", "", compression, op, prescale_factor, postscale_factor, name, process_set)
    return grouped_allreduce([tensor], *options, ignore_name_scope)[0]


def grouped_allreduce(
    tensors: Sequence[Tensor],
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
) -> list[Tensor]:
    """As `allreduce`, for several tensors of any types at once.

    Each result is bit for bit what `allreduce` gives.
    """
    if average is not None and op is not None:
        raise ValueError("give op or average, and not both")
    op = as_reduction(op or (Average if average is None or average else Sum))
    where: dict[str, Any] = {"ranks": process_set._ranks, "ignore_name_scope": ignore_name_scope}
    factors = (prescale_factor, postscale_factor)
    results, dense = list(tensors), []
    for index, tensor in enumerate(results):
        if isinstance(tensor, tf.IndexedSlices):
            results[index] = reduce_slices(tensor, op, factors, name=name and f"{name}/{index}", **where)
        else:
            dense.append(index)
    totals = reduce("allreduce", [results[it] for it in dense], op, compression, factors, name=name, **where)
    for index, total in zip(dense, totals, strict=True):
        results[index] = total
    return results


def reduce(
    operation: str,
    tensors: Sequence[Tensor],
    op: Reduction,
    compression: Compressor,
    factors: tuple[float, float],
    **where: Any,
) -> list[Tensor]:
    if not len(tensors):
        return []
    packed = [compression.compress(_scaled(_kernel.as_tensor(it), factors[0])) for it in tensors]
    totals, _ = _kernel.run(operation, [tensor for tensor, _ in packed], reduction=op.value, **where)
    pairs = zip(totals, packed, strict=True)
    return [_scaled(compression.decompress(total, context), factors[1]) for total, (_, context) in pairs]


def reduce_slices(slices: Any, op: Reduction, factors: tuple[float, float], **where: Any) -> Any:
    if op not in (Sum, Average):
        raise NotImplementedError(f"IndexedSlices have a Sum and an Average, but no {op.name}")
    _kernel.refuse_xla("all-reduce of IndexedSlices, whose lengths may differ")
    values, indices = slices.values, slices.indices
    # Integers are rounded after their rows have been added up, as in a dense tensor.
    is_rounded = values.dtype.is_integer
    if is_rounded and factors[0] != 1:
        values, indices = _distinct_rows(values, indices)
    (values, indices), counts = _kernel.run("allgather", [_scaled(values, factors[0]), indices], **where)
    if is_rounded and (op is Average or factors[1] != 1):
        values, indices = _distinct_rows(values, indices)
    if op is Average:
        values = _divided(values, tf.size(counts))
    return tf.IndexedSlices(_scaled(values, factors[1]), indices, slices.dense_shape)


def _distinct_rows(integers: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    indices, places = tf.unique(indices)
    sums = tf.math.unsorted_segment_sum(tf.cast(integers, tf.int64), places, tf.size(indices))
    return tf.cast(sums, integers.dtype), indices


def _divided(tensor: Tensor, divisor: Tensor) -> Tensor:
    if not tensor.dtype.is_integer:
        wide = _widened(tensor)
        return tf.cast(wide / tf.cast(divisor, wide.dtype), tensor.dtype)
    wide_type = tf.uint64 if tensor.dtype == tf.uint64 else tf.int64
    return tf.cast(tf.truncatediv(tf.cast(tensor, wide_type), tf.cast(divisor, wide_type)), tensor.dtype)


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return tensor
    wide = tf.cast(tensor, tf.float64) if tensor.dtype.is_integer else _widened(tensor)
    return tf.cast(wide * factor, tensor.dtype)


def _widened(tensor: Tensor) -> Tensor:
    """Half precision would round a factor, perhaps to zero."""
    return tf.cast(tensor, tf.float32) if tensor.dtype.size == 2 else tensor


def allgather(
    tensor: Tensor,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Concatenates the ranks' tensors along the first dimension, in which they may differ."""
    return grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]


def grouped_allgather(
    tensors: Sequence[Tensor],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """As `allgather`, for several tensors at once."""
    where: dict[str, Any] = {"ranks": process_set._ranks, "ignore_name_scope": ignore_name_scope}
    return _kernel.run("allgather", tensors, name=name, **where)[0] if len(tensors) else []


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """The tensor of `root_rank`, which is a rank of the job. All ranks give the same type and shape."""
    return grouped_broadcast(
        [tensor], root_rank, process_set, name=name, ignore_name_scope=ignore_name_scope
    )[0]


def grouped_broadcast(
    tensors: Sequence[Tensor], root: int, process_set: ProcessSet, **naming: Any
) -> list[Tensor]:
    if ranks := process_set._ranks:
        if int(root) not in ranks:
            raise ValueError(f"the root, rank {root}, is not in {process_set}")
        root = ranks.index(int(root))
    return _kernel.run("broadcast", tensors, ranks=ranks, arguments=root, **naming)[0]


def alltoall(
    tensor: Tensor,
    splits: Tensor = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends a block of rows to each rank, and concatenates the blocks that the ranks send to this one.

    `splits` says how many rows go to each rank. Without it the blocks are equal. With it, the result is a
    pair: the tensor, and how many rows came from each rank.
    """
    where: dict[str, Any] = {"ranks": process_set._ranks, "ignore_name_scope": ignore_name_scope}
    if splits is not None:
        _kernel.refuse_xla("alltoall with splits, whose result has no fixed shape")
    arguments = () if splits is None else splits
    (result,), counts = _kernel.run("alltoall", [tensor], arguments=arguments, name=name, **where)
    if splits is None:
        return result
    # The counts are in host memory, wherever the op runs.
    with tf.device("CPU:0"):
        return result, tf.cast(counts, tf.int32)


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
    """As `allreduce`, but each rank gets one block of the result's rows.

    If the rows do not divide evenly, the first ranks get one more.
    """
    options = (compression, op, process_set, prescale_factor, postscale_factor)
    return grouped_reducescatter([tensor], "", *options, name=name, ignore_name_scope=ignore_name_scope)[0]


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    device_dense: str = "",
    compression: Compressor = Compression.none,
    op: Reduction = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    name: str | None = None,
    ignore_name_scope: bool = False,
) -> list[Tensor]:
    """As `reducescatter`, for several tensors at once."""
    where: dict[str, Any] = {"ranks": process_set._ranks, "ignore_name_scope": ignore_name_scope}
    factors = (prescale_factor, postscale_factor)
    return reduce("reducescatter", tensors, as_reduction(op), compression, factors, name=name, **where)


def barrier(process_set: ProcessSet = global_process_set, name: str | None = None) -> Any:
    """Waits for the other ranks. For a session it returns its op."""
    _, counts = _kernel.run("barrier", [tf.zeros([0])], ranks=process_set._ranks, name=name)
    return None if tf.compat.v1.executing_eagerly_outside_functions() else counts.op


def join() -> Tensor:
    """Call it when this rank has run out of data. It waits until all ranks have, and returns the last rank.

    Meanwhile the others' collectives go on without this rank. An Average still divides by `size()`.
    """
    return join_and_count()[0]


def join_and_count(process_set: ProcessSet = global_process_set) -> tuple[Tensor, Tensor]:
    """The last rank to join, and how many collectives each rank has missed."""
    (last,), missed = _kernel.run("join", [tf.constant(0)], ranks=process_set._ranks)
    return last, tf.convert_to_tensor(missed, tf.int64)
