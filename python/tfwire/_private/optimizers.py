"""The optimizers of Keras 3, of tf-keras and its `legacy` module, and of TensorFlow 1."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfwire._private.patching import Function, require, wrap
from tfwire._private.variables import unwrapped


def is_keras3_optimizer(optimizer: Any) -> bool:
    return hasattr(optimizer, "stateless_apply")


def is_legacy_optimizer(optimizer: Any) -> bool:
    return hasattr(optimizer, "_hyper")


def is_v1_optimizer(optimizer: Any) -> bool:
    return isinstance(optimizer, tf.compat.v1.train.Optimizer)


def is_keras_optimizer(optimizer: Any) -> bool:
    return hasattr(optimizer, "_learning_rate") or is_legacy_optimizer(optimizer)


def built_for(optimizer: Any) -> list[Any]:
    """The variables that an optimizer of Keras 3 was built for. Other optimizers keep no such list."""
    return list(optimizer._trainable_variables) if is_keras3_optimizer(optimizer) else []


def trained_variable(variable: Any) -> Any:
    """The TensorFlow variable, or the table that it stands for in an `OptimizerWrapper`."""
    return unwrapped(getattr(variable, "_tfwire_table", variable))


def has_state_for(optimizer: Any, variable: Any) -> bool:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if is_keras3_optimizer(optimizer):
        return any(unwrapped(variable) is trained_variable(known) for known in optimizer._trainable_variables)
    if is_legacy_optimizer(optimizer):
        return bool(slots_of(optimizer, variable))
    return optimizer._var_key(variable) in getattr(optimizer, "_index_dict", ())


def build_optimizer(optimizer: Any, variables: Sequence[Any]) -> None:
    """Has an optimizer make its state now, and not at its first step."""
    with tf.init_scope():
        if is_v1_optimizer(optimizer):
            optimizer._create_slots(variables)
        elif is_legacy_optimizer(optimizer):
            optimizer._create_all_weights(variables)
        elif not (optimizer.built if is_keras3_optimizer(optimizer) else getattr(optimizer, "_built", False)):
            optimizer.build(variables)


def extend_optimizer(optimizer: Any, other: Any) -> None:
    """Adds to an optimizer of Keras 3 the variables that `other` was built for, with their state."""
    count, known = len(other._trainable_variables), len(optimizer._trainable_variables)
    for name, value in vars(other).items():
        if name == "_trainable_variables_indices":
            optimizer._trainable_variables_indices.update({key: known + at for key, at in value.items()})
        elif name.startswith("_self_") or name in ("_variables", "_tracked"):
            continue
        elif isinstance(value, dict):
            getattr(optimizer, name).update(value)
        elif isinstance(value, list) and len(value) == count:
            getattr(optimizer, name).extend(value)
    tracked, names = {id(it) for it in optimizer.variables}, {it.name for it in optimizer.variables}
    for variable in other.variables:
        # A scalar of a known name is the count of steps, or the like, and stays as it is.
        if id(variable) not in tracked and (variable.shape.rank or variable.name not in names):
            optimizer._track_variable(variable)


def has_weight_decay(optimizer: Any, variable: Any) -> bool:
    """Whether a built optimizer of Keras 3 applies weight decay to it."""
    return bool(optimizer.weight_decay and optimizer._use_weight_decay(variable))


def copy_exclusions(optimizer: Any, source: Any) -> None:
    """Copies the exclusions from weight decay, which `get_config` leaves out."""
    vars(optimizer).update(
        {name: it for name, it in vars(source).items() if name.startswith("_exclude_from_")}
    )


def step_counter(optimizer: Any) -> Any:
    """The variable behind `iterations`."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return optimizer._iterations if is_keras3_optimizer(optimizer) else optimizer.iterations


def loss_scale_variables(optimizer: Any) -> list[Any]:
    """The variables of dynamic loss scaling, which tf-keras leaves out of `variables`."""
    if is_keras3_optimizer(optimizer) or not getattr(optimizer, "dynamic", False):
        return []
    return [optimizer._loss_scale._current_loss_scale, optimizer.dynamic_counter]


