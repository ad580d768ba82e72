"""The changes to Keras's classes. Each does nothing for a program that does not use the collectives."""

import contextvars
import functools
import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import tensorflow as tf

from tfwire import _batch_norm, _private
from tfwire._context import setting
from tfwire.collectives import _callback_list, _clipping, _lockstep, _ops, _weighting
from tfwire.collectives._distribution import distribution_of
from tfwire.collectives._kernel import Tensor
from tfwire.collectives._models import distributions_of, process_set_of
from tfwire.collectives._world import ProcessSet, global_process_set, is_initialized
from tfwire.collectives.elastic import _progress

# The ranks that share the batch of the step that is being traced or run, or None if this one trains alone.
_batch_ranks = contextvars.ContextVar[ProcessSet | None]("batch_sharers", default=global_process_set)
_wrapping_numbers = itertools.count(1)
_last_wrapping = 0


@tf.keras.utils.register_keras_serializable("tfwire")
class SyncBatchNormalization(tf.keras.layers.BatchNormalization):  # type: ignore[misc]
    """`BatchNormalization(synchronized=True)`: it uses the moments of all ranks' batches."""

    def __init__(self, fused: bool | None = False, **options: Any) -> None:
        if fused is not False:
            raise ValueError("SyncBatchNormalization cannot be fused")
        super().__init__(**options | {"synchronized": True})


def patch() -> None:
    """Call it again whenever another Keras may have been imported."""
    for package in _private.keras_packages():
        _patch(package)


def note_wrapping() -> None:
    global _last_wrapping
    patch()
    _last_wrapping = next(_wrapping_numbers)


@functools.cache
def _patch(package: ModuleType) -> None:
    _private.wrap(package.callbacks.CallbackList, "set_model", _callback_list.set_model)
    _private.wrap(package.Model, "make_train_function", _make_train_function)
    _private.wrap_moments(package, _moments)
    _progress.patch(package)
    loss_scaling = package.mixed_precision.LossScaleOptimizer
    if package.__name__ == "keras":
        for module in (_clipping, _lockstep, _weighting):
            module.patch(package)
        _private.wrap(loss_scaling, "apply", functools.partial(_reduce_before_loss_scaling, "apply"))
    else:
        for kind in loss_scaling.__subclasses__():
            hook = functools.partial(_reduce_before_loss_scaling, "apply_gradients")
            _private.wrap(kind, "apply_gradients", hook)


def _reduce_before_loss_scaling(
    method: str, original: Callable[..., Any], optimizer: Any, *arguments: Any, **options: Any
) -> Any:
    """Reduces the gradients first, so that all ranks skip the same steps on an overflow.

    `compile` wraps the user's optimizer in a LossScaleOptimizer, which would see them first.
    """
    distribution = distribution_of(optimizer.inner_optimizer)
    if distribution is None:
        return original(optimizer, *arguments, **options)
    return getattr(distribution, method)(original, optimizer, *arguments, **options)


def _make_train_function(original: Callable[..., Any], model: Any, force: bool = False) -> Any:
    """Traces anew if an optimizer has been wrapped since."""
    wrapping, traced_with = vars(model).get("_tfwire_traced", (0, ()))
    if wrapping != _last_wrapping:
        current = tuple(distributions_of(model))
        force = force or list(map(id, current)) != list(map(id, traced_with))
        vars(model)["_tfwire_traced"] = (_last_wrapping, current)
    before = model.train_function
    result = original(model, force)
    if model.train_function is before or not is_initialized() or not _has_synchronized_layers(model):
        return result

    is_custom = not type(model).train_step.__module__.startswith(("keras.", "tf_keras."))
    is_alone = not is_custom and not distributions_of(model)
    batch_ranks, step = None if is_alone else process_set_of(model), model.train_function

    def train_function(*arguments: Any) -> Any:
        with setting(_batch_ranks, batch_ranks):
            return step(*arguments)

    model.train_function = train_function
    return train_function


def _has_synchronized_layers(model: Any) -> bool:
    return any(getattr(layer, "synchronized", False) for layer in _private.layers_of(model))


def _moments(layer: Any, inputs: Tensor, axes: list[int], mask: Tensor) -> list[Tensor] | None:
    batch_ranks = _batch_ranks.get()
    if not layer.synchronized or batch_ranks is None or tf.distribute.has_strategy() or not is_initialized():
        return None
    if not batch_ranks.included():
        return None

    def sum_over_ranks(sums: Tensor) -> Tensor:
        # The name scope is ignored because it has the layer's name, which may differ between the ranks.
        return _ops.allreduce(
            sums, op=_ops.Sum, name="moments", process_set=batch_ranks, ignore_name_scope=True
        )

    return _batch_norm.global_moments(inputs, axes, mask, sum_over_ranks)
