"""Horovod's functions that describe its build, and its ops that describe the job inside a graph."""

import tensorflow as tf

from tfwire import _library
from tfwire.collectives import _kernel, _world
from tfwire.collectives._kernel import Tensor


def _is_used(verbose: bool = False) -> bool:
    """False: the collectives run on tfwire's own transports, and need none of these libraries."""
    return False


ccl_built = ddl_built = gloo_built = mpi_built = rocm_built = _is_used
gloo_enabled = mpi_enabled = mpi_threads_supported = _is_used


def cuda_built(verbose: bool = False) -> bool:
    """Whether the ops can run on NVIDIA's GPUs, which is so if this TensorFlow can."""
    return bool(tf.test.is_built_with_cuda())


def nccl_built(verbose: bool = False) -> bool:
    """Whether collectives on GPUs will try NCCL. `tfwire.stats()` tells whether they actually use it."""
    return cuda_built() and bool(_library.report("nccl")["usable"])


def check_num_rank_power_of_2(num_rank: int) -> bool:
    """Whether a number of ranks is a power of two."""
    return num_rank > 0 and num_rank & (num_rank - 1) == 0


def rank_op(name: str | None = None) -> Tensor:
    """`rank()`, as it is when the graph runs."""
    return tf.identity(_kernel.place().rank, name)


def local_rank_op(name: str | None = None) -> Tensor:
    """`local_rank()`, as it is when the graph runs."""
    return tf.identity(_kernel.place().local_rank, name)


def local_size_op(name: str | None = None) -> Tensor:
    """`local_size()`, as it is when the graph runs."""
    return tf.identity(_kernel.place().local_size, name)


def size_op(process_set_id: int = 0, name: str | None = None) -> Tensor:
    """The size of a process set or, by default, of the job when the graph runs."""
    process_set = _world.process_set_of(process_set_id)
    if process_set is None:
        raise ValueError(f"there is no process set with the id {process_set_id}")
    return tf.identity(_kernel.place_in(process_set._ranks)[1], name)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Tensor:
    """1 if this process is in a process set, and else 0. It is -1 before `init`, and -2 for an unknown id."""
    if not _world.is_initialized():
        return tf.constant(-1, name=name)
    process_set = _world.process_set_of(process_set_id)
    return tf.constant(-2 if process_set is None else int(process_set.included()), name=name)