def velocities(optimizer: Any) -> list[Any]:
    """The state in which SGD and RMSprop keep their momentum, times the rates of earlier steps."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if is_legacy_optimizer(optimizer):
        return [slots["momentum"] for slots in optimizer._slots.values() if "momentum" in slots]
    if not getattr(optimizer, "momentum", 0):
        return []
    kept = getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", ())
    return [it for it in kept if it is not None]


def optimizer_counters(optimizer: Any) -> dict[str, Any]:
    """The scalar variables that its steps change, such as their count."""
    if is_v1_optimizer(optimizer):
        return {name: variable for (name, _), variable in optimizer._non_slot_dict.items()}
    found = {"iterations": optimizer._iterations}
    for name in ("_u_product", "_m_cache"):  # Nadam's
        if getattr(optimizer, name, None) is not None:
            found["momentum_product"] = getattr(optimizer, name)
    return found


def slots_of(optimizer: Any, variable: Any) -> dict[str, Any]:
    """What an optimizer keeps for each element of a variable."""
    variable = unwrapped(variable)
    if is_v1_optimizer(optimizer):
        get_slot = tf.compat.v1.train.Optimizer.get_slot
        found = {name: get_slot(optimizer, variable, name) for name in optimizer._slots}
        return {name: slot for name, slot in found.items() if slot is not None}
    if is_legacy_optimizer(optimizer):
        key = variable._shared_name if variable._in_graph_mode else variable._unique_id
        return dict(optimizer._slots.get(key, {}))
    # The newer optimizers keep no map, so a slot can be found only by its name.
    alike = [it for it in optimizer.variables if unwrapped(it).shape == variable.shape]
    if not is_keras3_optimizer(optimizer):
        parts = [(it._shared_name.rpartition(f"/{variable._shared_name}"), it) for it in alike]
        return {head.rpartition("/")[2]: it for (head, found, tail), it in parts if found and not tail}
    starts = {
        id(unwrapped(it)): getattr(it, "path", it.name.replace(":", "_")).replace("/", "_") + "_"
        for it in optimizer._trainable_variables
    }
    if (start := starts.get(id(variable))) is None:
        return {}
    longer = tuple(it for it in starts.values() if it != start and it.startswith(start))
    own = [it for it in alike if it.name.startswith(start) and not it.name.startswith(longer)]
    return {it.name.removeprefix(start): it.value for it in own}


def clear_optimizer_state(optimizer: Any) -> None:
    """Clears the state of a shallow copy of an optimizer of TensorFlow 1."""
    require(optimizer, "_slots", "_non_slot_dict", "_deferred_slot_restorations")
    vars(optimizer).update(_slots={}, _non_slot_dict={}, _deferred_slot_restorations={})
    for name in [it for it in vars(optimizer) if it.startswith("_self_")]:
        delattr(optimizer, name)  # What the original tracks for checkpoints.


def share_rate(optimizer: Any, source: Any) -> None:
    """Has a Keras optimizer use the same learning rate variable as another of its kind."""
    if is_legacy_optimizer(source):
        source._create_hypers()
        optimizer._hyper["learning_rate"] = source._hyper["learning_rate"]
    elif not is_keras3_optimizer(source):
        optimizer._learning_rate = source._learning_rate
    elif unwrapped(source._learning_rate) is not source._learning_rate:
        optimizer._learning_rate._value = source._learning_rate.value
    else:
        optimizer.learning_rate = source._learning_rate


def wrap_gradient_sum(optimizer_class: type, wrapper: Function) -> None:
    """Wraps the method in which Keras 3 sums gradients over a strategy's replicas."""
    wrap(optimizer_class, "_all_reduce_sum_gradients", wrapper)


def wrap_update(optimizer_class: type, around_update: Function, around_clipping: Function) -> None:
    """For Keras 3.

    `around_update` gets gradients and variables. `around_clipping` is called within it, and gets only the
    gradients.
    """
    wrap(optimizer_class, "_backend_apply_gradients", around_update)
    wrap(optimizer_class, "_clip_gradients", around_clipping)


def wrap_unscaling(loss_scaling_class: type, wrapper: Function) -> None:
    wrap(loss_scaling_class, "_unscale_grads", wrapper)
