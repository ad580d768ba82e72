"""Training under both strategies ends with gRPC's weights, and none of its tensors go over gRPC."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from clusters import PROTOCOLS, cluster, on_all, received, resolver, serve

STEPS = 8
LEGACY_KERAS = {"TF_USE_LEGACY_KERAS": "1"}


def new_weights():
    shapes = [(20, 600), (600, 600), (600, 1), ()]
    return [
        tf.Variable(tf.random.stateless_normal(shape, [i, 1], stddev=0.05)) for i, shape in enumerate(shapes)
    ]


def gradients(weights, seed):
    x = tf.random.stateless_normal([8, 20], [seed, 2])
    with tf.GradientTape() as tape:
        guess = tf.tanh(tf.tanh(x @ weights[0]) @ weights[1]) @ weights[2] + weights[3]
        loss = tf.reduce_mean((guess - x[:, :1]) ** 2)
    return tape.gradient(loss, weights)


def as_bytes(weights):
    return b"".join(np.asarray(weight).tobytes() for weight in weights)


def train_mirrored():
    strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver())
    with strategy.scope():
        weights = new_weights()

    def step(seed):
        context = tf.distribute.get_replica_context()
        seed = context.num_replicas_in_sync * seed + context.replica_id_in_sync_group
        for weight, gradient in zip(
            weights, context.all_reduce("mean", gradients(weights, seed)), strict=True
        ):
            weight.values[0].assign_sub(0.1 * gradient)
        return context.all_gather(tf.fill([1], seed), axis=0)

    run = tf.function(lambda seed: strategy.run(step, args=(seed,)))
    for seed in range(STEPS):
        assert run(tf.constant(seed)).numpy().tolist() == [2 * seed, 2 * seed + 1]
    return as_bytes(weights)


def train_with_a_server():
    strategy = tf.distribute.ParameterServerStrategy(resolver())
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        weights = new_weights()

    def step(seed):
        for weight, gradient in zip(weights, gradients(weights, seed), strict=True):
            weight.assign_sub(0.1 * gradient)

    run = tf.function(step)
    for seed in range(STEPS):
        coordinator.schedule(run, args=(tf.constant(seed),))
    coordinator.join()
    return as_bytes(weights)


def fit_keras():
    strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver())
    tf.keras.utils.set_random_seed(1)
    with strategy.scope():
        model = tf.keras.Sequential(
            [tf.keras.layers.Dense(3000, "tanh", input_shape=[20]), tf.keras.layers.Dense(1)]
        )
        model.compile("sgd", "mse")
    x = np.random.default_rng(1).normal(size=(64, 20)).astype("float32")
    model.fit(tf.data.Dataset.from_tensor_slices((x, x[:, :1])).batch(16), epochs=2, verbose=0)
    return as_bytes(model.get_weights())


@functools.cache
def mirrored(*protocols, train=train_mirrored):
    with cluster(list(protocols), LEGACY_KERAS, worker=2) as workers:
        first, second = on_all(workers, train)
        assert first == second
        return first, on_all(workers, received)


@functools.cache
def with_a_server(*protocols):
    with cluster(list(protocols), chief=1, worker=1, ps=1) as tasks:
        # An eager client starts its server last, but under MPI all ranks must start theirs at once.
        for task in tasks[1:]:
            task.start(serve)
        weights = tasks[0].call(train_with_a_server)
        for task in tasks[1:]:
            task.result()
        return weights, on_all(tasks, received)


def assert_like_grpc(job, protocols, transports, **options):
    weights, carried = job(*protocols, **options)
    assert weights == job(*["grpc"] * len(protocols), **options)[0]
    assert [sorted(each) for each in carried] == transports
    assert all(sum(each.values()) >= len(weights) for each in carried if each)


# The rendezvous is tested on each protocol in test_session.py, so here the others are slow checks.
CARRIERS = [
    pytest.param(protocol, transport, marks=() if protocol in ("grpc+wire", "grpc+tcp") else pytest.mark.slow)
    for protocol, transport in PROTOCOLS.items()
]


@pytest.mark.parametrize(("protocol", "transport"), CARRIERS)
def test_multi_worker_mirrored_strategy(protocol, transport):
    assert_like_grpc(mirrored, [protocol] * 2, [[transport]] * 2)


@pytest.mark.parametrize(("protocol", "transport"), CARRIERS)
def test_parameter_server_strategy(protocol, transport):
    assert_like_grpc(with_a_server, [protocol] * 3, [[transport]] * 3)


def test_keras_fit():
    assert_like_grpc(mirrored, ["grpc+wire"] * 2, [["shm"]] * 2, train=fit_keras)


def test_a_stock_worker_among_mirrored_ones():
    assert_like_grpc(mirrored, ["grpc+wire", "grpc"], [["grpc"], []])


def test_a_stock_worker_beside_a_tfwire_server():
    assert_like_grpc(with_a_server, ["grpc+wire", "grpc", "grpc+wire"], [["shm"], [], ["grpc", "shm"]])
