"""Eager tensors and the eager context."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, execute
from tensorflow.python.framework.ops import EagerTensor

wait_for_eager_ops = context.async_wait
is_recording_gradients = execute.must_record_gradient
record_gradient = execute.record_gradient


def is_eager_tensor(value: Any) -> bool:
    return type(value) is EagerTensor


def host_memory(tensor: Any) -> Any:
    """An eager tensor's value, which is not copied if it is in host memory."""
    return tensor._numpy()


def from_dlpack(capsule: object) -> Any:
    eager = context.context()
    eager.ensure_initialized()
    return pywrap_tfe.TFE_FromDlpackCapsule(capsule, eager._handle)


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Has ops run at once, in graph mode too."""
    with tf.init_scope(), context.eager_mode():
        yield


@contextlib.contextmanager
def adding_a_device() -> Iterator[None]:
    """Keeps other threads from making the eager context meanwhile, and then has it list the devices again."""
    eager = context.context()
    with eager._initialize_lock:
        yield
        # TensorFlow's Python layer caches the devices. Rebuilding that cache would undo what the user has
        # hidden or configured, so those settings are carried over.
        if eager._physical_devices is not None:
            hidden = set(eager._physical_devices) - set(eager._visible_device_list)
            growth, imported = eager._memory_growth_map, eager._config
            eager._config = None  # Importing it again would try to change devices that are in use.
            eager.reinitialize_physical_devices()
            eager._config = imported
            eager._visible_device_list = [it for it in eager._visible_device_list if it not in hidden]
            eager._memory_growth_map |= growth
        if eager._initialized:
            eager._initialize_logical_devices()
            # Ops that asked for the device before it was there were placed on the CPU.
            eager.clear_kernel_cache()
