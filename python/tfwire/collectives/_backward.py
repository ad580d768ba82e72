"""The gradient of the op TfwireCollective. Importing this registers it."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfwire import _private
from tfwire.collectives import _kernel
from tfwire.collectives._kernel import Tensor


@tf.RegisterGradient("TfwireCollective")  # type: ignore[untyped-decorator]
def _gradient(op: Any, *upstream: Tensor) -> list[Tensor]:
    """The gradient of the sum of all ranks' losses."""
    key, operation, reduction = (op.get_attr(it).decode() for it in ("key", "operation", "reduction"))
    ranks, inputs, outputs = op.get_attr("ranks"), list(op.inputs), list(op.outputs)
    gradients: list[Tensor] = [None] * len(inputs)
    ignores_scope = not op.get_attr("is_keyed_by_depth")
    for index, (x, y, dy) in enumerate(zip(inputs[:-1], outputs, upstream, strict=False)):
        if x.dtype.is_floating or x.dtype.is_complex:
            back = _Backward(ranks, f"{key or outputs[-1].op.name}/gradient/{index}", ignores_scope)
            dy = tf.zeros_like(y) if dy is None else tf.convert_to_tensor(dy)
            gradients[index] = back.through(operation, reduction, x, y, dy, inputs[-1], outputs[-1])
    return gradients


class _Backward:
    """Runs the collectives that compute the gradient of one input."""

    def __init__(self, ranks: Sequence[int], name: str, ignores_scope: bool) -> None:
        self._ranks = ranks
        self._naming: dict[str, Any] = {"name": name, "ignore_name_scope": ignores_scope}

    def through(
        self,
        operation: str,
        reduction: str,
        x: Tensor,
        y: Tensor,
        dy: Tensor,
        arguments: Tensor,
        counts: Tensor,
    ) -> Tensor:
        if operation == "alltoall":
            return self._run("alltoall", dy, arguments=counts)
        if operation == "reducescatter":
            is_linear = reduction in ("sum", "average")
            y = None if is_linear else self._gather_blocks(y, x)
            return self._of_reduction(reduction, x, y, self._gather_blocks(dy, x))
        total = self._run("allreduce", dy, reduction="sum")
        if operation == "allreduce":
            return self._of_reduction(reduction, x, y, total)
        if operation == "broadcast":
            is_root = tf.equal(self._place()[0], tf.cast(tf.reshape(arguments, []), tf.int32))
            return tf.where(is_root, total, tf.zeros_like(total))
        # `counts` are those of the op's last tensor only.
        rows = self._run("allgather", tf.shape(x)[:1])
        first_row = tf.reduce_sum(tf.where(tf.range(tf.size(rows)) < self._place()[0], rows, 0))
        return tf.slice(total, tf.one_hot(0, tf.rank(x), first_row, 0), tf.shape(x))

    def _gather_blocks(self, block: Tensor, whole: Tensor) -> Tensor:
        if not _private.is_in_xla():
            return self._run("allgather", block)
        # XLA can gather only equal blocks. So each rank pads its block with zeros, and the results are
        # summed.
        (rank, size), rows = self._place(), tf.shape(whole)[0]
        first_row = rank * (rows // size) + tf.minimum(rank, rows % size)
        padded = tf.concat([block, tf.zeros_like(whole)], 0)[:rows]
        return self._run("allreduce", tf.roll(padded, first_row, 0), reduction="sum")

    def _of_reduction(self, reduction: str, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
        if reduction == "sum":
            return dy
        if reduction == "average":
            return dy / tf.cast(self._place()[1], dy.dtype)
        if reduction == "product":
            # The product of the others, which division does not give where this one is zero.
            is_zero = tf.equal(x, 0)
            nonzero = tf.where(is_zero, tf.ones_like(x), x)
            zeros = self._run("allreduce", tf.cast(is_zero, tf.int32), reduction="sum")
            others = self._run("allreduce", nonzero, reduction="product") / nonzero
            return dy * tf.where(zeros > tf.cast(is_zero, tf.int32), tf.zeros_like(x), others)
        if reduction not in ("min", "max"):
            raise LookupError(f"the reduction {reduction} has no gradient")
        # If several ranks have the extreme value they split the gradient, as the elements of tf.reduce_max
        # do.
        is_extreme = tf.cast(tf.equal(x, y), x.dtype)
        return dy * is_extreme / self._run("allreduce", is_extreme, reduction="sum")

    def _run(self, operation: str, tensor: Tensor, **options: Any) -> Tensor:
        return _kernel.run(operation, [tensor], ranks=self._ranks, **self._naming, **options)[0][0]

    def _place(self) -> tuple[Tensor, Tensor]:
        return _kernel.place_in(self._ranks)
