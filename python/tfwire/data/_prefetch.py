from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfwire import _private, _shim
from tfwire.data._copy import CopyDataset


def prefetch_to_device(device: Any, buffer_size: int | None = None) -> Callable[[Any], Any]:
    """For `Dataset.apply`: copies elements to `device` ahead of the step, on a thread of its own.

    Like TensorFlow's own, it is the last step of a pipeline. Beyond that it stages tensors for a GPU in
    pinned memory, reaches the devices of other tasks, and on a CPU has an iterator that can be saved.

    Args:
        device: a name such as "/gpu:0" or "/job:worker/task:1/cpu:0", or a device that has one.
        buffer_size: how many elements to keep there. By default it is tuned.
    """
    name = device.to_string() if isinstance(device, tf.DeviceSpec) else getattr(device, "name", device)
    tf.DeviceSpec.from_string(name)

    def apply(dataset: Any) -> Any:
        with tf.device(name):
            # The op's device has the job and the task that enclosing scopes add to the name.
            target = tf.DeviceSpec.from_string(tf.identity(0.0).device)
        source = _host(tf.DeviceSpec.from_string(_private.variant_of(dataset).device))
        # In a graph, a pipeline that names no task goes to the target's.
        is_remote = None not in (source.job, target.job) and _task(source) != _task(target)
        is_cpu = target.device_type in ("CPU", None)
        if is_cpu or is_remote:
            here = target if is_cpu else _host(target)
            dataset, source = CopyDataset(dataset, source.to_string(), here.to_string(), is_remote), here
        if not is_cpu:
            with tf.device(source):
                copy = tf.data.experimental.copy_to_device(target.to_string(), source.to_string())
                # A Vector Engine's DMA has its own staging buffer, and gains nothing from pinning.
                dataset = copy(dataset if target.device_type == "VE" else _pinned(dataset))
        dataset = dataset.prefetch(buffer_size)
        return _Remote(dataset) if is_remote else dataset

    return apply


@_private.overrides("_inputs")
class _Remote(tf.data.Dataset):  # type: ignore[misc]
    """Waits until its iterator is ready.

    Otherwise a `tf.function` could run before the eager op that initializes the iterator.
    """

    def __init__(self, dataset: Any) -> None:
        self._input = dataset
        super().__init__(_private.variant_of(dataset))

    def __iter__(self) -> Any:
        iterator = super().__iter__()
        iterator.__class__ = _private.RemoteIterator
        if tf.executing_eagerly():
            _private.wait_for_eager_ops()
        return iterator

    def options(self) -> Any:
        """TensorFlow would fetch the dataset itself to read them."""
        return _private.local_options(self)

    @property
    def element_spec(self) -> Any:
        return self._input.element_spec

    def _inputs(self) -> list[Any]:
        return [self._input]


def _host(device: Any) -> Any:
    return device.replace(device_type="CPU", device_index=0)


def _task(device: Any) -> tuple[str, int, int]:
    return device.job, device.replica or 0, device.task or 0


def _pinned(dataset: Any) -> Any:
    def pin(tensor: Any) -> Any:
        return _shim.load().tfwire_pin(tensor) if isinstance(tensor, tf.Tensor) else tensor

    def pin_all(*arguments: Any) -> Any:
        # `map` spreads a plain tuple over the arguments.
        element = arguments if type(dataset.element_spec) is tuple else arguments[0]
        return tf.nest.map_structure(pin, element)

    return dataset.map(pin_all)
