"""Reducing a model's gradients over the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tfwire import _private
from tfwire.collectives import _identity, _kernel, _ops, _weighting
from tfwire.collectives._identity import Names, quoted
from tfwire.collectives._kernel import Tensor
from tfwire.collectives._ops import Average, Compression, Compressor, Reduction, Sum
from tfwire.collectives._shards import is_sharded
from tfwire.collectives._world import ProcessSet, global_process_set

# Large enough that an op's overhead is negligible, and small enough that the last bucket finishes soon.
_BUCKET_BYTES = 2 << 20
_MISMATCH_ADVICE = (
    "the ranks have gradients for different variables. If they are meant to, pass missing_as_zero=True, and "
    "give each the same list. If only the names differ, broadcast the variables first"
)


@dataclass
class Reducer:
    """How gradients are reduced. The names are Horovod's, where it has the option."""

    compression: Compressor = Compression.none
    sparse_as_dense: bool = False
    op: Reduction = Average
    gradient_predivide_factor: float = 1.0
    process_set: ProcessSet = global_process_set
    scale_local_gradients: bool = True
    missing_as_zero: bool = False
    weight_by_samples: bool = False
    use_generic_names: bool = False
    name: str | None = None
    # Horovod's options that are accepted and ignored.
    num_groups: int = 0
    groups: object = None
    device_dense: str = ""
    device_sparse: str = ""
    _local: dict[int, Any] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.op = _ops.as_reduction(self.op or Average)
        if self.weight_by_samples:
            if self.op not in (Average, Sum) or self.process_set is not global_process_set:
                raise ValueError(
                    "weight_by_samples adds up the gradients of all ranks: give no op or process_set"
                )
            self.op, self.scale_local_gradients = Sum, False
        if self.gradient_predivide_factor != 1 and self.op is not Average:
            raise ValueError("gradient_predivide_factor needs op=Average")

    def keep_local(self, variable: Any) -> None:
        self._local[id(_private.unwrapped(variable))] = variable
        if _identity.is_variable(variable):
            _identity.record_of(variable).is_local = True

    def is_local(self, variable: Any) -> bool:
        return id(_private.unwrapped(variable)) in self._local

    def reduce(
        self,
        gradients: Sequence[Tensor],
        variables: Sequence[Any],
        known: Sequence[Any] = (),
        by_order: bool = False,
    ) -> list[Tensor]:
        """`known` are all the variables that might have been given, if there is such a list."""
        reduced, shared = list(gradients), {}
        for index, (gradient, variable) in enumerate(zip(gradients, variables, strict=True)):
            if is_sharded(variable) or (gradient is None and not self.needs_zero_gradient(variable)):
                continue
            if not self.is_local(variable):
                shared[index] = self._prepared(gradient, variable)
            elif self.scale_local_gradients:
                reduced[index] = tf.scalar_mul(1 / self.process_set.size(), gradient)
        for variable in filter(_identity.is_variable, (variables[index] for index in shared)):
            _identity.record_of(variable).reduced_in = self.process_set
        if self.process_set._ranks and not self.process_set.included():
            return reduced

        if by_order or self.use_generic_names:
            names = [Names(f"source {index}", f"source {index}") for index in range(len(variables))]
        else:
            names = _identity.names_of(variables, known)
        for index, total in self._exchange(shared, names, variables).items():
            reduced[index] = total
        return reduced

    def local_gradients(self, gradients: Sequence[Tensor], variables: Sequence[Any]) -> list[Tensor]:
        """This rank's contribution to the gradients of one backward pass."""
        if self.weight_by_samples:
            _weighting.check_loss_is_weighted()
        pairs = zip(gradients, variables, strict=True)
        return [it if it is None or is_sharded(of) else _weighting.zero_without_rows(it) for it, of in pairs]

    def needs_zero_gradient(self, variable: Any) -> bool:
        """Whether it gets a gradient of zero if it has none."""
        is_own = is_sharded(variable) or self.is_local(variable)
        dtype = tf.as_dtype(variable.dtype)
        return self.missing_as_zero and not is_own and (dtype.is_floating or dtype.is_complex)

    def _prepared(self, gradient: Tensor, variable: Any) -> Tensor:
        if gradient is None:
            return tf.zeros(tf.shape(variable), tf.as_dtype(variable.dtype).base_dtype)
        # A rank without a gradient cannot know that the others' is sparse, and XLA needs fixed shapes.
        stays_sparse = not (self.sparse_as_dense or self.missing_as_zero or _private.is_in_xla())
        return (
            gradient
            if stays_sparse and isinstance(gradient, tf.IndexedSlices)
            else _kernel.as_tensor(gradient)
        )

    def _exchange(
        self, gradients: dict[int, Tensor], names: Sequence[Names], variables: Sequence[Any]
    ) -> dict[int, Tensor]:
        order = sorted(gradients, key=lambda index: names[index].order())
        labels = {index: f"of {names[index].label()} ({place})" for place, index in enumerate(order)}
        sparse = [index for index in order if isinstance(gradients[index], tf.IndexedSlices)]
        forms = dict.fromkeys(sparse, " (sparse)")
        items = "\n".join(quoted(names[index].own) + forms.get(index, "") for index in order)
        aliases = "\n".join(quoted(names[index].alias) + forms.get(index, "") for index in order)

        key, ranks = _kernel.unique_name(self.name or "gradients"), self.process_set._ranks
        factors = (1 / self.gradient_predivide_factor, self.gradient_predivide_factor)
        totals = {}
        with tf.control_dependencies(_kernel.compare(key, items, aliases, _MISMATCH_ADVICE, ranks)):
            for index in sparse:
                component_labels = [f"{labels[index]}: {component}" for component in ("values", "indices")]
                where: dict[str, Any] = {"name": key, "ranks": ranks, "labels": component_labels}
                totals[index] = _ops.reduce_slices(gradients[index], self.op, factors, **where)
            dense = {index: it for index, it in gradients.items() if index not in forms}
            for bucket in _buckets(dense, variables):
                where = {"name": key, "ranks": ranks, "labels": [labels[index] for index in bucket]}
                tensors = [dense[index] for index in bucket]
                reduced = _ops.reduce("allreduce", tensors, self.op, self.compression, factors, **where)
                totals.update(zip(bucket, reduced, strict=True))
        return totals


def _buckets(gradients: dict[int, Tensor], variables: Sequence[Any]) -> list[list[int]]:
    """Groups the gradients from the last on, so that one bucket is reduced while the next is computed."""
    # Eagerly all have been computed, and XLA does one call at a time.
    if tf.executing_eagerly() or _private.is_in_xla():
        return [list(gradients)]
    buckets: list[list[int]] = []
    held = _BUCKET_BYTES
    for index, gradient in reversed(gradients.items()):
        if held >= _BUCKET_BYTES:
            buckets.append([])
            held = 0
        buckets[-1].append(index)
        held += (tf.TensorShape(variables[index].shape).num_elements() or 0) * gradient.dtype.size
    return buckets
