"""Has tfwire's callbacks act before and after all others, wherever they are in the list."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfwire.collectives import _backups, _lockstep, _sharded_callbacks
from tfwire.collectives._fit import Fit

Logs = dict[str, Any] | None


class Callback(tf.keras.callbacks.Callback):  # type: ignore[misc]
    """Has the methods that tf-keras needs, since `tf.keras` may be Keras 3 while the model is not."""

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    def _implements_predict_batch_hooks(self) -> bool:
        return False


class FitCallback(Callback):
    """The callbacks in one list share a `Fit`. One that a custom loop calls directly has its own."""

    _averages_metrics = False
    _checks_sync = True
    _shared_fit: Fit | None = None

    def _current_fit(self) -> Fit:
        if self._shared_fit is None or self._shared_fit.model is not self.model:
            share_a_fit(self.model, [self])
        assert self._shared_fit is not None
        return self._shared_fit

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._current_fit().begin_epoch(epoch)

    def on_test_begin(self, logs: Logs = None) -> None:
        self._current_fit().resynchronize()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._current_fit().end_epoch(logs)


def share_a_fit(model: Any, callbacks: list[FitCallback]) -> Fit:
    root = next((it.root_rank for it in callbacks if hasattr(it, "root_rank")), None)
    checks_sync = bool(callbacks) and all(it._checks_sync for it in callbacks)
    fit = Fit(model, root, any(it._averages_metrics for it in callbacks), checks_sync)
    for callback in callbacks:
        callback._shared_fit = fit
    return fit


def set_model(original: Callable[..., None], callbacks: Any, model: Any) -> None:
    """Wraps `CallbackList.set_model` of Keras."""
    original(callbacks, model)
    has_ours = any(isinstance(it, FitCallback) for it in callbacks.callbacks)
    if model is not None and (has_ours or _lockstep.is_needed(model)):
        if not isinstance(callbacks, _Hooks):
            plain: Any = type(callbacks)
            callbacks.__class__ = _with_hooks(plain)
        callbacks.start_fit()


@functools.cache
def _with_hooks(plain: type) -> type:
    return type(plain.__name__, (_Hooks, plain), {})


class _Hooks:
    """A mixin that is put in front of the class of the callback list."""

    callbacks: list[Any]
    model: Any

    def start_fit(self) -> None:
        self._ours = [it for it in self.callbacks if isinstance(it, FitCallback)]
        self._fit = share_a_fit(self.model, self._ours)

    def _plain(self) -> Any:
        # A callback may have called `evaluate` with the same ones.
        for callback in self._ours:
            callback._shared_fit = self._fit
        return super()

    def on_train_begin(self, logs: Logs = None) -> None:
        self.start_fit()
        if _lockstep.is_needed(self.model) and _sharded_callbacks.check(self.model, self.callbacks):
            self._fit.average_metrics()
        self._fit.begin_training(getattr(self, "params", {}).get("steps"))
        self._plain().on_train_begin(logs)
        self._fit.broadcast(if_different=True)
        redundant = _backups.redundant_writer(self.model, self.callbacks)
        self.callbacks = [it for it in self.callbacks if it is not redundant]

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._fit.begin_epoch(epoch)
        self._plain().on_epoch_begin(epoch, logs)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._fit.begin_batch(batch)
        self._plain().on_train_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._plain().on_train_batch_end(batch, logs)
        self._fit.end_batch(batch)

    def on_test_begin(self, logs: Logs = None) -> None:
        self._fit.resynchronize()
        self._plain().on_test_begin(logs)

    def on_test_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._fit.end_test_batch(batch)
        self._plain().on_test_batch_end(batch, logs)

    def on_test_end(self, logs: Logs = None) -> None:
        self._fit.end_test(logs)
        self._plain().on_test_end(logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._fit.end_epoch(logs)
        self._plain().on_epoch_end(epoch, logs)
        self._fit.agree_on_stopping()

    def on_train_end(self, logs: Logs = None) -> None:
        with self._fit.ending():
            self._plain().on_train_end(logs)
