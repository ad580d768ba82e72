"""Clipping by norm and loss scaling, for the gradients of sharded tables.

Both depend on the whole gradient. A rank that looked only at its shard would decide differently from the
other ranks.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfwire import _private
from tfwire._context import setting
from tfwire.collectives import _ops, _world
from tfwire.collectives._kernel import Tensor
from tfwire.collectives._shards import is_sharded, merged, values_of, with_values

Function = Callable[..., Any]

# For each gradient that an optimizer of Keras 3 is applying, whether it is a table's.
_are_sharded = contextvars.ContextVar[Sequence[bool]]("are_sharded", default=())


def patch(keras: Any) -> None:
    optimizer, loss_scaling = keras.optimizers.Optimizer, keras.optimizers.LossScaleOptimizer
    _private.wrap_update(optimizer, _note_variables, _clip)
    _private.wrap(loss_scaling, "apply", _note_variables)
    _private.wrap(loss_scaling, "check_finite", _check_finite)
    _private.wrap_unscaling(loss_scaling, _unscale)


def clip_tables(optimizer: Any, gradients: list[Tensor], variables: Sequence[Any]) -> list[Tensor]:
    """Clips the tables' gradients for tf-keras, so that its own `clipnorm` finds nothing left to clip."""
    if getattr(optimizer, "global_clipnorm", None) or hasattr(optimizer, "inner_optimizer"):
        raise ValueError(
            "with sharded tables, global_clipnorm and LossScaleOptimizer need an optimizer of Keras 3: "
            "use one, or clipnorm or clipvalue"
        )
    places = [at for at, it in enumerate(variables) if is_sharded(it) and gradients[at] is not None]
    if not places or not getattr(optimizer, "clipnorm", None):
        return gradients
    clipped = _clipped([gradients[at] for at in places], [True] * len(places), optimizer.clipnorm, False)
    by_place = dict(zip(places, clipped, strict=True))
    return [by_place.get(at, it) for at, it in enumerate(gradients)]


def _note_variables(original: Function, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    variables = _private.built_for(optimizer) if trainable_variables is None else trainable_variables
    with setting(_are_sharded, [is_sharded(it) for it in variables]):
        return original(optimizer, grads, trainable_variables)


def _clip(original: Function, optimizer: Any, gradients: list[Tensor]) -> Any:
    are_sharded, limit = _are_sharded.get(), optimizer.clipnorm or optimizer.global_clipnorm
    if not any(are_sharded) or not (limit or optimizer.clipvalue):
        return original(optimizer, gradients)
    if limit:
        return _clipped(gradients, are_sharded, limit, not optimizer.clipnorm)
    return original(optimizer, _with_tables_merged(gradients, are_sharded))


def _clipped(gradients: list[Tensor], are_sharded: Sequence[bool], limit: float, is_global: bool) -> Any:
    gradients = _with_tables_merged(gradients, are_sharded)
    own = tf.stack([tf.reduce_sum(tf.square(tf.cast(values_of(it), tf.float32))) for it in gradients])
    squares = tf.where(are_sharded, _sum_over_ranks(own, "norms of the gradients"), own)
    norms = tf.sqrt(tf.fill([len(gradients)], tf.reduce_sum(squares)) if is_global else squares)
    factors = tf.unstack(limit / tf.maximum(norms, limit))
    return [_times(it, factor) for it, factor in zip(gradients, factors, strict=True)]


def _with_tables_merged(gradients: list[Tensor], are_sharded: Sequence[bool]) -> list[Tensor]:
    pairs = zip(gradients, are_sharded, strict=True)
    return [merged(it) if is_table and isinstance(it, tf.IndexedSlices) else it for it, is_table in pairs]


def _check_finite(original: Function, optimizer: Any, grads: Any) -> Tensor:
    if not any(_are_sharded.get()):
        return original(optimizer, grads)
    overflows = tf.cast(~original(optimizer, [values_of(it) for it in grads]), tf.int32)
    return tf.equal(_sum_over_ranks(overflows, "overflows of the gradients"), 0)


def _unscale(original: Function, optimizer: Any, grads: Any, variables: Any) -> Any:
    """Keras would make a table's gradient dense."""
    given = [values_of(it) if is_sharded(of) else it for it, of in zip(grads, variables, strict=True)]
    results = zip(grads, original(optimizer, given, variables), variables, strict=True)
    return [with_values(old, new) if is_sharded(of) else new for old, new, of in results]


def _times(gradient: Tensor, factor: Tensor) -> Tensor:
    values = values_of(gradient)
    return with_values(gradient, values * tf.cast(factor, values.dtype))


def _sum_over_ranks(tensor: Tensor, name: str) -> Tensor:
    if not _world.is_initialized():
        return tensor
    # The name scope is ignored because it has the optimizer's name, which may differ between the ranks.
    return _ops.allreduce(tensor, op=_ops.Sum, name=name, ignore_name_scope=True)
