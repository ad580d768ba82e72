"""A Keras model's weights and optimizers, which of them the ranks share, and copying those."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfwire import _private
from tfwire.collectives import _ops
from tfwire.collectives._distribution import Distribution, distribution_of
from tfwire.collectives._identity import is_local, reduced_in
from tfwire.collectives._shards import is_sharded
from tfwire.collectives._state import broadcast_variables, gather_by_rank
from tfwire.collectives._world import ProcessSet, global_process_set


def optimizers_of(model: Any) -> dict[str, Any]:
    """The optimizers that the model and its layers hold, each once, keyed by where they are held."""
    kinds = tuple(kind for package in _private.keras_packages() for kind in _optimizer_classes(package))
    found: dict[int, tuple[str, Any]] = {}

    def search(place: str, value: Any, depth: int) -> None:
        if isinstance(value, kinds):
            found.setdefault(id(value), (place, value))
        elif depth > 0 and isinstance(value, dict | list | tuple):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                search(f"{place}[{key!r}]", item, depth - 1)

    search("optimizer", getattr(model, "optimizer", None), 1)
    for index, layer in enumerate(_private.layers_of(model)):
        for name, value in sorted(vars(layer).items()):
            if not name.startswith(("_self_", "_compile")):
                search(f"{name} of layer {index}" if index else name, value, 2)
    inner = {id(getattr(optimizer, "inner_optimizer", None)) for _, optimizer in found.values()}
    return dict(entry for key, entry in found.items() if key not in inner)


def distributions_of(model: Any) -> list[Distribution]:
    """The `Distribution` of each of its optimizers that reduces gradients."""
    return [it for it in map(distribution_of, optimizers_of(model).values()) if it is not None]


def _optimizer_classes(package: Any) -> list[type]:
    legacy = [package.optimizers.legacy.Optimizer] if package.__name__ == "tf_keras" else []
    return [package.optimizers.Optimizer, *legacy]


def variables_of_layers(layers: Any) -> list[Any]:
    """The trainable weights of a layer, a list of layers or None."""
    layers = [layers] if hasattr(layers, "trainable_weights") else list(layers or ())
    if not all(hasattr(layer, "trainable_weights") for layer in layers):
        raise ValueError("local_layers must be layers of Keras")
    if unbuilt := [layer.name for layer in layers if not layer.built]:
        raise ValueError(f"the local layer {unbuilt[0]!r} has no weights yet: build the model first")
    return [weight for layer in layers for weight in layer.trainable_weights]


def is_own(variable: Any) -> bool:
    """Whether each rank is meant to have its own value: a table's shard or a local variable."""
    return is_sharded(variable) or is_local(variable)


def process_set_of(model: Any) -> ProcessSet:
    """The ranks that train it together."""
    sets = [it.reducer.process_set for it in distributions_of(model)]
    if not sets and model.built:
        sets = [it for it in map(reduced_in, model.trainable_weights) if it is not None]
    return sets[0] if len({tuple(it.ranks) for it in sets}) == 1 else global_process_set


def local_passes(model: Any) -> int:
    """The backward passes that its optimizers have accumulated, which take no collective."""
    counters = [it.accumulator.counter() for it in distributions_of(model) if it.accumulator is not None]
    return int(sum(read(counters))) if counters else 0


def rate_of(optimizer: Any) -> list[Any]:
    """A list with the variable of its learning rate, or an empty one."""
    rate = getattr(optimizer, "learning_rate", None)
    return [rate] if isinstance(_private.unwrapped(rate), tf.Variable) else []


def variables_of(optimizer: Any) -> list[Any]:
    """Some optimizers have them as a property, and others as a method."""
    variables = optimizer.variables
    return list(variables if isinstance(variables, list | tuple) else variables())


def state_of(optimizer: Any, left_out: Iterable[Any]) -> list[Any]:
    """Its variables, except its learning rate and its slots for the variables `left_out`."""
    variables = variables_of(optimizer)
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    slots = [slot for variable in left_out for slot in _private.slots_of(inner, variable).values()]
    excluded = {id(_private.unwrapped(it)) for it in [*slots, *rate_of(optimizer)]}
    variables = [it for it in variables if id(_private.unwrapped(it)) not in excluded and not is_sharded(it)]
    distribution = distribution_of(optimizer)
    if distribution is not None and distribution.accumulator is not None:
        variables.append(distribution.accumulator.counter())
    return variables + _private.loss_scale_variables(optimizer)


