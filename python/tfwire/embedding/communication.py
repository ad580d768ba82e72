"""The group that the tables are sharded over, with SparseOperationKit's names. A rank counts as one GPU."""

from typing import Any

import tfwire.collectives as hvd
from tfwire.collectives._kernel import Tensor
from tfwire.embedding import _legacy

_is_set_up = False


def init(comm_tool: str = "horovod", use_legacy_optimizer: bool = True) -> None:
    """Joins the job, as `tfwire.collectives.init` does. It may be called again.

    With `use_legacy_optimizer`, an optimizer of Keras 3 that trains tables takes further variables at any
    time and has `get_slot`, as a legacy one does, and `tf.keras.optimizers.legacy` has Keras 3's own.
    """
    global _is_set_up
    if comm_tool != "horovod":
        raise ValueError(f'the communication tool is "horovod", which means tfwire, and not {comm_tool!r}')
    hvd.init()
    _legacy.enable(use_legacy_optimizer)
    _is_set_up = True


def set_comm_tool(tool: str) -> None:
    """As `init`, but only once."""
    if _is_set_up:
        raise RuntimeError("the communication tool has been set already")
    init(tool)


def _group() -> Any:
    if not _is_set_up:
        raise RuntimeError("tfwire.embedding has not been initialized: call init() first")
    return hvd


def rank() -> int:
    """This process's number, from 0."""
    return int(_group().rank())


def num_ranks() -> int:
    """The number of processes in the job."""
    return int(_group().size())


def local_rank() -> int:
    """This process's number among those on its host."""
    return int(_group().local_rank())


def id_in_rank() -> int:
    """Always 0."""
    return num_gpu_per_rank() - 1


def num_gpu_per_rank() -> int:
    """Always 1."""
    _group()
    return 1


global_gpu_id, num_gpus = rank, num_ranks


def alltoall(tensor: Tensor, splits: Tensor) -> tuple[Tensor, Tensor]:
    """Sends `splits[i]` rows to rank i. It returns the rows received, and how many came from each rank."""
    rows, counts = _group().alltoall(tensor, splits)
    return rows, counts


def allreduce(tensor: Tensor, op: str) -> Tensor:
    """The "sum", "average", "max" or "min" over the ranks."""
    return _group().allreduce(tensor, op=hvd.Reduction(op))


def allgather(tensor: Tensor) -> Tensor:
    """The rows of all ranks, in order."""
    return _group().allgather(tensor)


def broadcast(tensor: Tensor, root: int) -> Tensor:
    """The tensor of rank `root`."""
    return _group().broadcast(tensor, root)
