"""Optimizers that reduce their gradients first: before clipping, accumulation and loss scaling."""

import copy
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from tfwire.collectives._gradients import Accumulator, Reducer
from tfwire.collectives._kernel import Tensor
from tfwire.collectives._shards import is_sharded, refuse_decisions_by_all_gradients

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

    A Keras optimizer is changed in place, and so keeps its state. It is saved as the plain one that it
    was: after loading, call this on `model.optimizer` again. `register_local_var(variable)` on the
    result leaves a variable that each rank has for itself out of the reduction.

    Args:
        backward_passes_per_step: the gradients of so many calls are added up before they are reduced.
        average_aggregated_gradients: whether that sum is divided by their number.
        **options: `op` (Average), `compression`, `sparse_as_dense`, `gradient_predivide_factor`,
            `process_set`, and `scale_local_gradients`, which divides those by the size of the set.
            Horovod's other options, `name` and `use_locking` too, are accepted and ignored.
    """
    if backward_passes_per_step < 1:
        raise ValueError(f"backward_passes_per_step is {backward_passes_per_step}, and the least is 1")
    reducer = Reducer(**options)
    passes = backward_passes_per_step
    accumulator = Accumulator(passes, average_aggregated_gradients) if passes > 1 else None

    def step(
        self: Any, gradients: Sequence[Tensor], variables: Sequence[Any], apply: Callable[..., Any]
    ) -> Any:
        _refuse_outer_loss_scaling(self)
        if any(map(is_sharded, variables)):
            refuse_decisions_by_all_gradients(self)
        if accumulator is None:
            return apply(reducer.reduce(gradients, variables))
        build(self, variables)
        return accumulator.add(gradients, variables, lambda sums: apply(reducer.reduce(sums, variables)))

    plain: Any = getattr(optimizer, "_tfwire_plain", type(optimizer))

    def apply(self: Any, grads: Iterable[Tensor], trainable_variables: Iterable[Any] | None = None) -> Any:
        variables = list(self._trainable_variables if trainable_variables is None else trainable_variables)
        return step(self, list(grads), variables, lambda reduced: plain.apply(self, reduced, variables))

    def apply_gradients(self: Any, grads_and_vars: Iterable[Any], *arguments: Any, **keywords: Any) -> Any:
        def apply(reduced: Sequence[Tensor]) -> Any:
            return plain.apply_gradients(
                self, list(zip(reduced, variables, strict=True)), *arguments, **keywords
            )

        gradients, variables = _unzip(grads_and_vars)
        return step(self, gradients, variables, apply)

    def compute_gradients(self: Any, *arguments: Any, **keywords: Any) -> list[tuple[Tensor, Any]]:
        gradients, variables = _unzip(plain.compute_gradients(self, *arguments, **keywords))
        return list(zip(reducer.reduce(gradients, variables), variables, strict=True))

    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        # Its programs clip between the two calls, so the first is where they expect the reduction.
        optimizer, hook = copy.copy(optimizer), compute_gradients if accumulator is None else apply_gradients
    elif hasattr(optimizer, "stateless_apply"):
        hook = apply
    elif hasattr(optimizer, "apply_gradients"):
        hook = apply_gradients
    else:
        raise TypeError(f"expected an optimizer of Keras or TensorFlow 1, and got {optimizer!r}")
    # With the plain class's name, so that a saved model loads without tfwire.
    members = {
        "__module__": plain.__module__,
        "_tfwire_plain": plain,
        "register_local_var": lambda _, variable: reducer.keep_local(variable),
        hook.__name__: hook,
    }
    object.__setattr__(optimizer, "__class__", type(plain)(plain.__name__, (plain,), members))
    return optimizer


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    """Has a Keras optimizer make its variables now, and not at its first step."""
    with tf.init_scope():
        if hasattr(optimizer, "_create_all_weights"):
            optimizer._create_all_weights(variables)
        elif hasattr(optimizer, "build") and not getattr(
            optimizer, "built", getattr(optimizer, "_built", False)
        ):
            optimizer.build(variables)


def _refuse_outer_loss_scaling(optimizer: Any) -> None:
    """It skips a step on its own rank's overflow, before any reduction. Nothing but the stack shows it."""
    for frame, _ in traceback.walk_stack(None):
        if "loss_scale" in frame.f_code.co_filename or "autograph_generated" in frame.f_code.co_filename:
            caller = frame.f_locals.get("self")
            if "LossScale" in type(caller).__name__ and getattr(caller, "inner_optimizer", None) is optimizer:
                raise ValueError(
                    "the ranks' gradients must be reduced before they are checked for overflow: write "
                    "hvd.DistributedOptimizer(LossScaleOptimizer(optimizer)), which compile leaves as it is"
                )


def _unzip(pairs: Iterable[tuple[Tensor, Any]]) -> tuple[list[Tensor], list[Any]]:
    pairs = list(pairs)
    return [gradient for gradient, _ in pairs], [variable for _, variable in pairs]
