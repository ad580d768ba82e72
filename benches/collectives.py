"""Measures the collectives of MultiWorkerMirroredStrategy on each protocol, in one run, with two workers.

Run it on a quiet machine.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from report import LARGE, median_seconds

import tfwire
from tfwire import _demo, _formatting, _tasks

TURNS = 3
PROTOCOLS = ["grpc", "grpc+wire", "grpc+tcp"]


def mirrored_sums() -> list[float]:
    import tensorflow as tf

    tfwire.register()
    strategy = tf.distribute.MultiWorkerMirroredStrategy()

    def measure(size: int, rounds: int) -> float:
        values = tf.Variable(tf.ones(size // 4))
        step = tf.function(
            lambda: strategy.run(
                lambda: tf.distribute.get_replica_context().all_reduce("sum", [values.read_value()])
            )
        )
        assert tf.reduce_all(step()[0] == 2)
        return median_seconds(step, rounds)

    return [measure(LARGE, 30), measure(4, 1000)]


def on_two_ranks(function: Callable[[], list[float]], protocol: str) -> list[float]:
    cluster, path = _tasks.local_cluster(worker=2), {"PYTHONPATH": str(Path(__file__).parent)}
    variables = [_tasks.tf_config(cluster, "worker", rank, protocol) | path for rank in range(2)]
    with _tasks.launch(variables) as tasks:
        for task in tasks:
            task.start(function)
        return list(_tasks.results(tasks)[0])


def main() -> None:
    turns: dict[str, list[list[float]]] = defaultdict(list)
    for _ in range(TURNS):
        trained = {protocol: _demo.train_on_two_workers(protocol, 40) for protocol in PROTOCOLS}
        assert len({outcome.weights for outcome in trained.values()}) == 1
        for protocol in PROTOCOLS:
            turns[protocol].append([*on_two_ranks(mirrored_sums, protocol), trained[protocol].step_seconds])
    rows = [["", "all-reduce of 64 MiB", "of 4 B", "training step"]]
    for name, found in turns.items():
        cells = [f"{statistics.median(times) * 1e3:.2f} ms" for times in zip(*found, strict=True)]
        rows.append([name, *cells])
    print(_formatting.table(rows))


if __name__ == "__main__":
    # By its name, so that the tasks can import its functions.
    __import__("collectives").main()
