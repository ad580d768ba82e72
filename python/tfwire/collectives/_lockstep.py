"""Has all ranks take the same number of steps in `fit`, `evaluate` and `predict` of Keras 3.

A rank that has run out of batches must still serve its rows of the tables, and update them. So before each
step the ranks add up their rows, and one that has no batch takes the step with an empty one.
"""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfwire import _global_batch, _private
from tfwire._context import setting
from tfwire.collectives import _ops, _weighting, _world
from tfwire.collectives._distribution import distribution_of
from tfwire.collectives._shards import tables_of

Function = Callable[..., Any]

_METHODS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")


class _Batch(NamedTuple):
    data: Any
    fraction: float
    """This rank's rows, divided by the rows of all ranks."""


class _Execution:
    """The batches of one call of a step function. Keras takes it for an iterator of their data."""

    def __init__(self, batches: list[_Batch]) -> None:
        self.batches, self._rest = batches, iter(batches)

    def __iter__(self) -> "_Execution":
        return self

    def __next__(self) -> Any:
        return next(self._rest).data


class _Call:
    """A call of one of the `_METHODS`."""

    def __init__(self, model: Any, method: str) -> None:
        self.model, self.method = model, method
        self.is_in_lockstep = method in _METHODS[:3] and is_needed(model)
        if self.is_in_lockstep and method != "fit":
            # Without tables, a rank may evaluate or predict alone.
            self.is_in_lockstep = bool(tables_of(model))
        # The epoch's remaining executions, or None once all ranks have finished it.
        self.executions: Iterator[Any] | None = None
        self._has_stopped = False

    def start_epoch(self, epoch: Any, own: Iterator[Any]) -> None:
        self._has_stopped = False
        self.executions = self._agreed(self._own_batches(epoch, own), epoch)

    def finish_epoch(self) -> None:
        """Finishes an epoch in which a callback has stopped this rank.

        Training stops at all ranks. In `evaluate` and `predict` the others go on, so this rank still takes
        empty steps to serve their lookups.
        """
        self._has_stopped = True
        for _, _, execution in self.executions or ():
            if self.method == "predict":
                self.model.predict_function([it.data for it in execution.batches])
            else:
                self.model.test_function(execution)

    def _own_batches(self, epoch: Any, executions: Iterator[Any]) -> Iterator[Any]:
        # Keras's own context manager, which notes that the data has run out.
        with type(epoch).catch_stop_iteration.__wrapped__(epoch):
            for _, _, batches in executions:
                for _ in range(self.model.steps_per_execution):
                    yield next(batches)

    def _agreed(self, own: Iterator[Any], epoch: Any) -> Iterator[tuple[int, int, _Execution]]:
        length, batches = self.model.steps_per_execution, self._padded(own, epoch)
        for first in itertools.count(0, length):
            execution = list(itertools.islice(batches, length))
            if not execution:
                break
            yield first, first + length - 1, _Execution(execution)
        self.executions = None

    def _padded(self, own: Iterator[Any], epoch: Any) -> Iterator[_Batch]:
        last = None
        while True:
            data = None if self._has_stopped else next(own, None)
            rows = 0 if data is None else int(_global_batch.rows_of(data))
            counts = [rows, data is not None, self._has_stopped and self.method == "fit"]
            total, batches, stops = _sum_over_ranks(counts, self.method)
            if stops:
                self.model.stop_training = True
            if stops or not batches:
                return
            if data is None:
                yield _Batch(_private.empty_batch(epoch, last), 0.0)
            else:
                last = data
                yield _Batch(data, rows / max(total, 1))


_call = contextvars.ContextVar[_Call | None]("call", default=None)


def is_needed(model: Any) -> bool:
    if not _world.is_initialized() or _world.size() == 1 or not hasattr(model, "stateless_call"):
        return False
    return _private.strategy_of(model) is None and (_is_weighted(model) or bool(tables_of(model)))


def is_inferring() -> bool:
    """Whether this is within `evaluate`, `predict` or their forms for one batch."""
    call = _call.get()
    return call is not None and call.method not in ("fit", "train_on_batch")


