"""Plain gradient descent, in one pass over the rows that were used."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tfwire._private import unwrapped
from tfwire.collectives._kernel import Tensor
from tfwire.collectives._shards import is_sharded, pooled_form
from tfwire.embedding._table import run


class SGD:
    """Subtracts `lr` times the gradient from tables of any kind, and from other variables."""

    def __init__(self, lr: Any) -> None:
        self._lr = lr

    @property
    def lr(self) -> Any:
        """A number, or a variable if it is to change."""
        return self._lr

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Tensor, Any]], global_step: Any = None, name: str | None = None
    ) -> Any:
        """Skips gradients that are None, and counts `global_step` up. For a session it returns its op."""
        steps = [
            self._apply(gradient, unwrapped(it)) for gradient, it in grads_and_vars if gradient is not None
        ]
        if global_step is not None:
            with tf.control_dependencies(steps):
                steps.append(global_step.assign_add(1))
        return None if tf.executing_eagerly() else tf.group(steps, name=name)

    def _apply(self, gradient: Tensor, variable: Any) -> Any:
        if not is_sharded(variable) or not isinstance(gradient, tf.IndexedSlices):
            return _descend(variable, gradient, tf.cast(self._lr, variable.dtype))
        scale = -tf.cast(self._lr, tf.float32)
        # In a graph, using the pooled gradient lets TensorFlow prune the op that merges it, which writes a
        # row for each id.
        if not tf.executing_eagerly() and (pooled := pooled_form(gradient)) is not None:
            return run("add_gradient", [variable], gradient=pooled, scale=scale)
        return variable._update("add", gradient.indices, gradient.values, scale)


def _descend(variable: Any, gradient: Tensor, rate: Tensor) -> Any:
    if not isinstance(gradient, tf.IndexedSlices):
        return variable.assign_sub(rate * gradient, read_value=False)
    return variable.scatter_sub(tf.IndexedSlices(rate * gradient.values, gradient.indices)).op
