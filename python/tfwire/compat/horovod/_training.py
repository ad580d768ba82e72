"""Optimizers and tapes with Horovod's order of arguments, its errors, and its count of steps."""

from typing import Any, TypeVar

from tfwire import collectives
from tfwire.collectives import Average, Compression, ProcessSet, Reduction, global_process_set
from tfwire.collectives._distribution import distribution_of
from tfwire.collectives._models import variables_of_layers
from tfwire.collectives._ops import Compressor

T = TypeVar("T")


def DistributedOptimizer(
    optimizer: T,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: Reduction = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    **options: Any,
) -> T:
    """As in `tfwire.collectives`, but `iterations` and a global step count every backward pass."""
    _check_groups(num_groups, groups)
    distributed = collectives.DistributedOptimizer(
        optimizer,
        name,
        backward_passes_per_step=backward_passes_per_step,
        average_aggregated_gradients=average_aggregated_gradients,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
        **options,
    )
    distribution = distribution_of(distributed)
    assert distribution is not None
    distribution.counts_every_pass = True
    return distributed


def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    op: Reduction = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    **options: Any,
) -> collectives.DistributedGradientTape:
    """Like the function in `tfwire.collectives`."""
    _check_groups(num_groups, groups)
    return collectives.DistributedGradientTape(
        gradtape,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
        **options,
    )


def PartialDistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    op: Reduction = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
    **options: Any,
) -> collectives.DistributedGradientTape:
    """Like the function in `tfwire.collectives`."""
    shared = (compression, sparse_as_dense, op, gradient_predivide_factor, num_groups, groups, process_set)
    tape = DistributedGradientTape(gradtape, "", "", *shared, scale_local_gradients, **options)
    for variable in variables_of_layers(local_layers):
        tape.register_local_source(variable)
    return tape


def _check_groups(num_groups: int, groups: Any) -> None:
    groups = (num_groups or None) if groups is None else groups
    if groups is not None and not isinstance(groups, list) and groups <= 0:
        raise ValueError("groups must be a positive number, or a list of lists of variables")
