"""Seeded random Keras programs end, on two and three ranks, with the weights of one process."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfwire.collectives as hvd
from models import assert_same, callbacks, flat
from ranks import job, processes

ROWS, WORDS, EPOCHS = 4, 12, 2
LAYERS = [
    lambda: keras.layers.Dense(5, "tanh"),
    lambda: keras.layers.Dense(3, kernel_constraint=keras.constraints.MaxNorm(0.5)),
    lambda: keras.layers.Dense(4, trainable=False),
    lambda: keras.layers.LayerNormalization(),
    lambda: keras.layers.BatchNormalization(synchronized=True, momentum=0.7, epsilon=0.1),
]
# With a large epsilon, or a gradient that is zero but for rounding would move its weight.
OPTIMIZERS = [
    lambda **options: keras.optimizers.SGD(0.05, **options),
    lambda **options: keras.optimizers.SGD(0.05, 0.9, nesterov=True, **options),
    lambda **options: keras.optimizers.Adam(0.02, epsilon=0.01, **options),
    lambda **options: keras.optimizers.RMSprop(0.01, epsilon=0.01, **options),
]
OPTIONS = [{}, {"clipnorm": 0.1}, {"global_clipnorm": 0.2}, {"clipvalue": 0.05}, {"weight_decay": 0.1}]
OPTIONS += [{"use_ema": True, "ema_momentum": 0.5}, {"gradient_accumulation_steps": 2}]
CALLBACKS = [
    lambda: keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.5),
    lambda: keras.callbacks.ReduceLROnPlateau("loss", patience=0, min_delta=100),
    lambda: keras.callbacks.EarlyStopping("loss", min_delta=100),
    lambda: hvd.callbacks.LearningRateScheduleCallback(0.02, lambda epoch: 1 + epoch),
]


@pytest.fixture(scope="module")
def tasks():
    with processes(3) as started:
        yield started


def run_program(seed):
    choose, size = random.Random(seed), hvd.size()
    mode = ["eager", "graph", "xla"][seed % 3]
    layers, others = (
        choose.choices(LAYERS, k=choose.randint(1, 3)),
        choose.sample(CALLBACKS, choose.randint(0, 2)),
    )
    make_optimizer, options = choose.choice(OPTIMIZERS), choose.choice(OPTIONS)
    scales_loss, is_sparse = choose.random() < 0.25, choose.random() < 0.3
    steps_per_execution = 1 if mode == "eager" else choose.choice([1, 1, 2])
    lengths = choose.choice([[3] * size, [choose.randint(1, 4) for _ in range(size)]])
    order = choose.sample(range(2 + len(others)), 2 + len(others))
    data = np.random.default_rng(seed)
    words, targets = data.integers(0, WORDS, (4, size, ROWS, 2)), data.normal(size=(4, size, ROWS, 1))
    inputs = words.astype("int32") if is_sparse else np.float32(words / WORDS)

    def fit(ranks, is_distributed):
        first = [keras.layers.Embedding(WORDS, 2), keras.layers.Flatten()] if is_sparse else []
        stack = [
            keras.Input([2], dtype=inputs.dtype.name),
            *first,
            *(it() for it in layers),
            keras.layers.Dense(1),
        ]
        model = keras.Sequential(stack)
        weights = np.random.default_rng(hvd.rank() * is_distributed)
        model.set_weights([np.abs(weights.normal(size=it.shape, scale=0.4)) for it in model.weights])
        optimizer = make_optimizer(**options)
        if is_distributed:
            # Slices are clipped and squared one by one, so how they are split would matter.
            hvd.DistributedOptimizer(optimizer, sparse_as_dense=True)
        else:
            apply = optimizer.apply
            optimizer.apply = lambda grads, trainable_variables: apply(
                [tf.convert_to_tensor(it) for it in grads], trainable_variables
            )
        model.compile(
            keras.optimizers.LossScaleOptimizer(optimizer, 4.0, 2) if scales_loss else optimizer,
            "mse",
            run_eagerly=mode == "eager" or not is_distributed,
            jit_compile=mode == "xla" and is_distributed,
            steps_per_execution=steps_per_execution if is_distributed else 1,
        )

        def batches():
            for step in range(max(lengths[it] for it in ranks)):
                present = [it for it in ranks if step < lengths[it]]
                # A rank that has run out gives nothing, and the average still divides by all.
                weight = np.full(ROWS * len(present), len(present) / len(ranks), "float32")
                yield (
                    inputs[step, present].reshape(-1, 2),
                    np.float32(targets[step, present].reshape(-1, 1)),
                    weight,
                )

        specs = (tf.TensorSpec([None, 2], inputs.dtype), tf.TensorSpec([None, 1]), tf.TensorSpec([None]))
        dataset = tf.data.Dataset.from_generator(batches, output_signature=specs)
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(len(list(batches()))))
        listed = [*(callbacks() if is_distributed else [None, None]), *(it() for it in others)]
        model.fit(dataset, epochs=EPOCHS, verbose=0, callbacks=[listed[it] for it in order if listed[it]])
        return flat(model.weights)

    found = fit([hvd.rank()], True)
    if hvd.rank() == 0:
        np.testing.assert_allclose(found, fit(range(size), False), rtol=2e-4, atol=2e-5)
    return found


@pytest.mark.parametrize(
    "seed", [pytest.param(it, marks=[pytest.mark.slow] * (it >= 4)) for it in range(200)]
)
def test_a_random_program(tasks, seed):
    with job(tasks[: 2 + seed % 2]) as run:
        assert_same(run(run_program, seed))
