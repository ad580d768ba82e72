"""Small Keras models and their data, for the tests of training."""

import keras
import numpy as np
import tensorflow as tf

import tfwire.collectives as hvd

FEATURES = 4


def rows(count, seed=0):
    x = np.random.default_rng(seed).normal(size=(count, FEATURES)).astype("float32")
    return x, (x.sum(1, keepdims=True) + seed).astype("float32")


def shard(batches=3, size=4):
    """This rank's own batches."""
    return tf.data.Dataset.from_tensor_slices(rows(batches * size, hvd.rank())).batch(size)


def randomized(model, seed):
    random = np.random.default_rng(seed)
    for weight in model.trainable_weights:
        weight.assign(random.normal(size=weight.shape, scale=0.3).astype("float32"))
    return model


def network(*hidden, seed=0, package=keras):
    return randomized(package.Sequential([package.Input([FEATURES]), *hidden, package.layers.Dense(1)]), seed)


def compiled(optimizer=None, *hidden, package=keras, **options):
    """It starts differently at each rank."""
    model = network(*hidden, seed=hvd.rank(), package=package)
    model.compile(optimizer or hvd.DistributedOptimizer(package.optimizers.SGD(0.05)), "mse", **options)
    return model


def callbacks():
    return [hvd.callbacks.BroadcastGlobalVariablesCallback(0), hvd.callbacks.MetricAverageCallback()]


def flat(variables):
    return np.concatenate([np.ravel(np.asarray(it, "float64")) for it in variables])


def assert_same(results):
    for result in results[1:]:
        np.testing.assert_equal(result, results[0])
