"""The names that a dump uses for the slots of the optimizers of Keras 3, tf-keras and TensorFlow 1."""

from typing import Any

from tfwire._private import slots_of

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
        optimizer._proxies.slots_of(table) if hasattr(optimizer, "_proxies") else slots_of(optimizer, table)
    )
    renamed = _RENAMED.get(family(optimizer), {})
    return {renamed.get(name, name): slot for name, slot in (slots or {}).items()}
