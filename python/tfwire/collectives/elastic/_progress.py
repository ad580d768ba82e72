"""How far a `fit` has come, counted over its interruptions."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

import tensorflow as tf

from tfwire import _job, _private
from tfwire._library import Error
from tfwire.collectives import _lockstep
from tfwire.collectives._callback_list import Callback, Logs


class Sampler(Protocol):
    """What `fit` needs of an `ElasticSampler`."""

    def _steps_left(self, *, of_whole_epoch: bool = False) -> int: ...
    def _advance(self, batches: int) -> None: ...
    def _finish_epoch(self) -> None: ...


class ElasticCallback(Callback):
    """`fit` runs these last, by rising `_order`, so that a commit includes the others' changes."""

    _order = 0


class Progress(Callback):
    """The progress of one `fit`. It is the first callback in the list."""

    def __init__(self, samplers: list[Sampler], takes_empty_batches: bool) -> None:
        super().__init__()
        self.samplers, self.takes_empty_batches = samplers, takes_empty_batches
        self.epochs: Any = None
        """Keras's object for the training data."""
        self.epoch_of_job: Callable[[], int] | None = None
        self.batches = 0
        """The finished batches of this epoch, including those from before an interruption."""
        self._begun = 0

    def is_epoch_over(self) -> bool:
        steps = self.params.get("steps")
        return self.batches >= steps if steps else any(it._steps_left() == 0 for it in self.samplers)

    def resume_at(self, batch: int) -> None:
        """At least one batch is left, since tf-keras refuses an empty epoch."""
        steps = self.params.get("steps")
        self.batches = min(batch, steps - 1) if steps else batch

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.samplers and self.params.get("steps"):
            raise ValueError("a sampler's dataset ends with its epoch: give fit no steps_per_epoch")

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.batches = 0

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._begun = batch

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        count = batch + 1 - self._begun
        self.batches += count
        for sampler in self.samplers:
            sampler._advance(count)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        for sampler in self.samplers:
            sampler._finish_epoch()


# Not a context variable, since a dataset's generator runs on a thread of TensorFlow's.
current: Progress | None = None
is_wanted = False
"""Whether any `fit` may need a `Progress`."""


def epoch_of_job(epoch: int) -> int:
    """Keras counts from 0 again after a change, unless it is given `initial_epoch`."""
    return epoch if current is None or current.epoch_of_job is None else current.epoch_of_job()


def batch_of_epoch(batch: int) -> int:
    return batch if current is None else current.batches


def steps_of_sampler() -> int:
    """The steps of a whole epoch with the present ranks, or 0 if `fit` reads no sampler."""
    return min((it._steps_left(of_whole_epoch=True) for it in current.samplers), default=0) if current else 0


def patch(package: ModuleType) -> None:
    def fit(original: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
        is_newcomer = _job.generation().is_newcomer
        if not is_wanted and not is_newcomer:
            return original(model, *arguments, **options)
        call = inspect.signature(original).bind(model, *arguments, **options)
        if is_newcomer and call.arguments.get("steps_per_epoch") == call.arguments.get("epochs", 1) == 1:
            return _skip_warm_up(package, model, call.arguments.get("x"))
        return _fit_with_progress(original, call)

    _private.wrap(package.Model, "fit", fit)
    _private.wrap_epochs(package, _note_epochs, _start_epoch)
    if package.__name__ == "tf_keras":
        _private.allow_unknown_length(
            lambda: current is not None and current.epochs is None and bool(current.samplers)
        )


def _skip_warm_up(package: ModuleType, model: Any, data: Any) -> Any:
    """Horovod's programs take one step to build the model. A newcomer has nobody to take it with."""
    if not model.built:
        model.predict(data, steps=1, verbose=0)
    return package.callbacks.History()


def _fit_with_progress(original: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    global current
    given = call.arguments.get("callbacks")
    if hasattr(given, "callbacks"):
        return original(*call.args, **call.kwargs)
    callbacks = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    callbacks.sort(key=lambda it: it._order + 1 if isinstance(it, ElasticCallback) else 0)
    data = call.arguments.get("x")
    datasets = _private.datasets_within(data) if isinstance(data, tf.data.Dataset) else ()
    samplers = {it._tfwire_sampler: None for it in datasets if hasattr(it, "_tfwire_sampler")}
    outer, current = current, Progress(list(samplers), _lockstep.is_needed(call.args[0]))
    call.arguments["callbacks"] = [current, *callbacks]
    try:
        return original(*call.args, **call.kwargs)
    finally:
        current = outer


def require(who: str) -> Progress:
    if current is None:
        raise Error(f"{who} works only in Model.fit, with its callbacks given as a plain list")
    return current


def _note_epochs(epochs: Any) -> None:
    if current is not None and current.epochs is None:
        current.epochs = epochs


def _start_epoch(epochs: Any) -> int:
    """Returns the step at which the epoch starts."""
    if current is None or current.epochs is not epochs:
        return 0
    # Finding the end by a step that fails would cost tf-keras's optimizers an iteration.
    if current.samplers:
        _private.set_epoch_length(epochs, current.batches + min(it._steps_left() for it in current.samplers))
    return current.batches
