"""Training that goes on when ranks are lost or added, with Horovod's interface."""

from tfwire.collectives.elastic._callbacks import (
    CommitStateCallback,
    UpdateBatchStateCallback,
    UpdateEpochStateCallback,
)
from tfwire.collectives.elastic._run import HorovodInternalError, HostsUpdatedInterrupt, run
from tfwire.collectives.elastic._sampler import ElasticSampler
from tfwire.collectives.elastic._state import ObjectState, State
from tfwire.collectives.elastic._tensorflow import KerasState, TensorFlowKerasState, TensorFlowState

__all__ = [
    "CommitStateCallback",
    "ElasticSampler",
    "HorovodInternalError",
    "HostsUpdatedInterrupt",
    "KerasState",
    "ObjectState",
    "State",
    "TensorFlowKerasState",
    "TensorFlowState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]
