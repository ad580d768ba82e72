"""Mixed precision, batch normalization, learning rates and graph mode."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tfwire.collectives as hvd
from fit.helpers import PACKAGES
from models import assert_same, callbacks, compiled, flat, network, rows
from ranks import job, processes


def train_in_half_precision(which):
    package = PACKAGES[which]()
    package.mixed_precision.set_global_policy("mixed_float16")
    try:
        model = compiled(None, package.layers.Dense(4), package=package)
    finally:
        package.mixed_precision.set_global_policy("float32")
    x, y = rows(64, hvd.rank())
    # It overflows at one rank, and all must skip that step.
    x[0] *= 1e6 if hvd.rank() == 1 else 1
    model.fit(x, y, batch_size=4, shuffle=False, verbose=0, callbacks=callbacks())
    assert "LossScale" in type(model.optimizer).__name__ and np.isfinite(flat(model.weights)).all()
    assert not np.array_equal(
        flat(model.weights), flat(network(package.layers.Dense(4), package=package).weights)
    )
    return flat(model.weights)


@pytest.mark.parametrize("which", PACKAGES)
def test_mixed_float16_as_scripts_write_it(three, which):
    assert_same(three(train_in_half_precision, which))


def normalize(which, make):
    package, (x, y) = PACKAGES[which](), rows(12)
    x += np.float32(1000 + np.arange(12)[:, None])

    def train(layer, optimizer, part):
        model = network(layer, package=package)
        model.compile(optimizer, "mse")
        model.fit(x[part], y[part], epochs=2, verbose=0, shuffle=False)
        return flat(model.weights)

    plain = package.layers.BatchNormalization
    layer = hvd.SyncBatchNormalization(momentum=0.5) if make else plain(momentum=0.5, synchronized=True)
    own = slice(4 * hvd.rank(), 4 * hvd.rank() + 4)
    found = train(layer, hvd.DistributedOptimizer(package.optimizers.SGD(0.05)), own)
    expected = train(plain(momentum=0.5), package.optimizers.SGD(0.05), slice(None))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    if hvd.rank() == 0:
        # A model that is not distributed waits for nobody.
        train(plain(synchronized=True), package.optimizers.SGD(0.05), own)


@pytest.mark.parametrize(("which", "make"), [("Keras 3", False), ("Keras 3", True), ("tf-keras", False)])
def test_synchronized_batch_normalization_sees_the_whole_batch(three, which, make):
    three(normalize, which, make)


def change_the_rate(which, corrects):
    package = PACKAGES[which]()
    model = package.Sequential(
        [package.Input([1]), package.layers.Dense(1, kernel_initializer="zeros", use_bias=False)]
    )
    model.compile(hvd.DistributedOptimizer(package.optimizers.SGD(1.0, 0.5)), lambda _, y: y)
    schedule = hvd.callbacks.LearningRateScheduleCallback(1.0, 4.0, 1, momentum_correction=corrects)
    model.fit(np.ones([1, 1]), np.ones([1, 1]), epochs=2, verbose=0, callbacks=[schedule])
    return flat(model.weights).item()


@pytest.mark.parametrize("which", PACKAGES)
def test_momentum_is_corrected_for_a_new_rate(three, which):
    assert three(change_the_rate, which, True) == [-1 - (4 + 0.5 * 4)] * 3
    assert three(change_the_rate, which, False) == [-1 - (4 + 0.5 * 1)] * 3


def fit_in_a_session():
    with tf.Graph().as_default():
        start = tf_keras.initializers.Constant(hvd.rank())
        model = tf_keras.Sequential([tf_keras.layers.Dense(1, kernel_initializer=start, input_shape=[4])])
        model.compile(hvd.DistributedOptimizer(tf_keras.optimizers.legacy.SGD(0.01, 0.9)), "mse")
        warm_up = hvd.callbacks.LearningRateWarmupCallback(0.01, 2, steps_per_epoch=2)
        history = model.fit(*rows(8, hvd.rank()), 4, epochs=2, verbose=0, callbacks=[*callbacks(), warm_up])
        return flat(model.get_weights()), history.history["loss"]


def test_tf_keras_in_graph_mode():
    with processes(2) as tasks, job(tasks) as run:
        assert_same(run(fit_in_a_session))
