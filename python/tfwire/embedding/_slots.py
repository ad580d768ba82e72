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


def common_name(optimizer: Any, slot: str) -> str:
    return _RENAMED.get(family(optimizer), {}).get(slot, slot)


def named_slots(optimizer: Any, variable: Any) -> dict[str, Any]:
    return {common_name(optimizer, name): slot for name, slot in slots_of(optimizer, variable).items()}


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
