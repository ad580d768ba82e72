"""Gradient accumulation, for the option `backward_passes_per_step`."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfwire import _private
from tfwire.collectives._kernel import Tensor
from tfwire.collectives._shards import is_sharded, values_of, with_values


class DenseSum:
    """The sum of a variable's gradients. A sharded table makes a sparse sum with the same methods."""

    def __init__(self, variable: Any) -> None:
        self.total = _zeros(variable.shape, tf.as_dtype(variable.dtype).base_dtype)

    def add(self, gradient: Tensor) -> Any:
        return self.total.assign_add(tf.convert_to_tensor(gradient), read_value=False)

    def read(self) -> Tensor:
        return self.total.read_value()

    def clear(self) -> Any:
        return self.total.assign(tf.zeros_like(self.total), read_value=False)


class Accumulator:
    """Adds up the gradients of several passes, and reduces and applies only their sum."""

    def __init__(self, passes: int, averages: bool) -> None:
        self._passes, self._scale = passes, 1 / passes if averages else 1
        self._count: Any = None
        # Keyed by the variable's id. The variable is kept too, so that its id cannot be reused.
        self._sums: dict[int, tuple[Any, Any]] = {}

    def counter(self) -> Any:
        """The variable that counts the passes, in which the ranks must agree."""
        if self._count is None:
            self._count = _zeros([], tf.int64)
        return self._count

    def add(
        self,
        gradients: Sequence[Tensor],
        variables: Sequence[Any],
        apply: Callable[[list[Tensor]], Any],
        skip: Callable[[], Any],
    ) -> Any:
        """Calls `apply` with the sums if this pass is the last of its round, and else `skip`."""
        pairs = list(zip(gradients, variables, strict=True))
        sums = [None if gradient is None else self.sum_for(variable) for gradient, variable in pairs]
        added = [it.add(gradient) for it, gradient in zip(sums, gradients, strict=True) if it is not None]

        def finish_round() -> Any:
            totals = [None if it is None else it.read() for it in sums]
            totals = [None if it is None else with_values(it, values_of(it) * self._scale) for it in totals]
            with tf.control_dependencies([values_of(it) for it in totals if it is not None]):
                applied = apply(totals)
                cleared = [it.clear() for it in sums if it is not None]
            with tf.control_dependencies(
                [applied, *cleared] if isinstance(applied, tf.Operation) else cleared
            ):
                return tf.constant(True)

        def skip_update() -> Any:
            skipped = skip()
            with tf.control_dependencies([skipped] if isinstance(skipped, tf.Operation) else []):
                return tf.constant(False)

        count = self.counter()
        with tf.control_dependencies(added):
            is_last = tf.equal(count.assign_add(1) % self._passes, 0)
        return tf.cond(is_last, finish_round, skip_update)

    def sum_for(self, variable: Any) -> Any:
        variable = _private.unwrapped(variable)
        if id(variable) not in self._sums:
            self._sums[id(variable)] = (
                variable,
                variable._new_sum() if is_sharded(variable) else DenseSum(variable),
            )
        return self._sums[id(variable)][1]

    def dense_totals(self) -> list[Any]:
        return [it.total for _, it in self._sums.values() if isinstance(it, DenseSum)]

    def clear(self) -> None:
        for _, total in self._sums.values():
            total.clear()

    def is_within_round(self) -> bool:
        return bool(self.counter().numpy() % self._passes)


def _zeros(shape: Any, dtype: Any) -> Any:
    with tf.init_scope():
        local = [tf.compat.v1.GraphKeys.LOCAL_VARIABLES, tf.compat.v1.GraphKeys.GLOBAL_VARIABLES]
        return tf.compat.v1.Variable(
            tf.zeros(shape, dtype), trainable=False, collections=local, use_resource=True
        )
