"""How `fit` iterates over epochs, and where it resumes from a backup."""

import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import tensorflow as tf
from tensorflow.python.data.util import structure
from tensorflow.python.distribute import input_lib

from tfwire._private.patching import Function, require, wrap


def epoch_iterator_class() -> Any:
    return sys.modules["keras.src.backend.tensorflow.trainer"].TFEpochIterator


def _data_handler_class() -> Any:
    """What tf-keras has in place of an epoch iterator."""
    return sys.modules["tf_keras.src.engine.data_adapter"].DataHandler


def wrap_epochs(
    package: ModuleType, on_create: Callable[[Any], None], first_step: Callable[[Any], int]
) -> None:
    """Tells `on_create` of each object that divides data into epochs, and has it skip to `first_step`.

    No data is read for the steps that are skipped.
    """
    is_keras3 = package.__name__ == "keras"
    kind = epoch_iterator_class() if is_keras3 else _data_handler_class()

    def create(original: Function, epochs: Any, /, *arguments: Any, **options: Any) -> None:
        original(epochs, *arguments, **options)
        on_create(epochs)

    def steps(original: Function, epochs: Any) -> Iterator[Any]:
        first = first_step(epochs)
        for step in original(epochs):
            if (step[1] if is_keras3 else step + epochs.step_increment) >= first:
                yield step

    wrap(kind, "__init__", create)
    wrap(kind, "_enumerate_iterator" if is_keras3 else "steps", steps)


def allow_unknown_length(is_allowed: Callable[[], bool]) -> None:
    """With `steps_per_execution`, tf-keras refuses a dataset of unknown length before it can be told one."""

    def validate(original: Function, epochs: Any) -> None:
        if not is_allowed():
            original(epochs)

    wrap(_data_handler_class(), "_validate_data_handler", validate)


def set_epoch_length(epochs: Any, steps: int) -> None:
    """For a dataset of unknown length. Keras would use the length of the first epoch for all epochs."""
    name = "_num_batches" if hasattr(epochs, "data_adapter") else "_inferred_steps"
    require(epochs, name)
    setattr(epochs, name, steps)


def executions_of(epoch: Any) -> Iterator[Any]:
    """For each execution of the step function: its first and last step, and the iterator of the batches."""
    executions: Iterator[Any] = epoch._epoch_iterator
    return executions


def empty_batch(epoch: Any, example: Any) -> Any:
    """A batch of no rows, with the structure of `example` or, if that is None, of the epoch's dataset."""

    def like(value: Any) -> Any:
        spec = value if example is None else structure.type_spec_from_value(value)
        if not isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec):
            return None if example is None else value
        if isinstance(spec, tf.TensorSpec) and spec.shape.rank:
            return tf.zeros([0, *(1 if it is None else it for it in spec.shape[1:])], spec.dtype)
        if isinstance(spec, tf.SparseTensorSpec):
            shape = [0, *(1 if it is None else it for it in spec.shape[1:])]
            return tf.SparseTensor(tf.zeros([0, len(shape)], tf.int64), tf.zeros([0], spec.dtype), shape)
        return input_lib._dummy_tensor_fn(spec)

    return tf.nest.map_structure(
        like, epoch._distributed_dataset.element_spec if example is None else example
    )


def move_backups(backup: Any, folder: str) -> None:
    """Has a BackupAndRestore of Keras 3 use another folder."""
    moved = sys.modules["keras"].callbacks.BackupAndRestore(folder)
    names = ("_weights_path", "_prev_weights_path", "_training_metadata_path", "_prev_training_metadata_path")
    for name in ("backup_dir", *names):
        setattr(backup, name, getattr(moved, name))


def resume_point(model: Any) -> tuple[int, ...]:
    """Where BackupAndRestore has told `fit` to start.

    Later points compare greater, and () means no backup.
    """
    if hasattr(model, "stateless_call"):
        return () if model._initial_epoch is None else (model._initial_epoch,)
    state = getattr(model, "_training_state", None)
    if state is None or state._ckpt_saved_epoch < 0:
        return ()
    return int(state._ckpt_saved_epoch), int(state._ckpt_saved_batch)


def set_resume_point(model: Any, point: tuple[int, ...]) -> None:
    """In tf-keras it does nothing unless this rank has a BackupAndRestore too."""
    if hasattr(model, "stateless_call"):
        (model._initial_epoch,) = point
    elif (state := getattr(model, "_training_state", None)) is not None:
        state._ckpt_saved_epoch.assign(point[0])
        state._ckpt_saved_batch.assign(point[1])
