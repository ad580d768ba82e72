"""Variables and checkpoints."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.checkpoint import util as checkpoint_util
from tensorflow.python.ops import resource_variable_ops

from tfwire._private.patching import Function, require, wrap

EagerResourceDeleter = resource_variable_ops.EagerResourceDeleter
ResourceVariable = resource_variable_ops.ResourceVariable
variable_accessed = resource_variable_ops.variable_accessed
variable_shape = resource_variable_ops.variable_shape


def unwrapped(variable: Any) -> Any:
    """The TensorFlow variable inside one of Keras 3."""
    return variable._value if hasattr(variable, "overwrite_with_gradient") else variable


def set_inner_variable(variable: Any, inner: Any) -> None:
    variable._value = inner


def shared_name(variable: Any) -> str:
    return str(variable._shared_name)


def set_static_shape(variable: Any, shape: Sequence[int | None]) -> None:
    require(variable, "_shape")
    variable._shape = tf.TensorShape(shape)


def resize(variable: Any, shape: tuple[int, ...], holders: Sequence[Any]) -> None:
    """Gives an eager variable another shape, and fills it with zeros.

    Those of `holders` that are Keras 3's wrappers of it get the shape too.

    A handle has a fixed shape, so it gets a new one. The old one is emptied, since old traces keep it.
    """
    require(variable, "_handle", "_shape")
    dtype = variable.dtype.base_dtype
    with tf.device(variable.device):
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.zeros([0], dtype))
        variable._handle = resource_variable_ops.ResourceVariable(tf.zeros(shape, dtype)).handle
    set_static_shape(variable, shape)
    for holder in holders:
        if holder is not variable and unwrapped(holder) is variable:
            holder._shape = shape


def wrap_checkpoint_write(wrapper: Function) -> None:
    """The wrapper gets the checkpoint and the prefix of its files, for both `save` and `write`."""
    wrap(tf.train.Checkpoint, "_write", wrapper)


def wrap_search_for_slots(wrapper: Function) -> None:
    """Wraps the function in which a checkpoint asks every object for `get_slot_names`."""
    wrap(checkpoint_util, "serialize_slot_variables", wrapper)


def unique_id(variable: Any) -> Any:
    return variable._unique_id


def track(owner: Any, name: str, child: Any) -> None:
    """Has a checkpoint of `owner` hold `child`."""
    owner._track_trackable(child, name, overwrite=True)
