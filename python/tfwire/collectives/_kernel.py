"""The one op behind all collectives, and its gradient."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

from tfwire import _shim

Tensor: TypeAlias = Any

# Eager ops without a name are matched by their order, whatever they do.
_UNNAMED = "(unnamed)"


def run(
    operation: str,
    tensors: Sequence[Tensor],
    *,
    ranks: Sequence[int] = (),
    reduction: str = "",
    arguments: Tensor = (),
    name: str | None = None,
    ignore_name_scope: bool = False,
    node: str | None = None,
) -> tuple[list[Tensor], Tensor]:
    """A collective for each tensor: their results, and the counts of the last.

    Without a `name`, ops in a graph are matched by the names of their nodes, which start as `node`.
    """
    attributes = {"operation": operation, "reduction": reduction, "ranks": list(ranks)}
    tensors, arguments = [tf.convert_to_tensor(it) for it in tensors], tf.cast(arguments, tf.int64)
    collective = _shim.load().tfwire_collective
    if tf.executing_eagerly():
        results, counts = collective(tensors, arguments, key=name or _UNNAMED, is_blocking=True, **attributes)
        return list(results), counts

    graph = tf.compat.v1.get_default_graph()
    refuse_xla(operation)
    with graph.name_scope(None) if ignore_name_scope else contextlib.nullcontext():
        key = graph.unique_name(name) if name else ""
    is_in_old_loop = graph._get_control_flow_context() is not None
    with tf.device("CPU:0"):
        results, counts = collective(
            tensors,
            arguments,
            key=key,
            is_keyed_by_depth=not ignore_name_scope,
            is_keyed_by_iteration=is_in_old_loop,
            name=node or operation,
            **attributes,
        )
    if operation == "join":
        _keep_program_order(graph)
    elif operation != "barrier":
        _free_from_program_order(graph, counts.op)
    return list(results), counts


def refuse_xla(what: str) -> None:
    if not tf.executing_eagerly() and GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
        raise ValueError(
            f"XLA cannot compile tfwire's {what}: set jit_compile=False in Model.compile or "
            "tf.function. An inner tf.function that does no collective may still be compiled"
        )


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Has ops run at once, in graph mode too."""
    with tf.init_scope(), tf.__internal__.eager_context.eager_mode():
        yield


def _free_from_program_order(graph: Any, op: Any) -> None:
    """tf.function would run the ops one by one, which rules out fusion and any other order."""
    ordering = getattr(graph, "experimental_acd_manager", None)
    if ordering is not None and not getattr(graph, "_tfwire_joins", False):
        ordering.run_independently(op)


def _keep_program_order(graph: Any) -> None:
    """A join must overtake no collective: of its own graph, or of those that it is traced in."""
    while (ordering := getattr(graph, "experimental_acd_manager", None)) is not None:
        graph._tfwire_joins = True
        for op in [op for op in ordering._independent_ops if op.type == "TfwireCollective"]:
            ordering._independent_ops.remove(op)
            op._clear_attr("_independent_side_effects")
        graph = getattr(graph, "outer_graph", None)


@tf.RegisterGradient("TfwireCollective")  # type: ignore[untyped-decorator]
def _gradient(op: Any, *upstream: Tensor) -> list[Tensor]:
    """The gradient of the sum of all ranks' losses."""
    key, operation, reduction = (op.get_attr(it).decode() for it in ("key", "operation", "reduction"))
    ranks, inputs, outputs = op.get_attr("ranks"), list(op.inputs), list(op.outputs)
    gradients: list[Tensor] = [None] * len(inputs)
    for index, (x, y, dy) in enumerate(zip(inputs[:-1], outputs, upstream, strict=False)):
        if x.dtype.is_floating or x.dtype.is_complex:
            back = _Backward(ranks, f"{key}/gradient/{index}" if key else None)
            dy = tf.zeros_like(y) if dy is None else tf.convert_to_tensor(dy)
            gradients[index] = back.through(operation, reduction, x, y, dy, inputs[-1], outputs[-1])
    return gradients


class _Backward:
    """The collectives by which one gradient goes back."""

    def __init__(self, ranks: Sequence[int], name: str | None) -> None:
        self._ranks, self._name = ranks, name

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
            y = None if is_linear else self._run("allgather", y)
            return self._of_reduction(reduction, x, y, self._run("allgather", dy))
        total = self._run("allreduce", dy, reduction="sum")
        if operation == "allreduce":
            return self._of_reduction(reduction, x, y, total)
        if operation == "broadcast":
            return tf.where(self._place()[0] == tf.cast(arguments, tf.int32), total, tf.zeros_like(total))
        # `counts` are those of the op's last tensor only.
        rows = self._run("allgather", tf.shape(x)[:1])
        return total[tf.reduce_sum(rows[: self._place()[0]]) :][: tf.shape(x)[0]]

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
        # Ranks that tie share it, as the elements of tf.reduce_max do.
        has_won = tf.cast(tf.equal(x, y), x.dtype)
        return dy * has_won / self._run("allreduce", has_won, reduction="sum")

    def _run(self, operation: str, tensor: Tensor, **options: Any) -> Tensor:
        return run(operation, [tensor], ranks=self._ranks, name=self._name, **options)[0][0]

    def _place(self) -> tuple[Tensor, Tensor]:
        return place_in(self._ranks)


def place_in(ranks: Sequence[int]) -> tuple[Tensor, Tensor]:
    """This process's rank in a subset, or in the job, and their size: as they are when the graph runs."""
    place = _shim.load().tfwire_place()
    if not ranks:
        return place.rank, place.size
    return tf.reduce_sum(tf.cast(tf.constant(ranks) < place.rank, tf.int32)), tf.constant(len(ranks))
