"""Metrics over the samples of all ranks."""

import keras
import numpy as np
import pytest

import tfwire.collectives as hvd
from fit.helpers import PACKAGES
from models import callbacks, randomized, rows


class Largest(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="largest")
        self.value = self.add_weight(initializer="zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(float(hvd.rank()))

    def result(self):
        return self.value


def measure(which):
    package, (x, y) = PACKAGES[which](), rows(100)
    y, own = np.float32(y + np.arange(100)[:, None] / 20 > 2), [slice(0, 90), slice(90, 99), slice(99, 100)]
    model = randomized(package.Sequential([package.Input([4]), package.layers.Dense(1, "sigmoid")]), 0)
    metrics = [package.metrics.AUC(name="auc"), "accuracy", *[Largest()] * (package is keras)]
    model.compile(hvd.DistributedOptimizer(package.optimizers.SGD(0.0)), "mse", metrics=metrics)
    expected = model.evaluate(x, y, verbose=0, return_dict=True) | {"largest": 0.11}
    data, seen = (x[own[hvd.rank()]], y[own[hvd.rank()]]), {}
    earlier = package.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: (seen.update(logs), logs.update(rank=hvd.rank()))
    )
    history = model.fit(*data, validation_data=data, verbose=0, callbacks=[earlier, *callbacks()]).history
    evaluated = model.evaluate(*data, verbose=0, return_dict=True, callbacks=callbacks())
    for key, value in evaluated.items():
        assert [value, seen[key], seen[f"val_{key}"]] == pytest.approx([expected[key]] * 3, rel=1e-5), key
    assert len(evaluated) >= 3 and history["rank"] == pytest.approx([0.11])


@pytest.mark.parametrize("which", PACKAGES)
def test_metrics_are_those_of_all_samples_for_callbacks_in_any_order(three, which):
    three(measure, which)
