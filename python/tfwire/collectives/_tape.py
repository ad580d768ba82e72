"""Gradient tapes whose gradients are reduced over the ranks."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tfwire.collectives import _keras
from tfwire.collectives._gradients import Reducer
from tfwire.collectives._kernel import Tensor
from tfwire.collectives._models import variables_of_layers


class DistributedGradientTape:
    """Wraps a `tf.GradientTape`, so that its `gradient` is reduced over the ranks.

    The options are those of `DistributedOptimizer`, except `backward_passes_per_step` and
    `average_aggregated_gradients`.
    """

    def __init__(self, gradtape: Any, **options: Any) -> None:
        _keras.patch()
        self._tape, self._reducer = gradtape, Reducer(**options)

    def gradient(
        self, target: Tensor, sources: Any, *arguments: Any, use_generic_names: bool = False, **options: Any
    ) -> Any:
        """As `tf.GradientTape.gradient`. `use_generic_names` matches the sources by their order alone."""
        gradients = self._tape.gradient(target, sources, *arguments, **options)
        variables = tf.nest.flatten(sources)
        own = self._reducer.local_gradients(tf.nest.flatten(gradients), variables)
        return tf.nest.pack_sequence_as(
            gradients, self._reducer.reduce(own, variables, by_order=use_generic_names)
        )

    def get_local_and_global_gradients(
        self, target: Tensor, sources: Iterable[Any], *arguments: Any, **options: Any
    ) -> tuple[list[tuple[Any, Tensor]], list[tuple[Any, Tensor]]]:
        """As `gradient`, in pairs of source and gradient: those of the local sources, and then the others."""
        sources = list(sources)
        pairs = list(zip(sources, self.gradient(target, sources, *arguments, **options), strict=True))
        local = [pair for pair in pairs if self._reducer.is_local(pair[0])]
        return local, [pair for pair in pairs if not self._reducer.is_local(pair[0])]

    def register_local_source(self, source: Any) -> None:
        """Marks a variable of which each rank has its own value, so that its gradient is not reduced."""
        self._reducer.keep_local(source)

    def __enter__(self) -> "DistributedGradientTape":
        self._tape.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._tape.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tape, name)


def PartialDistributedGradientTape(
    gradtape: Any, *, local_layers: Any = None, **options: Any
) -> DistributedGradientTape:
    """A `DistributedGradientTape` for a model whose `local_layers` are not shared between the ranks."""
    tape = DistributedGradientTape(gradtape, **options)
    for variable in variables_of_layers(local_layers):
        tape.register_local_source(variable)
    return tape
