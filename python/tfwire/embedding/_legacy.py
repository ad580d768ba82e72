"""The methods of tf-keras's legacy optimizers that SparseOperationKit's scripts expect.

Only an optimizer of Keras 3 that trains tables, or was given to `OptimizerWrapper`, gets them.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfwire import _private
from tfwire._context import setting
from tfwire.collectives._shards import is_sharded

Function = Callable[..., Any]

_CLASSES = ("Adadelta", "Adagrad", "Adam", "Adamax", "Ftrl", "Nadam", "RMSprop", "SGD")

_is_enabled = False
# A checkpoint would save a second copy of whatever `get_slot` gives.
_is_in_checkpoint = contextvars.ContextVar("is_in_checkpoint", default=False)


def enable(is_wanted: bool) -> None:
    global _is_enabled
    _is_enabled = is_wanted
    if is_wanted:
        _patch()


def note_wrapper(optimizer: Any, wrapper: Any) -> None:
    # It is stored inside a function, so that neither Keras nor a checkpoint tracks it.
    vars(optimizer)["_tfwire_wrapper"] = lambda: wrapper


@functools.cache
def _patch() -> None:
    _private.wrap(keras.optimizers.Optimizer, "apply", _apply)
    _private.wrap_search_for_slots(_search_for_slots)
    keras.optimizers.Optimizer.__getattr__ = _legacy_attribute
    legacy = tf.keras.optimizers.legacy
    for name in _CLASSES:
        # Keras 3 has only stand-ins there, which raise.
        if not hasattr(getattr(legacy, name, None), "apply_gradients"):
            setattr(legacy, name, getattr(keras.optimizers, name))


def _applies_to(optimizer: Any, variables: list[Any]) -> bool:
    return _is_enabled and ("_tfwire_wrapper" in vars(optimizer) or any(map(is_sharded, variables)))


def _apply(original: Function, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    if optimizer.built and trainable_variables is not None:
        trainable_variables, known = list(trainable_variables), _private.built_for(optimizer)
        identities = {id(_private.unwrapped(it)) for it in known}
        new = [it for it in trainable_variables if id(_private.unwrapped(it)) not in identities]
        if new and _applies_to(optimizer, [*known, *new]):
            extend(optimizer, new)
    return original(optimizer, grads, trainable_variables)


def extend(optimizer: Any, variables: list[Any]) -> None:
    """Makes state for further variables, which Keras 3 does only once."""
    kinds = [it for it in type(optimizer).__mro__ if issubclass(it, keras.optimizers.Optimizer)]
    plain: Any = next(it for it in kinds if not vars(it).keys() & {"_tfwire_plain", "_tfwire_lazy"})
    with tf.init_scope():
        other = plain.from_config(optimizer.get_config())
        _private.copy_exclusions(other, optimizer)
        other.build(variables)
        _private.extend_optimizer(optimizer, other)


def _search_for_slots(original: Function, *arguments: Any, **options: Any) -> Any:
    with setting(_is_in_checkpoint, True):
        return original(*arguments, **options)


def _legacy_attribute(optimizer: Any, name: str) -> Any:
    is_legacy = name in ("_slots", "get_slot", "get_slot_names", "lr") and not _is_in_checkpoint.get()
    if not is_legacy or not _applies_to(optimizer, _private.built_for(optimizer)):
        raise AttributeError(f"{type(optimizer).__name__!r} object has no attribute {name!r}")
    if name == "lr":
        return optimizer.learning_rate
    if name == "get_slot":
        return lambda var, slot_name: _slots(optimizer)[_private.unique_id(_private.unwrapped(var))][
            slot_name
        ]
    if name == "get_slot_names":
        return lambda: list({it: None for slots in _slots(optimizer).values() for it in slots})
    return _slots(optimizer)


def _slots(optimizer: Any) -> dict[Any, dict[str, Any]]:
    """The slots, by each variable's id.

    SparseOperationKit keeps a wrapper's in the optimizer that it wraps.
    """
    variables = [_private.unwrapped(it) for it in _private.built_for(optimizer)]
    found = [(it, _private.slots_of(optimizer, it)) for it in variables]
    wrapper = vars(optimizer).get("_tfwire_wrapper", lambda: optimizer)()
    if hasattr(wrapper, "_proxies"):
        found += [(it, wrapper._proxies.slots_of(it)) for it in wrapper._proxies.tables()]
    return {_private.unique_id(variable): slots for variable, slots in found if slots}
