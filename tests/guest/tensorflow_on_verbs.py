"""Sends tensors round three TensorFlow servers on grpc+verbs, and then on grpc+gdr.

`tensorflow.sh` runs it in the guest, where importing TensorFlow takes minutes: so they share a process.
"""

import numpy as np
import tensorflow as tf

import tfwire
from tfwire import _tasks

TASKS = 3
# Empty, inline, just too large for that, read, and past Soft-RoCE's longest read of 8 MiB.
ELEMENTS = (0, 1, 1000, 8193, 300_000, 2_500_001)
COPIED_BYTES = 1 << 20


def relay() -> tuple[tf.Tensor, tf.Tensor]:
    """The input and output of a graph in which each task after the first adds its number, and back."""
    with tf.device("/job:worker/task:0"):
        source = tf.compat.v1.placeholder(tf.int32, [None])
        value = tf.bitwise.invert(source)
    for task in range(1, TASKS):
        with tf.device(f"/job:worker/task:{task}"):
            value = value + task
    with tf.device("/job:worker/task:0"):
        return source, tf.bitwise.invert(value)


def send_round(transport: str) -> None:
    before = {name: it["tensors_received"] for name, it in tfwire.stats().items()}
    cluster = tf.train.ClusterSpec(_tasks.local_cluster(worker=TASKS))
    servers = [
        tf.distribute.Server(cluster, "worker", task, protocol=f"grpc+{transport}") for task in range(TASKS)
    ]

    # The optimisers would fold the additions, and the hops with them.
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    random = np.random.default_rng(0)
    with tf.Graph().as_default(), tf.compat.v1.Session(servers[0].target, config=config) as session:
        source, result = relay()
        for elements in ELEMENTS:
            values = random.integers(-(1 << 30), 1 << 30, elements, dtype=np.int32)
            expected = ~(~values + sum(range(TASKS)))
            np.testing.assert_array_equal(session.run(result, {source: values}), expected)
            print(f"{values.nbytes} bytes went round {TASKS} tasks")

    sizes = [4 * elements for elements in ELEMENTS]
    stats = tfwire.stats()
    verbs = stats.pop(transport)
    print(f"{transport}: {verbs}")
    greetings = TASKS - 1
    assert verbs["tensors_received"] == TASKS * len(sizes) + greetings
    assert verbs["bytes_received"] == TASKS * sum(sizes)
    assert verbs["bytes_read"] == TASKS * sum(size for size in sizes if size > COPIED_BYTES)
    assert all(other["tensors_received"] == before[name] for name, other in stats.items()), stats


if __name__ == "__main__":
    tfwire.register()
    send_round("verbs")
    send_round("gdr")
