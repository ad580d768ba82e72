"""Turning optimizers into ones that reduce their gradients."""

import copy
from collections.abc import Iterable
from typing import Any, TypeVar

import tensorflow as tf

from tfwire import _private
from tfwire.collectives import _keras
from tfwire.collectives._accumulator import Accumulator
from tfwire.collectives._distribution import Distribution, distribution_of
from tfwire.collectives._gradients import Reducer
from tfwire.collectives._models import optimizers_of, variables_of_layers
from tfwire.collectives._ops import Compression, Compressor

T = TypeVar("T")


def DistributedOptimizer(
    optimizer: T,
    name: str | None = None,
    *,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    use_locking: bool = False,
    **options: Any,
) -> T:
    """Has an optimizer of Keras 3, tf-keras or TensorFlow 1 reduce its gradients over the ranks.

    A Keras optimizer is changed in place, and so keeps its state. A saved model has the plain optimizer, so
    load it with `load_model`, which wraps it again. If each rank is to have its own value of a variable, call
    `register_local_var(variable)` on the result. That leaves it out of the reduction, and out of the
    callbacks' broadcasts.

    Args:
        name: the same at every rank. Optimizers that take their steps on several threads each need one.
        backward_passes_per_step: the gradients of this many calls are added up before they are reduced.
        average_aggregated_gradients: whether that sum is divided by their number.
        **options: `op` (Average), `compression`, `sparse_as_dense`, `gradient_predivide_factor`,
            `process_set`, and `scale_local_gradients`, which divides the gradients of local variables by the
            number of ranks. With `missing_as_zero` the ranks may use different variables in a step, and with
            `use_generic_names` variables are matched by their order alone. With `weight_by_samples`, each
            sample counts equally in `fit` of Keras 3, even if the ranks' batches differ in size, and also for
            embedding tables. Horovod's other options, including `use_locking`, are accepted and ignored.
    """
    if backward_passes_per_step < 1:
        raise ValueError(f"backward_passes_per_step must be at least 1, and is {backward_passes_per_step}")
    passes = backward_passes_per_step
    accumulator = Accumulator(passes, average_aggregated_gradients) if passes > 1 else None
    distribution = Distribution(Reducer(name=name, **options), accumulator)

    if _private.is_v1_optimizer(optimizer):
        # TensorFlow 1 programs clip between `compute_gradients` and `apply_gradients`, so they expect the
        # first of the two to reduce.
        optimizer, method = copy.copy(optimizer), "apply_gradients" if accumulator else "compute_gradients"
    elif _private.is_keras3_optimizer(optimizer):
        method = "apply"
    elif hasattr(optimizer, "apply_gradients"):
        method = "apply_gradients"
    else:
        raise TypeError(f"expected an optimizer of Keras or TensorFlow 1, and got {optimizer!r}")
    plain: Any = getattr(optimizer, "_tfwire_plain", type(optimizer))

    def hook(*arguments: Any, **keywords: Any) -> Any:
        return getattr(distribution, method)(
            _private.autographed(getattr(plain, method)), *arguments, **keywords
        )

    # With the plain class's name, so that a saved model loads without tfwire.
    members = {
        "__module__": plain.__module__,
        "_tfwire_plain": plain,
        "_tfwire_distribution": distribution,
        "register_local_var": lambda _, variable: distribution.reducer.keep_local(variable),
        method: hook,
    }
    object.__setattr__(optimizer, "__class__", type(plain)(plain.__name__, (plain,), members))
    _keras.note_wrapping()
    return optimizer


def PartialDistributedOptimizer(
    optimizer: T, name: str | None = None, *, local_layers: Any = None, **options: Any
) -> T:
    """A `DistributedOptimizer` for a model whose `local_layers` are not shared between the ranks."""
    distributed: Any = DistributedOptimizer(optimizer, name, **options)
    for variable in variables_of_layers(local_layers):
        distributed.register_local_var(variable)
    result: T = distributed
    return result


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Compressor = Compression.none,
    legacy_opts: bool = False,
    **options: Any,
) -> Any:
    """Loads a Keras model, and gives its optimizers to `DistributedOptimizer`, with `options`."""
    objects = {it.__name__: it for it in custom_optimizers or ()} | (custom_objects or {})
    model = tf.keras.models.load_model(filepath, custom_objects=objects)
    for optimizer in optimizers_of(model).values():
        if distribution_of(optimizer) is None:
            DistributedOptimizer(optimizer, compression=compression, **options)
    return model
