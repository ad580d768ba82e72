"""The callbacks of `tfwire.collectives`, with Horovod's schedules and logs."""

from collections.abc import Callable

from tfwire.collectives import callbacks
from tfwire.collectives._callback_list import Logs
from tfwire.collectives.callbacks import (
    BestModelCheckpoint,
    BroadcastGlobalVariablesCallback,
    MetricAverageCallback,
)

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class LearningRateScheduleCallback(callbacks.LearningRateScheduleCallback):
    """A constant `multiplier` is raised to the power of the epochs since `start_epoch`. The logs get `lr`."""

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        def factor(epoch: float) -> float:
            return float(multiplier(epoch) if callable(multiplier) else multiplier ** (epoch - start_epoch))

        _require_a_rate(initial_lr)
        super().__init__(
            initial_lr, factor, start_epoch, end_epoch, staircase, momentum_correction, steps_per_epoch
        )

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()


class LearningRateWarmupCallback(callbacks.LearningRateWarmupCallback):
    """The logs get `lr`."""

    def on_train_begin(self, logs: Logs = None) -> None:
        _require_a_rate(self._initial_rate)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if logs is not None:
            logs["lr"] = self._rate()


def _require_a_rate(rate: float | None) -> None:
    if rate is None:
        raise ValueError("initial_lr is required")
