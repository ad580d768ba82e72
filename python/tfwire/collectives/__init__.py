"""Collectives as TensorFlow ops, in Horovod's shape: `import tfwire.collectives as hvd`.

Call `init()` first. The ops work eagerly and inside `tf.function`, and have gradients. The ranks'
ops are matched by name, so they may run in any order.
"""

from tfwire.collectives import callbacks
from tfwire.collectives._gradients import DistributedGradientTape
from tfwire.collectives._ops import (
    Average,
    Compression,
    Max,
    Min,
    Product,
    Reduction,
    Sum,
    allgather,
    allreduce,
    alltoall,
    barrier,
    broadcast,
    grouped_allgather,
    grouped_allreduce,
    join,
    reducescatter,
)
from tfwire.collectives._optimizers import DistributedOptimizer
from tfwire.collectives._state import (
    BroadcastGlobalVariablesHook,
    allgather_object,
    broadcast_global_variables,
    broadcast_object,
    broadcast_variables,
)
from tfwire.collectives._world import (
    ProcessSet,
    add_process_set,
    cross_rank,
    cross_size,
    global_process_set,
    init,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
)

__all__ = [
    "Average",
    "BroadcastGlobalVariablesHook",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Reduction",
    "Sum",
    "add_process_set",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_variables",
    "callbacks",
    "cross_rank",
    "cross_size",
    "global_process_set",
    "grouped_allgather",
    "grouped_allreduce",
    "init",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "rank",
    "reducescatter",
    "shutdown",
    "size",
]
