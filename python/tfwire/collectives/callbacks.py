"""Callbacks for `Model.fit`, in Keras 3 and tf-keras.

With either of the first two, ranks may have unequal numbers of batches. A rank that runs out waits at
the end of the epoch, and then takes over the weights and the optimizer's state of one that went on.
"""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfwire.collectives import _ops, _optimizers
from tfwire.collectives._shards import is_sharded, slots_of, unwrapped
from tfwire.collectives._state import allgather_object, broadcast_object, broadcast_variables
from tfwire.collectives._world import size

__all__ = [
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]

Logs = dict[str, Any] | None


class _Callback(tf.keras.callbacks.Callback):  # type: ignore[misc]
    """tf-keras asks these of a callback, and `tf.keras` may be Keras 3 while the model is not."""

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    def _implements_predict_batch_hooks(self) -> bool:
        return False


class _EvensOut(_Callback):
    """Brings the ranks together when an epoch's training ends: once, however many of these there are."""

    _in_epoch: set[int] = set()  # noqa: RUF012

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._in_epoch.add(id(self.model))

    def on_test_begin(self, logs: Logs = None) -> None:
        self._even_out()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._even_out()

    def _even_out(self) -> None:
        if id(self.model) in self._in_epoch:
            self._in_epoch.remove(id(self.model))
            last, missed = _ops.join_and_count()
            if np.any(missed):
                _copy_state(self.model, int(last))


class BroadcastGlobalVariablesCallback(_EvensOut):
    """Starts every rank from the weights and the optimizer's state of `root_rank`.

    That is before the first batch or, if the model is built only by it, after. The device is ignored.
    """

    def __init__(self, root_rank: int, device: str = "") -> None:
        super().__init__()
        self.root_rank = root_rank
        self._weights_copied: int | None = None
        self._has_stepped = False

    def on_train_begin(self, logs: Logs = None) -> None:
        self._weights_copied, self._has_stepped = None, False
        count = len(self.model.weights) if self.model.built else None
        if set(allgather_object(count, name="weights of the model")) == {count} != {None}:
            self._copy()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        # Not by its number, which is not 0 with steps_per_execution.
        if not self._has_stepped and self._weights_copied != len(self.model.weights):
            self._copy()
        self._has_stepped = True

    def _copy(self) -> None:
        _copy_state(self.model, self.root_rank)
        self._weights_copied = len(self.model.weights)


class MetricAverageCallback(_EvensOut):
    """Averages each epoch's metrics over the ranks that have them. Put it before callbacks that use them."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        logs = {} if logs is None else logs
        own = {key: np.asarray(it) for key, it in logs.items() if _is_numeric(it)}
        of_ranks = allgather_object(own, name="metrics of the epoch")
        for key in {key: None for metrics in of_ranks for key in metrics}:
            mean = np.mean([metrics[key] for metrics in of_ranks if key in metrics], axis=0, dtype=float)
            logs[key] = mean if mean.ndim else float(mean)


class LearningRateScheduleCallback(_Callback):
    """Sets the learning rate to `initial_lr * multiplier(epoch)` from `start_epoch` until `end_epoch`.

    Without `staircase` it does so at every batch, with a fractional epoch. Momentum is not corrected.
    """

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
        super().__init__()
        self._initial_rate = initial_lr
        self._multiplier: Callable[[float], float] = (
            multiplier if callable(multiplier) else lambda _: multiplier
        )
        self._start, self._end, self._is_staircase = (
            start_epoch,
            end_epoch,
            staircase or not callable(multiplier),
        )
        self._steps, self._epoch = steps_per_epoch, 0

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch = epoch
        if not self._is_staircase and self._steps is None:
            # The most of any rank, since all must use one rate.
            self._steps = (
                max(allgather_object(self.params.get("steps") or 0, name="steps of an epoch")) or None
            )
            if self._steps is None:
                raise ValueError(
                    f"{type(self).__name__} cannot tell an epoch's length: give it steps_per_epoch"
                )

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        is_due = self._start <= self._epoch and (self._end is None or self._epoch < self._end)
        if is_due and (batch == 0 or not self._is_staircase):
            epoch = self._epoch + batch / (self._steps or 1)
            self.model.optimizer.learning_rate = self._initial_rate * self._multiplier(epoch)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate evenly, from `initial_lr / size()` to `initial_lr`, over `warmup_epochs`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            progress = (epoch + 1 / (self._steps or 1)) / warmup_epochs
            return (1 + (size() - 1) * min(progress, 1)) / size()

        super().__init__(initial_lr, multiplier, 0, warmup_epochs, False, steps_per_epoch=steps_per_epoch)


def _copy_state(model: Any, root: int) -> None:
    def of_optimizer() -> list[Any]:
        variables = model.optimizer.variables
        return list(variables if isinstance(variables, list | tuple) else variables())

    # Only the root may have loaded a checkpoint, or have taken a step.
    count = broadcast_object(len(of_optimizer()), root, name="variables of the optimizer")
    if len(of_optimizer()) < count:
        _optimizers.build(model.optimizer, model.trainable_variables)
    # In tf-keras the learning rate is not among the optimizer's variables.
    rate = [it for it in [model.optimizer.learning_rate] if isinstance(it, tf.Variable)]
    tables = filter(is_sharded, model.weights)
    own = {id(slot) for table in tables for slot in slots_of(model.optimizer, table).values()}
    shared = [it for it in of_optimizer()[:count] if id(unwrapped(it)) not in own]
    broadcast_variables([*model.weights, *shared, *rate], root)


def _is_numeric(value: object) -> bool:
    if isinstance(value, np.ndarray) or tf.is_tensor(value):
        return np.asarray(value).dtype.kind in "fiu"
    return isinstance(value, numbers.Real)
