"""Collectives on eager tensors. Those in host memory bypass TensorFlow's executor, to save its overhead."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfwire import _extension, _interrupts, _job, _library, _private, _shim
from tfwire.collectives import _placement

Tensor: TypeAlias = Any

# What the extension calls a collective without a name.
_UNNAMED = "(unnamed)"


def run(
    operation: str,
    tensors: Sequence[Tensor],
    ranks: Sequence[int],
    reduction: str,
    arguments: Tensor,
    name: str | None,
    labels: Sequence[str],
) -> tuple[list[Tensor], Tensor]:
    """Does what the op TfwireCollective would."""
    integers = [] if isinstance(arguments, tuple) and not arguments else _integers(arguments)
    if _placement.is_on_gpu(operation, tensors):
        attributes = {
            "operation": operation,
            "reduction": reduction,
            "ranks": list(ranks),
            "labels": list(labels),
        }
        return _run_on_gpu(tensors, integers, key=name or _UNNAMED, **attributes)
    inputs = [(_memory(tensor), tensor.dtype.name) for tensor in tensors]
    key = tf.compat.as_str(name) if name else None
    outcomes = group(ranks).run((operation, reduction, integers), (key, labels), inputs, None)
    results = [
        _private.from_dlpack(it.dlpack(dtype)) for it, (_, dtype) in zip(outcomes, inputs, strict=True)
    ]
    counts = outcomes[-1].counts if outcomes else []
    if not _private.is_recording_gradients():
        return results, counts
    recorded: tuple[Any, ...] = ("key", tf.compat.as_bytes(key or _UNNAMED), "is_keyed_by_depth", False)
    recorded += ("operation", operation.encode(), "reduction", reduction.encode(), "ranks", list(ranks))
    outputs = [*results, tf.convert_to_tensor(counts, tf.int64)]
    _private.record_gradient("TfwireCollective", [*tensors, tf.cast(arguments, tf.int64)], recorded, outputs)
    return results, outputs[-1]


def group(ranks: Sequence[int]) -> _extension.Group:
    _library.load()
    return _extension.Group(ranks, _error, _error)


def _run_on_gpu(
    tensors: Sequence[Tensor], integers: list[int], **attributes: Any
) -> tuple[list[Tensor], Tensor]:
    """Runs the op, because only its kernel has TensorFlow's stream and allocator."""
    _interrupts.watch()
    with tf.device("CPU:0"):
        arguments = tf.constant(integers, tf.int64)
    with tf.device(next(it.backing_device for it in tensors if "GPU" in it.backing_device)):
        results, counts = _shim.load().tfwire_collective(tensors, arguments, is_blocking=True, **attributes)
    return list(results), counts


def _integers(arguments: Tensor) -> list[int]:
    if type(arguments) is int and 0 <= arguments < 1 << 31:
        return [arguments]
    with tf.device("CPU:0"):
        return list(tf.cast(arguments, tf.int64).numpy().ravel().tolist())


def _memory(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == tf.string or not tensor.dtype.is_numpy_compatible:
        raise _error(tf.errors.INVALID_ARGUMENT, f"collectives do not carry {tensor.dtype.name}")
    return np.asarray(_private.host_memory(tensor))


def _error(status: int, message: str) -> Exception:
    lost = _job.lost_ranks()
    payloads = {_job.LOST_RANKS_PAYLOAD: " ".join(map(str, lost)).encode()} if lost else {}
    error: Exception = tf.compat.v1.errors.exception_type_from_error_code(status)(
        None, None, f"tfwire: {message}", payloads
    )
    return error
