"""`tfwire demo`: two workers train one network on handwritten digits, on gRPC and then on tfwire."""

import hashlib
import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tfwire
from tfwire import _formatting, _tasks

_DIGITS = Path(__file__).parent / "_digits/digits.csv.gz"
_LAYERS = ((64, 2048), (2048, 2048), (2048, 10))
_TRAINING_ROWS = 1500
_BATCH = 16


@dataclass(frozen=True)
class Outcome:
    step_seconds: float
    accuracy: float
    weights: str
    received: dict[str, int]


def run(protocol: str, steps: int) -> None:
    parameters = sum(inputs * outputs for inputs, outputs in _LAYERS)
    print(f"Two workers train {parameters:,} weights on handwritten digits for {steps} steps.\n", flush=True)
    stock, ours = train_on_two_workers("grpc", steps), train_on_two_workers(protocol, steps)

    rows = [("protocol", "step", "speed-up", "accuracy", "transport used")]
    for name, outcome in (("grpc", stock), (protocol, ours)):
        used = ", ".join(
            f"{transport} ({_formatting.size(count)})" for transport, count in outcome.received.items()
        )
        speed_up = stock.step_seconds / outcome.step_seconds
        rows.append(
            (
                name,
                f"{outcome.step_seconds * 1e3:.1f} ms",
                f"{speed_up:.2f}x",
                f"{outcome.accuracy:.1%}",
                used or "grpc",
            )
        )
    print(_formatting.table(rows))
    if ours.weights != stock.weights:
        raise tfwire.Error("the two runs ended with different weights")
    print("\nBoth runs ended with the same weights, bit for bit.")


def train_on_two_workers(protocol: str, steps: int) -> Outcome:
    cluster = _tasks.local_cluster(worker=2)
    variables = [_tasks.tf_config(cluster, "worker", index, protocol) for index in range(2)]
    with _tasks.launch(variables, mpirun=protocol == "grpc+mpi") as workers:
        for index, worker in enumerate(workers):
            worker.start(_train, index, steps)
        outcome: Outcome = _tasks.results(workers)[0]
        return outcome


def digits() -> tuple[Any, Any]:
    """The images and their labels."""
    import numpy as np

    rows = np.loadtxt(_DIGITS, delimiter=",", dtype="float32")
    return rows[:, :-1] / 16, rows[:, -1].astype("int32")


def _train(worker: int, steps: int) -> Outcome:
    """An ordinary TensorFlow program, but for the lines that name tfwire."""
    import numpy as np
    import tensorflow as tf

    tfwire.register()
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    images, labels = digits()
    with strategy.scope():
        weights = [
            tf.Variable(tf.random.stateless_normal(shape, [layer, 0], stddev=(2 / shape[0]) ** 0.5))
            for layer, shape in enumerate(_LAYERS)
        ]

    def predict(batch: tf.Tensor) -> tf.Tensor:
        for hidden in weights[:-1]:
            batch = tf.nn.relu(batch @ hidden)
        return batch @ weights[-1]

    def descend(batch: tf.Tensor, truth: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(truth, predict(batch)))
        gradients = tf.distribute.get_replica_context().all_reduce("sum", tape.gradient(loss, weights))
        for weight, gradient in zip(weights, gradients, strict=True):
            tf.raw_ops.ResourceApplyGradientDescent(var=weight.handle, alpha=0.015, delta=gradient)

    step = tf.function(lambda batch, truth: strategy.run(descend, args=(batch, truth)))
    seconds = []
    for rows in np.random.default_rng(worker).integers(_TRAINING_ROWS, size=(steps, _BATCH)):
        start = time.perf_counter()
        step(images[rows], labels[rows])
        seconds.append(time.perf_counter() - start)

    guesses = predict(images[_TRAINING_ROWS:]).numpy().argmax(axis=1)
    return Outcome(
        step_seconds=statistics.median(seconds),
        accuracy=float(np.mean(guesses == labels[_TRAINING_ROWS:])),
        weights=hashlib.sha256(b"".join(weight.numpy().tobytes() for weight in weights)).hexdigest(),
        received={name: it["bytes_received"] for name, it in tfwire.stats().items() if it["bytes_received"]},
    )
