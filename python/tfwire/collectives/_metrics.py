"""Combines the ranks' metrics into the metrics of all their samples."""

import collections
import numbers
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfwire.collectives._models import read
from tfwire.collectives._state import gather_by_rank
from tfwire.collectives._world import rank


@dataclass
class Phase:
    """What a rank's metrics held at the end of its training or validation."""

    samples: float = 1
    states: dict[str, tuple[Any, list[np.ndarray], np.ndarray]] = field(default_factory=dict)
    """By name: a metric of Keras's own, its sums and its result."""

    @classmethod
    def of(cls, model: Any, batches: int) -> "Phase":
        if not tf.executing_eagerly():
            return cls()
        metrics = [leaf for metric in model.metrics for leaf in _leaves(metric)]
        counts = collections.Counter(metric.name for metric in metrics)
        states = {
            metric.name: (metric, [it.copy() for it in read(metric.variables)], np.asarray(metric.result()))
            for metric in metrics
            if counts[metric.name] == 1 and _keeps_sums(metric)
        }
        loss = next((it for it in metrics if it.name == "loss" and hasattr(it, "count")), None)
        return cls((0 if loss is None else float(loss.count.numpy())) or batches, states)


class _Entry(NamedTuple):
    value: np.ndarray
    samples: float
    sums: list[np.ndarray] | None


def combine(logs: dict[str, Any], phases: dict[str, Phase], done: dict[str, Any]) -> None:
    """Replaces the numbers in `logs` by their combination over the ranks, and records those in `done`.

    A number that is already as in `done` has been combined before, and is skipped.

    `phases` is keyed by the prefix of the metrics' names, such as "val_". Keras's own metrics are computed
    anew from all ranks' sums. Anything else gets the mean of the ranks that have it, weighted by their
    samples.
    """
    own, metrics = {}, {}
    for key, value in logs.items():
        if not _is_numeric(value) or (key in done and np.array_equal(value, done[key], equal_nan=True)):
            continue
        prefix = max((it for it in phases if key.startswith(it)), key=len, default="")
        phase = phases.get(prefix, Phase())
        metrics[key], sums, result = phase.states.get(key.removeprefix(prefix), (None, None, None))
        is_its_result = result is not None and np.array_equal(result, value, equal_nan=True)
        own[key] = _Entry(np.asarray(value), phase.samples, sums if is_its_result else None)

    entries: dict[str, dict[int, _Entry]] = {}
    for sender, of_rank in gather_by_rank(own, "metrics").items():
        for key, entry in of_rank.items():
            entries.setdefault(key, {})[sender] = entry
    results = {key: _mean(list(it.values())) for key, it in entries.items()}
    summed = {key: it for key, it in entries.items() if all(entry.sums is not None for entry in it.values())}
    if summed:
        # A rank without samples may not have built the metric.
        computed = {key: _result_of(metrics[key], it) for key, it in summed.items() if min(it) == rank()}
        for found in gather_by_rank(computed, "results of the metrics").values():
            results.update(found)
    for key, result in results.items():
        logs[key] = done[key] = result if result.ndim else float(result)


def _mean(entries: list[_Entry]) -> np.ndarray:
    counted = [it for it in entries if it.samples > 0] or entries
    values = np.array([it.value for it in counted], float)
    if (values == values[0]).all():
        return np.asarray(values[0])
    return np.asarray(np.average(values, axis=0, weights=[it.samples or 1 for it in counted]))


def _result_of(metric: Any, entries: dict[int, _Entry]) -> np.ndarray:
    kept = [it.copy() for it in read(metric.variables)]
    totals = [sum(sums) for sums in zip(*(it.sums or () for it in entries.values()), strict=True)]
    _assign(metric.variables, totals)
    result = np.asarray(metric.result(), float)
    _assign(metric.variables, kept)
    return result


def _assign(variables: list[Any], values: list[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _leaves(metric: Any) -> list[Any]:
    return list(metric.metrics) if type(metric).__name__ == "CompileMetrics" else [metric]


def _keeps_sums(metric: Any) -> bool:
    """Whether its state is known to be sums, which is not so if the user has written its `result`."""
    is_keras_own = type(metric).result.__module__.startswith(("keras.", "tf_keras."))
    return is_keras_own and bool(metric.variables)


def _is_numeric(value: object) -> bool:
    if isinstance(value, np.ndarray) or tf.is_tensor(value):
        return np.asarray(value).dtype.kind in "fiu"
    return isinstance(value, numbers.Real)
