"""Measures a step under ParameterServerStrategy in one run: a coordinator, a worker and a server.

Run it on a quiet machine.
"""

import hashlib
import importlib
import itertools
import os
import statistics
from pathlib import Path

from report import ALLOCATOR, median_seconds

import tfwire
from tfwire import _demo, _formatting, _tasks
from tfwire._bench import pulls

TURNS = 3
WAYS = {
    "grpc": ("grpc", {}),
    pulls.TUNED: ("grpc", pulls.TUNED_MALLOC),
    "grpc+wire": ("grpc+wire", {}),
    "grpc+wire, TFWIRE_ALLOCATOR=1": ("grpc+wire", ALLOCATOR),
    "grpc+tcp": ("grpc+tcp", {}),
}


def train() -> tuple[float, str]:
    import tensorflow as tf

    tfwire.register()
    strategy = tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    images, labels = _demo.digits()
    with strategy.scope():
        shapes = enumerate([(64, 2048), (2048, 2048), (2048, 10)])
        weights = [tf.Variable(tf.random.stateless_normal(s, [i, 7]) * (2 / s[0]) ** 0.5) for i, s in shapes]

    def step(seed: tf.Tensor) -> None:
        rows = tf.random.stateless_uniform([32], [seed, 1], 0, len(labels), tf.int32)
        with tf.GradientTape() as tape:
            hidden = tf.nn.relu(tf.nn.relu(tf.gather(images, rows) @ weights[0]) @ weights[1])
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
                tf.gather(labels, rows), hidden @ weights[2]
            )
            loss = tf.reduce_mean(losses)
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(0.1 * gradient)

    traced, seeds = tf.function(step), itertools.count()
    seconds = median_seconds(
        lambda: (coordinator.schedule(traced, args=(tf.constant(next(seeds)),)), coordinator.join())
    )
    return seconds, hashlib.sha256(b"".join(weight.numpy().tobytes() for weight in weights)).hexdigest()


def measure(protocol: str, extra: dict[str, str]) -> tuple[float, str]:
    cluster = _tasks.local_cluster(chief=1, worker=1, ps=1)
    with _tasks.launch([_tasks.tf_config(cluster, job, 0, protocol) | extra for job in cluster]) as tasks:
        for task in tasks[1:]:
            task.start(pulls.target)
        return tasks[0].call(train)


def main() -> None:
    turns = [[measure(*way) for way in WAYS.values()] for _ in range(TURNS)]
    assert len({weights for turn in turns for _, weights in turn}) == 1
    medians = [statistics.median(seconds for seconds, _ in column) for column in zip(*turns, strict=True)]
    rows = [
        [name, f"{it * 1e3:.1f} ms", f"{medians[0] / it:.1f}x"]
        for name, it in zip(WAYS, medians, strict=True)
    ]
    print(_formatting.table([["", "step", "speed-up"], *rows]))


if __name__ == "__main__":
    # The tasks import their functions by the name of this file.
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    importlib.import_module(Path(__file__).stem).main()
