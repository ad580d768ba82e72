"""Embedding tables sharded over the ranks, in SparseOperationKit's shape: `import tfwire.embedding as sok`.

Call `init()` first. The tables are in host memory. Every rank must make the same lookups, dumps and
loads, in the same order.
"""

from tfwire.embedding import communication
from tfwire.embedding._checkpoints import CheckpointManager
from tfwire.embedding._dump import dump, load
from tfwire.embedding._dynamic import DynamicVariable, assign, export
from tfwire.embedding._layer import Embedding
from tfwire.embedding._lookup import all2all_dense_embedding, lookup_sparse
from tfwire.embedding._serving import ServingTable, export_for_serving
from tfwire.embedding._sgd import SGD
from tfwire.embedding._static import DistributedVariable, LocalizedVariable, Variable
from tfwire.embedding._table import filter_variables
from tfwire.embedding._wrapper import OptimizerWrapper
from tfwire.embedding.communication import init, set_comm_tool

__all__ = [
    "SGD",
    "CheckpointManager",
    "DistributedVariable",
    "DynamicVariable",
    "Embedding",
    "LocalizedVariable",
    "OptimizerWrapper",
    "ServingTable",
    "Variable",
    "all2all_dense_embedding",
    "assign",
    "communication",
    "dump",
    "export",
    "export_for_serving",
    "filter_variables",
    "init",
    "load",
    "lookup_sparse",
    "set_comm_tool",
]
