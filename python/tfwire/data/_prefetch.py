from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfwire import _shim

_HANDLE = tf.TensorSpec([], tf.string)


def prefetch_to_device(device: Any, buffer_size: int | None = None) -> Callable[[Any], Any]:
    """For `Dataset.apply`: copies elements to `device` ahead of the step, on a thread of its own.

    It is TensorFlow's own, and like that the last step of a pipeline. Towards an accelerator it also stages
    each tensor in pinned memory, and towards a CPU, here or in another task, its iterator can be saved.

    Args:
        device: a name such as "/gpu:0" or "/job:worker/task:1/cpu:0", or a device that has one.
        buffer_size: how many elements to keep there. By default it is tuned.
    """
    name = device.to_string() if isinstance(device, tf.DeviceSpec) else getattr(device, "name", device)
    is_cpu = tf.DeviceSpec.from_string(name).device_type in ("CPU", None)

    def apply(dataset: Any) -> Any:
        copy = tf.data.experimental.copy_to_device(name)
        copied = _Saveable(copy(dataset), name) if is_cpu else copy(_pinned(dataset))
        return copied.prefetch(buffer_size)

    return apply


def _pinned(dataset: Any) -> Any:
    def pin(tensor: Any) -> Any:
        return _shim.load().tfwire_pin(tensor) if isinstance(tensor, tf.Tensor) else tensor

    def pin_all(*element: Any) -> Any:
        pinned = tf.nest.map_structure(pin, element)
        if not isinstance(dataset.element_spec, tuple) or hasattr(dataset.element_spec, "_fields"):
            return pinned[0]
        return pinned

    return dataset.map(pin_all)


class _Saveable(tf.data.Dataset):  # type: ignore[misc]
    """TensorFlow's copy to a device, with functions that save and restore the iterator that it reads."""

    def __init__(self, copy: Any, device: str) -> None:
        self._copy = copy

        def source(handle: Any) -> Any:
            return tf.raw_ops.IteratorFromStringHandleV2(string_handle=handle, **self._flat_structure)

        def save(handle: Any) -> Any:
            policy = copy.options().experimental_external_state_policy
            policy = (policy or tf.data.experimental.ExternalStatePolicy.FAIL).value
            state = tf.raw_ops.SerializeIterator(resource_handle=source(handle), external_state_policy=policy)
            return tf.io.serialize_tensor(state)

        def restore(handle: Any, state: Any) -> Any:
            state = tf.io.parse_tensor(state, tf.variant)
            tf.raw_ops.DeserializeIterator(resource_handle=source(handle), serialized=state)
            return tf.identity(handle)

        functions = [copy._init_func, copy._next_func, copy._finalize_func]
        functions += [self._at_source(save, _HANDLE), self._at_source(restore, _HANDLE, _HANDLE)]
        self._kept = functions
        with tf.device(device):
            variant = _shim.load().tfwire_copy_dataset(
                [tensor for function in functions for tensor in function.captured_inputs],
                functions=functions,
                captured_counts=[len(function.captured_inputs) for function in functions],
                **self._flat_structure,
            )
        super().__init__(variant)

    def _at_source(self, function: Callable[..., Any], *specs: Any) -> Any:
        there = tf.function(function, autograph=False).get_concrete_function(*specs)

        def call(*arguments: Any) -> Any:
            target = self._copy._source_device_string
            return tf.raw_ops.RemoteCall(target=target, args=list(arguments), Tout=[tf.string], f=there)

        here = tf.function(call, autograph=False).get_concrete_function(*specs)
        for concrete in (there, here):
            concrete.add_to_graph(tf.compat.v1.get_default_graph())
        return here

    @property
    def element_spec(self) -> Any:
        return self._copy.element_spec

    def _inputs(self) -> list[Any]:
        return [self._copy]
