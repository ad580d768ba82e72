"""Embedding tables sharded over the ranks, with SparseOperationKit's interface.

Use it as `import tfwire.embedding as sok`.

Call `init()` first. The tables are in host memory. Every rank must make the same lookups, saves and
restores, in the same order.
"""

import re

import tensorflow as tf

from tfwire.embedding import _keras, communication
from tfwire.embedding._checkpoints import CheckpointManager
from tfwire.embedding._dump import dump, incremental_model_dump, load
from tfwire.embedding._dynamic import DynamicVariable, assign, export, sparse_read_and_evict
from tfwire.embedding._layer import Embedding, EmbeddingCollection, Feature
from tfwire.embedding._lookup import all2all_dense_embedding, lookup_sparse
from tfwire.embedding._serving import ServingTable, export_for_serving, export_model
from tfwire.embedding._sgd import SGD
from tfwire.embedding._state import restore, save
from tfwire.embedding._static import DistributedVariable, LocalizedVariable, Variable
from tfwire.embedding._table import filter_variables
from tfwire.embedding._wrapper import OptimizerWrapper
from tfwire.embedding.communication import init, set_comm_tool

tf_version = [int(it) for it in re.findall(r"\d+", tf.__version__)[:3]]
"""TensorFlow's version, as a list of numbers."""

__all__ = [
    "SGD",
    "CheckpointManager",
    "DistributedVariable",
    "DynamicVariable",
    "Embedding",
    "EmbeddingCollection",
    "Feature",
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
    "export_model",
    "filter_variables",
    "incremental_model_dump",
    "init",
    "load",
    "lookup_sparse",
    "restore",
    "save",
    "set_comm_tool",
    "sparse_read_and_evict",
    "tf_version",
]

_keras.patch()
