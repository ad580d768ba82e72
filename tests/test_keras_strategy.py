"""Keras 3 under tfwire.distribute's strategy gives what it gives in one process."""

import contextlib
import functools
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfwire
from clusters import cluster, error_of, on_all, received
from models import assert_same, flat, network, randomized, rows

# The last batch gives three workers 1, 1 and 0 rows.
ROWS, BATCH = 20, 9


@pytest.fixture(scope="module")
def three():
    with cluster("grpc+wire", worker=3) as tasks:
        on_all(tasks, replicas)
        yield functools.partial(on_all, tasks)


@functools.cache
def strategy():
    return tfwire.distribute.MultiWorkerMirroredStrategy()


def replicas():
    return strategy().num_replicas_in_sync


class OwnStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self(data[0], training=True) - data[1]))
        self.optimizer.apply_gradients(zip(tape.gradient(loss, self.weights), self.weights, strict=True))
        return self.compute_metrics(data[0], data[1], self(data[0]))


SGD = functools.partial(keras.optimizers.SGD, 0.05)
CASES = {
    "clipnorm": {"optimizer": lambda: SGD(clipnorm=0.1)},
    "global_clipnorm": {"optimizer": lambda: keras.optimizers.AdamW(0.01, global_clipnorm=0.1, use_ema=True)},
    "clipvalue, accumulated": {"optimizer": lambda: SGD(clipvalue=0.1, gradient_accumulation_steps=2)},
    "loss scaling": {
        "optimizer": lambda: keras.optimizers.LossScaleOptimizer(SGD(), 2.0**15, 2),
        "outlier": 1e38,
    },
    "steps_per_execution": {"steps_per_execution": 2},
    "own step": {"kind": OwnStep},
    "sum, regularized": {
        "loss": keras.losses.MeanSquaredError(reduction="sum"),
        "layers": lambda: [keras.layers.Dense(3, kernel_regularizer="l2")],
    },
    "synchronized": {
        "layers": lambda: [keras.layers.Dense(3), keras.layers.BatchNormalization(synchronized=True)]
    },
    "masked": {"layers": lambda: [keras.layers.Embedding(9, 2, mask_zero=True)], "has_words": True},
}


def train(scope, optimizer=SGD, layers=list, kind=keras.Sequential, loss="mse", **options):
    x, y = rows(ROWS)
    y[0] += options.pop("outlier", 0)
    if options.pop("has_words", False):
        x, y = np.int32(np.abs(x) * 2), x[..., None]
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH)
    with scope:
        model = kind([keras.Input([4], dtype=x.dtype.name), *layers(), keras.layers.Dense(1)])
        randomized(model, 0).compile(optimizer(), loss, metrics=["mae"], **options)
    history = model.fit(data, epochs=2, verbose=0).history
    results = [history["mae"], model.evaluate(data, verbose=0)[-1:], model.predict(data, verbose=0)]
    return flat([*model.get_weights(), *results])


def train_both_ways(case):
    found = train(strategy().scope(), **CASES[case])
    if strategy().cluster_resolver.task_id == 0:
        np.testing.assert_allclose(
            found, train(contextlib.nullcontext(), **CASES[case]), rtol=1e-4, atol=1e-5
        )
    assert list(received()) == ["shm"]
    return found


@pytest.mark.parametrize("case", CASES)
def test_fit_evaluate_and_predict(three, case):
    assert_same(three(train_both_ways, case))


def use_dropout_and_local_statistics():
    with strategy().scope():
        dropout = keras.layers.Dropout(0.5, seed=1)
    kept = strategy().run(lambda: dropout(tf.ones([64]), training=True))
    found = train(
        strategy().scope(), layers=lambda: [keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
    )
    assert np.isfinite(found).all()
    return strategy().experimental_local_results(kept)[0].numpy().tobytes(), found


def test_dropout_differs_and_batch_statistics_agree(three):
    masks, results = zip(*three(use_dropout_and_local_statistics), strict=True)
    assert len(set(masks)) == 3
    assert_same(results)


def misuse():
    (x, y), outside = rows(6), network()
    with strategy().scope():
        assert "made outside strategy.scope()" in error_of(outside.compile, "sgd", "mse")[1]
        model = network()
    assert "compile it there too" in error_of(model.compile, "sgd", "mse")[1]
    data = tf.data.Dataset.from_tensor_slices((x, y))
    with pytest.warns(UserWarning, match="give shuffle a seed") as warned:
        for seed in (None, 0):
            strategy().experimental_distribute_dataset(data.shuffle(6, seed).batch(3))
    np.testing.assert_allclose(model.predict_on_batch(x), outside(x), rtol=1e-5)
    return len(warned)


def test_what_would_differ_from_one_process_is_refused_or_warned_of(three):
    assert three(misuse) == [1] * 3


def resume(folder):
    def crash(epoch, logs):
        if epoch == 2:
            raise InterruptedError

    def fit(*callbacks):
        with strategy().scope():
            model = network(keras.layers.BatchNormalization())
            model.compile(keras.optimizers.Adam(0.05), "mse")
        history = model.fit(*rows(6), epochs=4, shuffle=False, verbose=0, callbacks=list(callbacks))
        return history.epoch, flat(model.get_weights())

    _, expected = fit(keras.callbacks.ModelCheckpoint(folder / "all.weights.h5", save_weights_only=True))
    with pytest.raises(InterruptedError):
        fit(
            keras.callbacks.BackupAndRestore(str(folder)),
            keras.callbacks.LambdaCallback(on_epoch_begin=crash),
        )
    if strategy().cluster_resolver.task_id == 0:
        shutil.rmtree(folder / "worker-0")
    epochs, found = fit(keras.callbacks.BackupAndRestore(str(folder)))
    np.testing.assert_array_equal(found, expected)
    saved = network(keras.layers.BatchNormalization())
    saved.load_weights(folder / "all.weights.h5")
    np.testing.assert_array_equal(flat(saved.weights), expected)
    return epochs


def test_workers_share_a_checkpoint_and_resume_from_the_latest_backup(three, tmp_path):
    assert three(resume, tmp_path) == [[2, 3]] * 3
    assert [it.name for it in tmp_path.iterdir()] == ["all.weights.h5"]
