"""Measures the collectives of docs/performance.md in one run, with two ranks, beside Open MPI and Gloo.

Run it on a quiet machine. Gloo needs PyTorch: give a Python that has it as the argument.
"""

import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from report import LARGE, median_seconds

import tfwire
from tfwire import _demo, _table, _tasks

TURNS = 3
PROTOCOLS = ["grpc", "grpc+wire", "grpc+tcp"]
GLOO = f"""
import os, statistics, sys, time
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
rank = int(os.fork() == 0)
import torch, torch.distributed as group
group.init_process_group("gloo", init_method="file://" + sys.argv[1], rank=rank, world_size=2)
values, seconds = torch.zeros({LARGE // 4}), []
for _ in range(33):
    start = time.perf_counter()
    group.all_reduce(values)
    seconds.append(time.perf_counter() - start)
group.barrier()
rank or print(statistics.median(seconds[3:]))
"""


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


def eager_sums() -> list[float]:
    import tensorflow as tf

    import tfwire.collectives as hvd

    hvd.init()
    large, small = tf.ones(LARGE // 4), tf.ones(1)
    return [median_seconds(lambda: hvd.allreduce(large)), median_seconds(lambda: hvd.allreduce(small), 1000)]


def mpi_sum() -> list[float]:
    import numpy as np
    from mpi4py import MPI

    values, total = np.ones(LARGE // 4, "float32"), np.ones(LARGE // 4, "float32")
    return [median_seconds(lambda: MPI.COMM_WORLD.Allreduce(values, total))]


def on_two_ranks(function: Callable[[], list[float]], protocol: str) -> list[float]:
    cluster, path = _tasks.local_cluster(worker=2), {"PYTHONPATH": str(Path(__file__).parent)}
    variables = [_tasks.tf_config(cluster, "worker", rank, protocol) | path for rank in range(2)]
    with _tasks.launch(variables, mpirun=protocol == "grpc+mpi") as tasks:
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
        turns["tfwire.collectives, eager"].append(on_two_ranks(eager_sums, "grpc+wire"))
        turns["Open MPI"].append(on_two_ranks(mpi_sum, "grpc+mpi"))
        for python in sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                turns["Gloo"].append(
                    [float(subprocess.check_output([python, "-c", GLOO, f"{folder}/store"]))]
                )
    rows = [["", "all-reduce of 64 MiB", "of 4 B", "training step"]]
    for name, found in turns.items():
        cells = [f"{statistics.median(times) * 1e3:.2f} ms" for times in zip(*found, strict=True)]
        rows.append([name, *cells, *[""] * (3 - len(cells))])
    print(_table.render(rows))


if __name__ == "__main__":
    # By its name, so that the tasks can import its functions.
    __import__("collectives").main()