def patch(keras: Any) -> None:
    for method in _METHODS:
        _private.wrap(keras.Model, method, functools.partial(_note_call, method))
    _private.wrap_step_functions(keras.Model, _make_function)
    epochs = _private.epoch_iterator_class()
    _private.wrap(epochs, "__init__", _count_batches)
    _private.wrap(epochs, "__iter__", _start_epoch)
    _private.wrap(epochs, "catch_stop_iteration", _finishing_epoch)
    own_count = epochs.num_batches.fget
    epochs.num_batches = property(lambda epoch: vars(epoch).get("_tfwire_batches", own_count(epoch)))


def _note_call(method: str, original: Function, model: Any, *arguments: Any, **options: Any) -> Any:
    with setting(_call, _Call(model, method)):
        return original(model, *arguments, **options)


def _call_in_lockstep() -> _Call | None:
    call = _call.get()
    return call if call is not None and call.is_in_lockstep else None


def _count_batches(original: Function, epoch: Any, *arguments: Any, **options: Any) -> None:
    """Has the callbacks see the step count of the rank with the most batches."""
    original(epoch, *arguments, **options)
    if _call_in_lockstep():
        own = -1 if epoch.num_batches is None else epoch.num_batches
        counts = _ops.allgather(np.array([own]), name="batches in an epoch").numpy()
        epoch._tfwire_batches = int(counts.max()) if counts.min() >= 0 else None


def _start_epoch(original: Function, epoch: Any) -> Any:
    original(epoch)
    if call := _call_in_lockstep():
        call.start_epoch(epoch, _private.executions_of(epoch))
        return call.executions
    return epoch


@contextlib.contextmanager
def _finishing_epoch(original: Function, epoch: Any) -> Iterator[None]:
    with original(epoch):
        yield
    if call := _call_in_lockstep():
        call.finish_epoch()


def _make_function(original: Function, model: Any, step_function: Function) -> Function:
    function, fraction = original(model, step_function), functools.cache(_new_fraction)
    is_weighted = step_function == model.train_step and _is_weighted(model)
    if not is_weighted and not is_needed(model):
        return function  # type: ignore[no-any-return]

    def run(batches: Iterable[Any]) -> Any:
        step = _weighting.Step(fraction(), is_weighted)
        with setting(_weighting.current, step):
            if not isinstance(batches, _Execution):
                if not is_weighted or _world.size() == 1:
                    step.fraction.assign(1, read_value=False)
                    return function(batches)
                batches = _Execution(list(map(_with_fraction, itertools.islice(batches, 1))))
            for batch in batches.batches:
                step.fraction.assign(batch.fraction, read_value=False)
                logs = (
                    function([batch.data]) if batch.fraction else _without_rows(model, function, batch.data)
                )
        return logs

    return run


def _new_fraction() -> Any:
    with tf.init_scope():
        return tf.Variable(1.0, trainable=False, dtype=tf.float64)


def _with_fraction(data: Any) -> _Batch:
    rows = int(_global_batch.rows_of(data))
    return _Batch(data, rows / max(_sum_over_ranks([rows], "train_on_batch")[0], 1))


def _without_rows(model: Any, function: Function, data: Any) -> Any:
    """Takes a step that leaves this rank's metrics and moving statistics alone, since they might be NaN."""
    layers = [it for it in _private.layers_of(model) if hasattr(it, "moving_mean") and not it.synchronized]
    variables = [*model.metrics_variables, *(it for layer in layers for it in layer.non_trainable_weights)]
    values = [tf.identity(it) for it in variables]
    logs = function([data])
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
    results = model.get_metrics_result()
    return {name: results.get(name, it) for name, it in logs.items()} if isinstance(logs, dict) else logs


def _is_weighted(model: Any) -> bool:
    distribution = distribution_of(getattr(model, "optimizer", None))
    return distribution is not None and distribution.reducer.weight_by_samples


def _sum_over_ranks(counts: list[int], method: str) -> list[int]:
    totals = _ops.allreduce(tf.constant(np.array(counts, np.int64)), op=_ops.Sum, name=f"a step of {method}")
    return list(totals.numpy().tolist())
