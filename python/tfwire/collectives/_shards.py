"""The tables of tfwire.embedding, as far as training must know them: each rank has its own rows."""

from typing import Any

import tensorflow as tf


def unwrapped(variable: Any) -> Any:
    """The TensorFlow variable inside one of Keras 3."""
    return variable._value if hasattr(variable, "_initialize_with_initializer") else variable


def is_sharded(variable: Any) -> bool:
    return bool(getattr(unwrapped(variable), "_tfwire_is_sharded", False))


def slots_of(optimizer: Any, variable: Any) -> dict[str, Any]:
    """What an optimizer of Keras 3, tf-keras or TensorFlow 1 keeps for each element of a variable."""
    variable, first = unwrapped(variable), tf.compat.v1.train.Optimizer
    if isinstance(optimizer, first):
        found = {name: first.get_slot(optimizer, variable, name) for name in optimizer._slots}
        return {name: slot for name, slot in found.items() if slot is not None}
    if hasattr(optimizer, "_slot_names"):
        key = variable._shared_name if variable._in_graph_mode else variable._unique_id
        return dict(optimizer._slots.get(key, {}))
    # The newer ones tell only by the names that they give.
    alike = [it for it in optimizer.variables if unwrapped(it).shape == variable.shape]
    if not hasattr(optimizer, "stateless_apply"):
        parts = [(it._shared_name.rpartition(f"/{variable._shared_name}"), it) for it in alike]
        return {head.rpartition("/")[2]: it for (head, found, tail), it in parts if found and not tail}
    for known in optimizer._trainable_variables:
        if unwrapped(known) is variable:
            start = getattr(known, "path", known.name.replace(":", "_")).replace("/", "_") + "_"
            return {it.name.removeprefix(start): it.value for it in alike if it.name.startswith(start)}
    return {}


def refuse_decisions_by_all_gradients(optimizer: Any) -> None:
    """With a shard's gradient among them, each rank would decide otherwise, and the dense weights part."""
    if getattr(optimizer, "global_clipnorm", None) or hasattr(optimizer, "inner_optimizer"):
        raise ValueError(
            "global_clipnorm and LossScaleOptimizer cannot be used with sharded tables, whose gradients "
            "differ between the ranks: use clipnorm, clipvalue or loss_scale_factor"
        )
