"""Reducing a model's gradients over the ranks."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tfwire.collectives import _ops
from tfwire.collectives._kernel import Tensor
from tfwire.collectives._ops import Average, Compression, Compressor, Reduction
from tfwire.collectives._shards import is_sharded
from tfwire.collectives._world import ProcessSet, global_process_set


@dataclass
class Reducer:
    """How gradients are reduced. The names are Horovod's."""

    compression: Compressor = Compression.none
    sparse_as_dense: bool = False
    op: Reduction = Average
    gradient_predivide_factor: float = 1.0
    process_set: ProcessSet = global_process_set
    scale_local_gradients: bool = True
    # Tensors are fused as they come, so there is nothing to group, and they are reduced on the CPU.
    num_groups: int = 0
    groups: object = None
    device_dense: str = ""
    device_sparse: str = ""
    _local: list[Any] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        if self.gradient_predivide_factor != 1 and self.op is not Average:
            raise ValueError("gradient_predivide_factor needs op=Average")

    def keep_local(self, variable: Any) -> None:
        self._local.append(variable)

    def reduce(self, gradients: Sequence[Tensor], variables: Sequence[Any]) -> list[Tensor]:
        reduced, shared = list(gradients), {}
        for index, (gradient, variable) in enumerate(zip(gradients, variables, strict=True)):
            if gradient is None or is_sharded(variable):
                continue
            if not any(variable is local for local in self._local):
                shared[index] = tf.convert_to_tensor(gradient) if self.sparse_as_dense else gradient
            elif self.scale_local_gradients:
                reduced[index] = tf.scalar_mul(1 / self.process_set.size(), gradient)
        # In a graph each goes as soon as it is computed. Eagerly, all have been.
        name = (
            _name_of_all_but(sorted(set(range(len(reduced))) - set(shared)))
            if tf.executing_eagerly()
            else None
        )
        for indices in [list(shared)] if name else [[index] for index in shared]:
            with tf.name_scope(f"gradient_{indices[0]}" if indices else "gradients"):
                totals = _ops.grouped_allreduce(
                    [shared[index] for index in indices],
                    compression=self.compression,
                    op=self.op,
                    prescale_factor=1 / self.gradient_predivide_factor,
                    postscale_factor=self.gradient_predivide_factor,
                    name=name,
                    process_set=self.process_set,
                )
            for index, total in zip(indices, totals, strict=True):
                reduced[index] = total
        return reduced


def _name_of_all_but(missing: list[int]) -> str:
    """Ranks with gradients for different variables must not be matched."""
    if len(missing) > 20:
        return f"gradients but {len(missing)} ({zlib.crc32(bytes(str(missing), 'ascii')):x})"
    return f"gradients but {missing}" if missing else "gradients"


class Accumulator:
    """Adds up the gradients of several passes, so that only every so many are reduced and applied."""

    def __init__(self, passes: int, averages: bool) -> None:
        self._passes, self._scale = passes, 1 / passes if averages else 1
        self._count: Any = None
        # By the variable's id, and with the variable, so that the id stays its own.
        self._sums: dict[int, tuple[Any, Any]] = {}

    def add(
        self, gradients: Sequence[Tensor], variables: Sequence[Any], apply: Callable[[list[Tensor]], Any]
    ) -> Any:
        """Calls `apply` with the sums, if this pass is the last of its round."""
        pairs = list(zip(gradients, variables, strict=True))
        sums = [None if gradient is None else self._sum_for(variable) for gradient, variable in pairs]
        if self._count is None:
            self._count = _zeros([], tf.int64)
        added = [
            it.assign_add(tf.convert_to_tensor(g))
            for it, g in zip(sums, gradients, strict=True)
            if it is not None
        ]

        def finish_round() -> Any:
            totals = [None if it is None else it * self._scale for it in sums]
            with tf.control_dependencies([it for it in totals if it is not None]):
                applied = apply(totals)
                cleared = [it.assign(tf.zeros_like(it)) for it in sums if it is not None]
            with tf.control_dependencies(
                [applied, *cleared] if isinstance(applied, tf.Operation) else cleared
            ):
                return tf.constant(True)

        with tf.control_dependencies(added):
            is_last = tf.equal(self._count.assign_add(1) % self._passes, 0)
        return tf.cond(is_last, finish_round, lambda: tf.constant(False))

    def _sum_for(self, variable: Any) -> Any:
        if id(variable) not in self._sums:
            self._sums[id(variable)] = (
                variable,
                _zeros(variable.shape, tf.as_dtype(variable.dtype).base_dtype),
            )
        return self._sums[id(variable)][1]


def _zeros(shape: Any, dtype: Any) -> Any:
    with tf.init_scope():
        local = [tf.compat.v1.GraphKeys.LOCAL_VARIABLES, tf.compat.v1.GraphKeys.GLOBAL_VARIABLES]
        return tf.compat.v1.Variable(
            tf.zeros(shape, dtype), trainable=False, collections=local, use_resource=True
        )


class DistributedGradientTape:
    """Wraps a `tf.GradientTape`, so that its `gradient` is reduced over the ranks.

    The options are those of `DistributedOptimizer`, apart from the two for several passes.
    """

    def __init__(self, gradtape: Any, **options: Any) -> None:
        self._tape, self._reducer = gradtape, Reducer(**options)

    def gradient(self, target: Tensor, sources: Any, *arguments: Any, **options: Any) -> Any:
        """As `tf.GradientTape.gradient`."""
        gradients = self._tape.gradient(target, sources, *arguments, **options)
        reduced = self._reducer.reduce(tf.nest.flatten(gradients), tf.nest.flatten(sources))
        return tf.nest.pack_sequence_as(gradients, reduced)

    def register_local_source(self, source: Any) -> None:
        """Leaves the gradient of a variable that each rank has for itself out of the reduction."""
        self._reducer.keep_local(source)

    def __enter__(self) -> "DistributedGradientTape":
        self._tape.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._tape.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tape, name)