def shared_state(model: Any, optimizers: Iterable[Any]) -> list[Any]:
    """The weights, and these optimizers' variables, that are to be the same at every rank."""
    own = [it for it in model.weights if is_own(it)]
    variables = [it for it in model.weights if not is_own(it)]
    for optimizer in optimizers:
        variables += [*state_of(optimizer, own), *rate_of(optimizer)]
    return variables


def copy_state(
    model: Any,
    root: int,
    process_set: ProcessSet = global_process_set,
    optimizers: dict[str, Any] | None = None,
) -> None:
    """Gives every rank the weights and the optimizers' state of `root`, except local variables and shards."""
    optimizers, weights = optimizers or optimizers_of(model), model.weights
    trained = {
        place: [index for index, it in enumerate(weights) if _private.has_state_for(optimizer, it)]
        for place, optimizer in optimizers.items()
    }
    found = gather_by_rank((len(weights), trained), "optimizers of the model", process_set)
    of_ranks = {sender: indices for sender, (_, indices) in found.items()}
    if root not in found or len({count for count, _ in found.values()}) > 1:
        raise ValueError(
            "the ranks' models have different weights, or none. If a rank may get no batch, build the model "
            "before fit"
        )
    places = [place for place in of_ranks[root] if all(place in it for it in of_ranks.values())]
    for place in places:
        # Only some may have loaded a checkpoint, or have taken a step.
        indices = next((it[place] for it in [of_ranks[root], *of_ranks.values()] if it[place]), [])
        if indices or _private.is_legacy_optimizer(optimizers[place]):
            _private.build_optimizer(optimizers[place], [weights[index] for index in indices])
    copy(shared_state(model, [optimizers[it] for it in places]), root, process_set)
    refresh_constants(model)


def refresh_constants(model: Any) -> None:
    """Updates the constants that layers derive from their weights, after those have been assigned."""
    for layer in _adapted_layers(model):
        # Normalization keeps constants beside its weights.
        if layer.weights and hasattr(layer, "adapt_mean") and tf.executing_eagerly():
            layer.finalize_state()


def vocabularies(model: Any) -> dict[int, tuple[str, np.ndarray]]:
    """What preprocessing layers have learnt and keep in no weight, with their names."""
    found = {}
    for index, layer in enumerate(_adapted_layers(model)):
        if hasattr(layer, "get_vocabulary"):
            found[index] = layer.name, np.array(layer.get_vocabulary(), object)
        elif hasattr(layer, "bin_boundaries"):
            found[index] = layer.name, np.array(layer.bin_boundaries, object)
    return found


def _adapted_layers(model: Any) -> list[Any]:
    return [it for it in _private.layers_of(model) if it.built and hasattr(it, "adapt")]


def copy(variables: Sequence[Any], root: int, process_set: ProcessSet) -> None:
    """Broadcasts the variables now, even if tf-keras has them in a session."""
    if tf.executing_eagerly():
        broadcast_variables(variables, root, process_set)
    elif variables:
        write(variables, broadcast_values(read(variables), root, process_set))


def broadcast_values(values: Sequence[np.ndarray], root: int, process_set: ProcessSet) -> list[np.ndarray]:
    with _private.eagerly():
        return [it.numpy() for it in _ops.grouped_broadcast(values, root, process_set, name="values")]


def read(variables: Sequence[Any]) -> list[np.ndarray]:
    if tf.executing_eagerly():
        return [np.asarray(_private.host_memory(tf.convert_to_tensor(it))) for it in variables]
    return [np.asarray(it) for it in _session_backend().batch_get_value(variables)]


def write(variables: Sequence[Any], values: Sequence[Any]) -> None:
    """Assigns to variables in tf-keras's session."""
    _session_backend().batch_set_value(list(zip(variables, values, strict=True)))


def _session_backend() -> Any:
    import tf_keras

    return tf_keras.backend
