"""How a distributed optimizer reduces gradients, before Keras clips, accumulates or unscales them."""

import contextvars
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tfwire import _private
from tfwire._context import setting
from tfwire.collectives import _clipping
from tfwire.collectives._accumulator import Accumulator
from tfwire.collectives._gradients import Reducer
from tfwire.collectives._kernel import Tensor
from tfwire.collectives._shards import is_sharded

Apply = Callable[[list[Tensor], list[Any]], Any]

# Set while reduced gradients are applied, which an inner optimizer must not reduce again.
_are_reduced = contextvars.ContextVar("are_reduced", default=False)


@dataclass
class Distribution:
    reducer: Reducer
    accumulator: Accumulator | None
    counts_every_pass: bool = False

    def apply(
        self,
        plain: Callable[..., Any],
        optimizer: Any,
        grads: Iterable[Tensor],
        trainable_variables: Any = None,
    ) -> Any:
        """For Keras 3."""
        variables = (
            _private.built_for(optimizer) if trainable_variables is None else list(trainable_variables)
        )
        return self._step(optimizer, list(grads), variables, lambda *both: plain(optimizer, *both), None)

    def apply_gradients(
        self,
        plain: Callable[..., Any],
        optimizer: Any,
        grads_and_vars: Iterable[Any],
        *more: Any,
        **options: Any,
    ) -> Any:
        """For the optimizers of tf-keras and TensorFlow 1."""

        def apply(gradients: list[Tensor], variables: list[Any]) -> Any:
            return plain(optimizer, list(zip(gradients, variables, strict=True)), *more, **options)

        global_step = options.get("global_step", more[0] if more else None)
        return self._step(optimizer, *_unzip(grads_and_vars), apply, global_step)

    def compute_gradients(self, plain: Callable[..., Any], *arguments: Any, **options: Any) -> list[Any]:
        gradients, variables = _unzip(plain(*arguments, **options))
        return list(zip(self.reducer.reduce(gradients, variables), variables, strict=True))

    def _step(
        self, optimizer: Any, gradients: list[Tensor], variables: list[Any], apply: Apply, global_step: Any
    ) -> Any:
        if _are_reduced.get():
            return apply(gradients, variables)
        gradients = self.reducer.local_gradients(gradients, variables)
        known = _private.built_for(optimizer)
        if self.reducer.missing_as_zero:
            given = {id(_private.unwrapped(it)) for it in variables}
            others = [it for it in known if id(_private.unwrapped(it)) not in given]
            others = [it for it in others if it.trainable and self.reducer.needs_zero_gradient(it)]
            gradients, variables = gradients + [None] * len(others), variables + others

        def reduce_and_apply(own: Sequence[Tensor]) -> Any:
            reduced = self.reducer.reduce(own, variables, known)
            if not _private.is_keras3_optimizer(optimizer) and any(map(is_sharded, variables)):
                reduced = _clipping.clip_tables(optimizer, reduced, variables)
            with setting(_are_reduced, True):
                return apply(reduced, variables)

        def count_pass() -> Any:
            if not self.counts_every_pass:
                return None
            counter = global_step if _private.is_v1_optimizer(optimizer) else _private.step_counter(optimizer)
            return None if counter is None else _private.unwrapped(counter).assign_add(1, read_value=False)

        if self.accumulator is None:
            return reduce_and_apply(gradients)
        if not _private.is_v1_optimizer(optimizer):
            _private.build_optimizer(optimizer, variables)
        return self.accumulator.add(gradients, variables, reduce_and_apply, count_pass)


def distribution_of(optimizer: Any) -> Distribution | None:
    """The `Distribution` of an optimizer, or of the one inside a LossScaleOptimizer."""
    own: Distribution | None = getattr(type(optimizer), "_tfwire_distribution", None)
    inner = getattr(optimizer, "inner_optimizer", None)
    return own if own is not None or inner is None else distribution_of(inner)


def _unzip(pairs: Iterable[tuple[Tensor, Any]]) -> tuple[list[Tensor], list[Any]]:
    pairs = list(pairs)
    return [gradient for gradient, _ in pairs], [variable for _, variable in pairs]
