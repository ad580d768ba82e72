"""What Keras 3 does differently inside a step of `tfwire.distribute`'s strategy, and only there."""

import contextvars
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tfwire import _batch_norm, _global_batch, _private
from tfwire._context import setting

Tensor: TypeAlias = Any
Function = Callable[..., Any]

# The distance between the random seeds of two workers.
_SEED_STRIDE = 1_000_003


@dataclass
class _Step:
    fraction: Tensor | None
    """This worker's fraction of the batch's rows.

    It is None outside a model's step, where the caller scales the loss as TensorFlow asks.
    """
    are_gradients_summed: bool = False
    normalized_alone: dict[int, Any] = field(default_factory=dict)
    """The batch normalizations that have used this worker's moments, by their ids."""


_step = contextvars.ContextVar[_Step | None]("step", default=None)
_is_building = contextvars.ContextVar("is_building", default=False)


def is_in_model_step() -> bool:
    step = _step.get()
    return step is not None and step.fraction is not None


def is_building() -> bool:
    return _is_building.get()


def model_of(function: Function) -> Any:
    model = getattr(function, "__self__", None)
    return (
        model if isinstance(model, keras.Model) and function in (model.train_step, model.test_step) else None
    )


def wrap(function: Function, *, is_of_model: bool) -> Function:
    def run_step(*arguments: Any, **options: Any) -> Any:
        step = _Step(
            _global_batch.fraction_of(_global_batch.rows_of((arguments, options)), _sum)
            if is_of_model
            else None
        )
        with setting(_step, step):
            result = function(*arguments, **options)
        statistics = [it for layer in step.normalized_alone.values() for it in layer.non_trainable_weights]
        for variable, mean in zip(statistics, _weighted_sum(statistics, step.fraction), strict=True):
            variable.assign(mean)
        return result

    return run_step


@functools.cache
def patch_keras() -> None:
    _private.check_version(keras)
    _private.wrap(keras.optimizers.Optimizer, "apply", _sum_gradients_first)
    _private.wrap(keras.optimizers.LossScaleOptimizer, "apply", _sum_gradients_first)
    _private.wrap_gradient_sum(keras.optimizers.Optimizer, _sum_gradients_once)
    _private.wrap(keras.random.SeedGenerator, "next", _next_seed)
    _private.wrap_loss_reduction(_reduce_loss)
    _private.wrap_moments(keras, _moments)
    _private.wrap_symbolic_build(keras.Model, _build)


def _sum(value: Any) -> Any:
    return tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, value)


def _weighted(value: Tensor, weight: Tensor) -> Tensor:
    """A worker without rows may have NaNs, and contributes zeros."""
    if isinstance(value, tf.IndexedSlices):
        return tf.IndexedSlices(_weighted(value.values, weight), value.indices, value.dense_shape)
    value = tf.convert_to_tensor(value)
    return tf.where(weight > 0, value * tf.cast(weight, value.dtype), tf.zeros_like(value))


def _weighted_sum(values: list[Tensor], fraction: Tensor | None) -> list[Tensor]:
    if not values:
        return []
    return list(_sum(values if fraction is None else [_weighted(it, fraction) for it in values]))


def _sum_gradients_first(
    original: Function, optimizer: Any, grads: Any, trainable_variables: Any = None
) -> Any:
    """Keras sums them only after it has clipped them, accumulated them and looked for an overflow."""
    step = _step.get()
    if step is None or step.are_gradients_summed:
        return original(optimizer, grads, trainable_variables)
    grads = list(grads)
    totals = iter(_weighted_sum([it for it in grads if it is not None], step.fraction))
    step.are_gradients_summed = True
    try:
        return original(
            optimizer, [None if it is None else next(totals) for it in grads], trainable_variables
        )
    finally:
        step.are_gradients_summed = False


def _sum_gradients_once(original: Function, optimizer: Any, pairs: Any) -> Any:
    step = _step.get()
    return pairs if step is not None and step.are_gradients_summed else original(optimizer, pairs)


def _next_seed(original: Function, generator: Any, *arguments: Any, **options: Any) -> Tensor:
    """The generators are mirrored, so all workers would drop the same units."""
    seed = original(generator, *arguments, **options)
    if _step.get() is None:
        return seed
    worker = tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int64)
    return tf.cast(tf.cast(seed, tf.int64) + tf.stack([worker * _SEED_STRIDE, 0]), seed.dtype)


def _reduce_loss(
    original: Function, values: Tensor, sample_weight: Tensor = None, mask: Tensor = None, **options: Any
) -> Tensor:
    loss, step = original(values, sample_weight=sample_weight, mask=mask, **options), _step.get()
    reduction = options.get("reduction", "sum_over_batch_size")
    if step is None or step.fraction is None or reduction in (None, "none"):
        return loss
    return _global_batch.as_mean_over_rows(loss, reduction, mask, sample_weight, step.fraction, _sum)


def _moments(layer: Any, inputs: Tensor, axes: list[int], mask: Tensor) -> list[Tensor] | None:
    step = _step.get()
    if step is None or step.fraction is None:
        return None
    if not layer.synchronized:
        step.normalized_alone[id(layer)] = layer
        return None
    fraction = step.fraction

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def sum_over_workers(sums: Tensor) -> tuple[Tensor, Function]:
        # Each worker's loss is weighted by its fraction. The division undoes the later multiplication of this
        # worker's gradients by its own fraction.
        return _sum(sums), lambda upstream: tf.math.divide_no_nan(
            _sum(_weighted(upstream, fraction)), fraction
        )

    return _batch_norm.global_moments(inputs, axes, mask, sum_over_workers)


def _build(original: Function, *arguments: Any, **options: Any) -> None:
    with setting(_is_building, True):
        original(*arguments, **options)
