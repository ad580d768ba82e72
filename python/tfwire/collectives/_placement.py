"""Whether a collective runs on a GPU. The ranks need not agree on that."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf


@functools.cache
def _is_built_for_cuda() -> bool:
    """Another vendor's "GPU" has memory that tfwire cannot move."""
    return bool(tf.test.is_built_with_cuda())


def is_on_gpu(operation: str, tensors: Sequence[Any]) -> bool:
    """Whether an eager collective on these tensors runs on a GPU."""
    return _may_use_gpu(operation) and any("GPU" in tensor.backing_device for tensor in tensors)


def scope(operation: str, tensors: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """The device scope for a collective in a graph. Without one, TensorFlow would put it on a GPU."""

    def is_worth_it(tensor: Any) -> bool:
        # Integers are mostly counts and flags, which the host makes and needs.
        is_inexact = tensor.dtype.is_floating or tensor.dtype.is_complex
        return "GPU" in tensor.device or (is_inexact and "CPU" not in tensor.device)

    if _may_use_gpu(operation) and any(map(is_worth_it, tensors)):
        return contextlib.nullcontext()
    on_host: contextlib.AbstractContextManager[Any] = tf.device("CPU:0")
    return on_host


def _may_use_gpu(operation: str) -> bool:
    return _is_built_for_cuda() and operation not in ("barrier", "join")
