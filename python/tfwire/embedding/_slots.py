"""One set of names for the state of the optimizers of Keras 3, tf-keras and TensorFlow 1: the dump's."""

from typing import Any

import tensorflow as tf

from tfwire.collectives import _optimizers
from tfwire.collectives._shards import slots_of

# The last that is in a class's name counts, so Adamax is filed as Adam, as SparseOperationKit does.
_FAMILIES = ["SGD", "Adadelta", "Adagrad", "Ftrl", "Adam"]
_RENAMED = {
    "SGD": {"m": "momentum"},
    "Adadelta": {
        **dict.fromkeys(["accumulated_grad", "accum"], "accum_grad"),
        **dict.fromkeys(["accumulated_delta_var", "accum_update"], "accum_var"),
    },
    "Ftrl": {"accum": "accumulator"},
    "Adam": {"momentum": "m", "velocity": "v", "norm": "v", "u": "v", "velocity_hat": "vhat"},
}


def family(optimizer: Any) -> str:
    name = type(optimizer).__name__.replace("Momentum", "SGD").removesuffix("Optimizer")
    return [name, *(it for it in _FAMILIES if it in name)][-1]


def named_slots(optimizer: Any, table: Any) -> dict[str, Any]:
    """What a wrapper or an ordinary optimizer keeps for a table."""
    slots = (
        optimizer._windows.slots_of(table) if hasattr(optimizer, "_windows") else slots_of(optimizer, table)
    )
    renamed = _RENAMED.get(family(optimizer), {})
    return {renamed.get(name, name): slot for name, slot in (slots or {}).items()}


def counters(optimizer: Any) -> dict[str, Any]:
    """The single numbers that its steps change, such as their count."""
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        return {name: variable for (name, _), variable in optimizer._non_slot_dict.items()}
    found = {"iterations": optimizer._iterations}
    for name in ("_u_product", "_m_cache"):  # Nadam's
        if getattr(optimizer, name, None) is not None:
            found["momentum_product"] = getattr(optimizer, name)
    return found


def build(optimizer: Any, variables: list[Any]) -> None:
    """Has an optimizer make its state now."""
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        with tf.init_scope():
            optimizer._create_slots(variables)
    else:
        _optimizers.build(optimizer, variables)
