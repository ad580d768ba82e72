"""All of `tfwire.collectives`, with the behaviour of `horovod.tensorflow` wherever the two differ.

`tfwire.compat.horovod.keras` is the same for `horovod.tensorflow.keras` and `horovod.keras`.
"""

from typing import Any

from tfwire import collectives
from tfwire.compat.horovod import callbacks as callbacks
from tfwire.compat.horovod._ops import add_process_set as add_process_set
from tfwire.compat.horovod._ops import allgather as allgather
from tfwire.compat.horovod._ops import allreduce as allreduce
from tfwire.compat.horovod._ops import broadcast as broadcast
from tfwire.compat.horovod._ops import grouped_allgather as grouped_allgather
from tfwire.compat.horovod._ops import grouped_allreduce as grouped_allreduce
from tfwire.compat.horovod._ops import grouped_reducescatter as grouped_reducescatter
from tfwire.compat.horovod._ops import reducescatter as reducescatter
from tfwire.compat.horovod._training import DistributedGradientTape as DistributedGradientTape
from tfwire.compat.horovod._training import DistributedOptimizer as DistributedOptimizer
from tfwire.compat.horovod._training import PartialDistributedGradientTape as PartialDistributedGradientTape

__all__ = list(collectives.__all__)


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(collectives, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
