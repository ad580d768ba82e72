"""For `weight_by_samples`: scales the loss of a Keras 3 step by this rank's fraction of the batch's rows."""

import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tfwire import _global_batch, _private
from tfwire.collectives import _ops
from tfwire.collectives._kernel import Tensor
from tfwire.collectives._shards import values_of, with_values

Function = Callable[..., Any]


@dataclass
class Step:
    fraction: Any
    """A variable, since the step is traced once."""
    is_weighted: bool
    has_weighted_loss: bool = False


# The step that is being traced or run.
current = contextvars.ContextVar[Step | None]("step", default=None)


def patch(keras: Any) -> None:
    for optimizer in (keras.optimizers.Optimizer, keras.optimizers.LossScaleOptimizer):
        _private.wrap(optimizer, "scale_loss", _scale_loss)
    _private.wrap_loss_reduction(_reduce_loss)


def check_loss_is_weighted() -> None:
    step = current.get()
    if step is None or not step.has_weighted_loss:
        raise ValueError(
            "weight_by_samples is for fit in Keras 3, whose train_step must take the gradient of "
            "optimizer.scale_loss(loss). In a loop of your own, divide the sum of the samples' losses by "
            "their number at all ranks, and pass op=hvd.Sum"
        )


def zero_without_rows(gradient: Tensor) -> Tensor:
    """A mean over no rows is NaN, and batch normalization passes that on to its gradients."""
    step, values = current.get(), values_of(gradient)
    if step is None:
        return gradient
    return with_values(gradient, tf.where(step.fraction > 0, values, tf.zeros([], values.dtype)))


def _scale_loss(original: Function, optimizer: Any, loss: Tensor) -> Tensor:
    step = current.get()
    if step is not None and step.is_weighted:
        step.has_weighted_loss = True
        loss *= tf.cast(step.fraction, loss.dtype)
    return original(optimizer, loss)


def _reduce_loss(
    original: Function, values: Tensor, sample_weight: Tensor = None, mask: Tensor = None, **options: Any
) -> Tensor:
    loss, step = original(values, sample_weight=sample_weight, mask=mask, **options), current.get()
    reduction = options.get("reduction", "sum_over_batch_size")
    if step is None or reduction in (None, "none"):
        return loss
    if not step.is_weighted:
        # Keras leaves the losses of no rows unreduced.
        return tf.reduce_sum(loss) if loss.shape.rank else loss
    return _global_batch.as_mean_over_rows(
        loss, reduction, mask, sample_weight, step.fraction, _sum_over_ranks
    )


def _sum_over_ranks(count: Tensor) -> Tensor:
    return _ops.allreduce(count, op=_ops.Sum, name="weights of the loss", ignore_name_scope=True)
