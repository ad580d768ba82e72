"""Callbacks for `Model.fit`, in Keras 3 and tf-keras. Their position in the list does not matter.

If the list has a `BroadcastGlobalVariablesCallback` or a `MetricAverageCallback`, then the ranks may have
unequal numbers of batches, all stop when one stops, and all resume from the latest backup that any has. Their
weights are also checked to stay equal. `check_sync=False` on either callback turns that check off.
"""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from tfwire import _job, _private
from tfwire.collectives import _identity, _keras, _models
from tfwire.collectives._callback_list import Callback, FitCallback, Logs, share_a_fit
from tfwire.collectives._shards import is_sharded
from tfwire.collectives._state import allgather_object, broadcast_object
from tfwire.collectives._world import rank, size
from tfwire.collectives.elastic import _progress

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class BroadcastGlobalVariablesCallback(FitCallback):
    """Starts every rank from the weights and the optimizers' state of `root_rank`.

    It broadcasts before the first batch or, if the model is not built until then, after it. Each rank keeps
    its own `local_variables`, and those that were given to `register_local_var`. The device is ignored.
    """

    def __init__(
        self,
        root_rank: int,
        device: str = "",
        local_variables: Any = None,
        *,
        check_sync: bool = True,
    ) -> None:
        super().__init__()
        _keras.patch()
        self.root_rank, self._checks_sync = root_rank, check_sync
        is_one = _identity.is_variable(local_variables)
        for variable in [local_variables] if is_one else local_variables or ():
            self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        """Adds a variable to `local_variables`."""
        if not _identity.is_variable(var):
            raise ValueError(f"local_variables must be variables, and not {type(var).__name__}")
        _identity.record_of(var).is_local = True

    def on_train_begin(self, logs: Logs = None) -> None:
        if not self._current_fit().is_training:
            share_a_fit(self.model, [self])
        self._current_fit().broadcast()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._current_fit().broadcast_late()


class MetricAverageCallback(FitCallback):
    """Combines the metrics over the samples of all ranks: after each epoch of `fit`, and from `evaluate`.

    Keras's own metrics are exact. Any other number is a mean, weighted by samples. The device is ignored.
    """

    _averages_metrics = True

    def __init__(self, device: str = "", *, check_sync: bool = True) -> None:
        super().__init__()
        _keras.patch()
        self._checks_sync = check_sync


class LearningRateScheduleCallback(Callback):
    """Sets the learning rate to `initial_lr * multiplier(epoch)` from `start_epoch` until `end_epoch`.

    Without `staircase` it does so at every batch, with a fractional epoch. With `momentum_correction`, the
    velocity of SGD and RMSprop is scaled with the rate, as if its earlier steps had been at the new one.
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
        self._start, self._end = start_epoch, end_epoch
        self._is_staircase = staircase or not callable(multiplier)
        self._corrects_momentum = momentum_correction
        self._given_steps = self._steps = steps_per_epoch
        self._epoch = self._generation = 0
        self._is_epoch_new = True
        self._scale_all = tf.function(_scale_all)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch, self._is_epoch_new = _progress.epoch_of_job(epoch), True
        if self._generation != _job.generation().number:
            self._generation, self._steps = _job.generation().number, self._given_steps
            # A newcomer may have computed another initial rate, from the job's size when it started.
            self._initial_rate = broadcast_object(self._initial_rate, name="initial rate")
        if not self._is_staircase and self._steps is None:
            # The most of any rank, since all must use one rate.
            own = self.params.get("steps") or _progress.steps_of_sampler()
            self._steps = max(allgather_object(own, name="steps of an epoch")) or None
            if self._steps is None:
                raise ValueError(
                    f"{type(self).__name__} cannot tell an epoch's length: give it steps_per_epoch"
                )

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        is_due = self._start <= self._epoch and (self._end is None or self._epoch < self._end)
        if is_due and self._is_staircase and self._is_epoch_new:
            self._set_rate(self._initial_rate * self._multiplier(float(self._epoch)))
        elif is_due and not self._is_staircase:
            epoch = self._epoch + _progress.batch_of_epoch(batch) / (self._steps or 1)
            self._set_rate(self._initial_rate * self._multiplier(epoch))
        self._is_epoch_new = False

    def _rate(self) -> float:
        return float(_models.read([self.model.optimizer.learning_rate])[0])

    def _set_rate(self, rate: float) -> None:
        optimizer = self.model.optimizer
        velocities = _private.velocities(optimizer) if self._corrects_momentum else []
        velocities = [_private.unwrapped(it) for it in velocities if not is_sharded(it)]
        before = self._rate() if velocities else 0
        if tf.executing_eagerly():
            optimizer.learning_rate = rate
        else:
            _models.write([optimizer.learning_rate], [rate])
        if before == 0 or (factor := self._rate() / before) == 1:
            return
        if tf.executing_eagerly():
            self._scale_all(velocities, tf.constant(factor, tf.float64))
        else:
            _models.write(velocities, [it * factor for it in _models.read(velocities)])


def _scale_all(variables: Iterable[Any], factor: Any) -> None:
    for variable in variables:
        variable.assign(variable * tf.cast(factor, variable.dtype))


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

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self._is_verbose = verbose > 0

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._is_verbose and self._epoch + 1 == self._end and rank() == 0:
            print(f"\nEpoch {self._end}: the learning rate has warmed up to {self._rate():g}.")


class BestModelCheckpoint(tf.keras.callbacks.ModelCheckpoint):  # type: ignore[misc]
    """A `ModelCheckpoint` that keeps only the best model. Give it `filepath`, now or as an attribute."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        *,
        filepath: Any = None,
    ) -> None:
        placeholder = "unset.weights.h5" if save_weights_only else "unset.keras"
        super().__init__(filepath or placeholder, monitor, verbose, True, save_weights_only, mode, save_freq)
        if filepath is None:
            self.filepath = None

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.filepath is None:
            raise ValueError("BestModelCheckpoint has no filepath: pass one, or set that attribute")
        super().on_train_begin(logs)
