"""The internals of tf.data."""

import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.data.util import structure
from tensorflow.python.eager import context

from tfwire._private.patching import overrides


def variant_of(dataset: Any) -> Any:
    return dataset._variant_tensor


def datasets_within(dataset: Any) -> Iterator[Any]:
    """The dataset, and all the datasets that it is made from."""
    yield dataset
    for source in dataset._inputs():
        yield from datasets_within(source)


def flat_structure(dataset: Any) -> dict[str, Any]:
    return dict(dataset._flat_structure)


def local_options(dataset: Any) -> Any:
    return dataset._options_attr


@overrides("_next_internal")
class RemoteIterator(OwnedIterator):  # type: ignore[misc]
    """An iterator that waits for each element before decoding it.

    Otherwise the end of a remote dataset would be raised as an InternalError.
    """

    def _next_internal(self) -> Any:
        if not tf.executing_eagerly():
            return super()._next_internal()
        # Leaving the block waits.
        with context.execution_mode(context.SYNC):
            components = tf.raw_ops.IteratorGetNext(
                iterator=self._iterator_resource,
                output_types=self._flat_output_types,
                output_shapes=self._flat_output_shapes,
            )
        return structure.from_compatible_tensor_list(self.element_spec, components)


def shuffles_without_a_seed(dataset: Any) -> bool:
    """Whether it shuffles without a seed, and has no files by which TensorFlow could shard it."""
    stages = [dataset]
    for stage in stages:
        stages += stage._inputs()
    if any(re.search("Interleave|FlatMap|Record|TextLine|Csv", type(it).__name__) for it in stages):
        return False
    shuffles = [it for it in stages if type(it).__name__ == "_ShuffleDataset"]
    return any(tf.get_static_value(it._seed) == tf.get_static_value(it._seed2) == 0 for it in shuffles)
