"""Builds or runs the ops of the shim that all collectives use."""

import contextlib
import zlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tfwire import _interrupts, _private, _shim
from tfwire.collectives import _eager, _placement, _traces

Tensor: TypeAlias = Any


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
    labels: Sequence[str] = (),
) -> tuple[list[Tensor], Tensor]:
    """Runs a collective for each tensor. It returns their results, and the per-rank counts of the last one.

    Without a `name`, ops in a graph are matched by the names of their nodes, which start with `node`. With
    `labels`, each tensor is matched by `name` and its own label. `name` must then come from `unique_name`.
    """
    if tf.executing_eagerly():
        tensors = [it if _private.is_eager_tensor(it) else tf.convert_to_tensor(it) for it in tensors]
        return _eager.run(operation, tensors, ranks, reduction, arguments, name, labels)

    if operation == "join":
        refuse_xla("join")
    if operation in ("allgather", "alltoall", "reducescatter") and _private.is_in_xla():
        # XLA fixes the shapes of the results, which depend on the ranks.
        _traces.note_use_of_place()
    tensors = [tf.convert_to_tensor(it) for it in tensors]
    with tf.device("CPU:0"):
        arguments = tf.cast(arguments, tf.int64)
    graph = tf.compat.v1.get_default_graph()
    with graph.name_scope(None) if ignore_name_scope else contextlib.nullcontext():
        key = name if labels else graph.unique_name(name) if name else ""
    with _placement.scope(operation, tensors):
        results, counts = _shim.load().tfwire_collective(
            tensors,
            arguments,
            key=key,
            labels=list(labels),
            operation=operation,
            reduction=reduction,
            ranks=list(ranks),
            is_keyed_by_depth=not ignore_name_scope,
            is_keyed_by_iteration=_private.is_in_v1_control_flow(),
            name=node or _node_name(operation, ranks),
        )
    if operation == "join":
        _keep_program_order(graph)
    _finish(counts.op, is_ordered=operation in ("join", "barrier"))
    return list(results), counts


def compare(name: str, items: str, aliases: str, complaint: str, ranks: Sequence[int]) -> list[Any]:
    """Checks that all ranks have the same list of items, by `tfwire_group_compare`.

    It returns the ops that later ops must depend on. `name` must come from `unique_name`.
    """
    if tf.executing_eagerly():
        _eager.group(ranks).compare(name, (items, aliases, complaint))
        return []
    with tf.device("CPU:0"):
        op = _shim.load().tfwire_compare(
            items=items,
            aliases=aliases,
            complaint=complaint,
            key=name,
            ranks=list(ranks),
            is_keyed_by_depth=True,
            is_keyed_by_iteration=_private.is_in_v1_control_flow(),
        )
    _finish(op, is_ordered=False)
    return [op]


def unique_name(name: str) -> str:
    """A name that nothing else in the graph has, and that does not depend on the name scope."""
    if tf.executing_eagerly():
        return name
    graph = tf.compat.v1.get_default_graph()
    with graph.name_scope(None):
        return str(graph.unique_name(name))


def as_tensor(value: Any) -> Tensor:
    """As `tf.convert_to_tensor`, which takes microseconds to leave an eager tensor as it is."""
    is_ready = _private.is_eager_tensor(value) and tf.executing_eagerly()
    return value if is_ready else tf.convert_to_tensor(value)


def refuse_xla(what: str) -> None:
    if _private.is_in_xla():
        raise ValueError(
            f"XLA cannot compile tfwire's {what}: set jit_compile=False in Model.compile or "
            "tf.function. An inner tf.function without it may still be compiled"
        )


def place() -> Any:
    """This process's rank, local rank and the sizes, as they are when the graph runs."""
    found = _shim.load().tfwire_place()
    if not tf.executing_eagerly():
        _private.keep_from_auto_clustering(found.rank.op)
    return found


def place_in(ranks: Sequence[int]) -> tuple[Tensor, Tensor]:
    """This process's rank in a subset, or in the job, and their size."""
    found = place()
    if not ranks:
        return found.rank, found.size
    return tf.reduce_sum(tf.cast(tf.constant(ranks) < found.rank, tf.int32)), tf.constant(len(ranks))


def _node_name(operation: str, ranks: Sequence[int]) -> str:
    """Each subset numbers its own nodes, since ranks outside it may make none."""
    return f"{operation}_in_{zlib.crc32(repr(list(ranks)).encode()):08x}" if ranks else operation


def _finish(op: Any, *, is_ordered: bool) -> None:
    _interrupts.watch()
    if _private.is_in_xla():
        _private.keep_unavailable_errors()
    # If auto-clustering compiled the op, XLA would fix its shapes and its order.
    _private.keep_from_auto_clustering(op)
    # By default tf.function runs stateful ops in program order, so collectives could not overlap or match in
    # another order. That order is kept only where XLA, a join or a barrier needs it.
    ordering = getattr(op.graph, "experimental_acd_manager", None)
    is_ordered = is_ordered or _private.is_in_xla() or getattr(op.graph, "_tfwire_joins", False)
    if ordering is not None and not is_ordered:
        ordering.run_independently(op)


def _keep_program_order(graph: Any) -> None:
    """A join must not run before an earlier collective of its own graph, or of the graphs around that."""
    while (ordering := getattr(graph, "experimental_acd_manager", None)) is not None:
        graph._tfwire_joins = True
        _private.restore_program_order(ordering, lambda op: op.type in ("TfwireCollective", "TfwireCompare"))
        graph = getattr(graph, "outer_graph", None)
