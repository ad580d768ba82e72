"""The callbacks that keep a state up to date during `fit`. Their position in the list does not matter."""

from typing import Any

import tensorflow as tf

from tfwire.collectives import _keras, _models
from tfwire.collectives._callback_list import Logs
from tfwire.collectives.elastic import _progress
from tfwire.collectives.elastic._progress import ElasticCallback


class _StateCallback(ElasticCallback):
    def __init__(self, state: Any, attribute: str | None = None) -> None:
        super().__init__()
        if attribute is not None and not hasattr(state, attribute):
            raise ValueError(f"{type(self).__name__} needs a state that was made with {attribute}=0")
        _keras.patch()
        _progress.is_wanted = True
        self.state = state

    @property
    def _fit(self) -> _progress.Progress:
        return _progress.require(type(self).__name__)


class CommitStateCallback(_StateCallback):
    """Commits the state after every `batches_per_commit` batches, and after each epoch."""

    _order = 1

    def __init__(self, state: Any, batches_per_commit: int = 1) -> None:
        super().__init__(state)
        if batches_per_commit < 1:
            raise ValueError(f"batches_per_commit must be at least 1, and is {batches_per_commit}")
        self.batches_per_commit = batches_per_commit
        self._committed = 0
        self._accumulators: list[Any] = []

    def on_train_begin(self, logs: Logs = None) -> None:
        distributions = _models.distributions_of(self.model) if tf.executing_eagerly() else []
        self._accumulators = [it.accumulator for it in distributions if it.accumulator is not None]

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._committed = self._fit.batches

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        # The last batch waits for the epoch's end, so that no epoch is resumed with nothing left to do.
        is_due = (
            self._fit.batches - self._committed >= self.batches_per_commit and not self._fit.is_epoch_over()
        )
        # No commit is made in the middle of an accumulation, since a lost rank's partial sums would be lost
        # too.
        if is_due and not any(it.is_within_round() for it in self._accumulators):
            self._committed = self._fit.batches
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.commit()


class UpdateBatchStateCallback(_StateCallback):
    """Counts the epoch's finished batches in `state.batch`, and skips that many when the epoch resumes."""

    def __init__(self, state: Any) -> None:
        super().__init__(state, "batch")

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._fit.resume_at(self.state.batch)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.state.batch = self._fit.batches

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(_StateCallback):
    """Counts the finished epochs in `state.epoch`."""

    def __init__(self, state: Any) -> None:
        super().__init__(state, "epoch")

    def on_train_begin(self, logs: Logs = None) -> None:
        self._fit.epoch_of_job = lambda: int(self.state.epoch)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.epoch += 1
