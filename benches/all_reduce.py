"""Times an all-reduce of float32 against its size, with two ranks, beside Open MPI and Gloo, and plots it.

Run it on a quiet machine. Gloo needs PyTorch: give a Python that has it as the argument.
With --long it times one size on a round trip of 50 ms instead, which needs root.
"""

import atexit
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

SIZES = [4, 1 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20]
TURNS = 5
# Calls in one timed step. A single one is short for a rank that happens to be behind.
CALLS = 10
PLOT = Path(os.environ.get("PLOTS", Path(__file__).parents[1] / "docs")) / "all-reduce.png"
NETWORKS = ["One host", "TCP"]
DELAYED = Path(__file__).parents[1] / "tests/rigs/delayed.py"
# The interface and the address that TCP takes.
ROUTES = {"TCP": ("lo", "127.0.0.1"), "Long": ("delayed0", "10.77.0.1")}

Step = Callable[[], object]
Way = tuple[int, Callable[[np.ndarray], Step]]


def repeated(call: Step) -> Step:
    def step() -> object:
        for _ in range(CALLS - 1):
            call()
        return call()

    return step


def with_group() -> Way:
    import tfwire

    group = tfwire.Group()

    def prepare(values: np.ndarray) -> Step:
        total = np.empty_like(values)
        return repeated(lambda: group.all_reduce(values, total))

    return group.rank, prepare


def with_tensorflow(is_graph: bool) -> Way:
    import tensorflow as tf

    import tfwire.collectives as hvd

    hvd.init()

    def chain(x: Any) -> Any:
        for link in range(CALLS):
            x = hvd.allreduce(x, op=hvd.Average if link else hvd.Sum)
        return x

    def prepare(values: np.ndarray) -> Step:
        tensor, traced = tf.identity(values), tf.function(chain)
        return (lambda: traced(tensor)) if is_graph else repeated(lambda: hvd.allreduce(tensor, op=hvd.Sum))

    return hvd.rank(), prepare


def with_mpi() -> Way:
    from mpi4py import MPI

    def prepare(values: np.ndarray) -> Step:
        total = np.empty_like(values)

        def call() -> np.ndarray:
            MPI.COMM_WORLD.Allreduce(values, total)
            return total

        return repeated(call)

    return MPI.COMM_WORLD.rank, prepare


def with_gloo() -> Way:
    import torch
    import torch.distributed as group

    config = json.loads(os.environ["TF_CONFIG"])
    rank, first = config["task"]["index"], config["cluster"]["worker"][0]
    group.init_process_group("gloo", init_method=f"tcp://{first}", rank=rank, world_size=2)
    atexit.register(group.destroy_process_group)

    def prepare(values: np.ndarray) -> Step:
        # It works in place, where only zeros stay finite.
        total = torch.zeros(len(values))
        return repeated(lambda: group.all_reduce(total))

    return rank, prepare


WAYS: dict[str, Callable[[], Way]] = {
    "tfwire.Group": with_group,
    "In a tf.function": lambda: with_tensorflow(is_graph=True),
    "Eager op": lambda: with_tensorflow(is_graph=False),
    "Open MPI": with_mpi,
    "Gloo": with_gloo,
}


def run_rank(way: str, *sizes: str) -> None:
    rank, prepare = WAYS[way]()
    medians = []
    for size in map(int, sizes):
        step, seconds = prepare(np.full(size // 4, rank + 1, "float32")), []
        assert way == "Gloo" or np.all(np.asarray(step()) == 3)
        for _ in range(3 + min(max((32 << 20) // size, 3), 200)):
            start = time.perf_counter()
            step()
            seconds.append((time.perf_counter() - start) / CALLS)
        medians.append(statistics.median(seconds[3:]))
    if rank == 0:
        print(json.dumps(medians))


def measure(way: str, network: str, python: str, sizes: list[int] = SIZES) -> list[float]:
    from tfwire import _tasks

    command, route = [python, __file__, "--rank", way, *map(str, sizes)], ROUTES.get(network)
    if way == "Open MPI":
        lanes = ["--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", route[0]] if route else []
        mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
        return list(json.loads(subprocess.check_output([*mpirun, "--mca", "pml", "ob1", *lanes, *command])))
    cluster, ranks = _tasks.local_cluster(worker=2), []
    for rank in range(2):
        variables = _tasks.tf_config(cluster, "worker", rank, "grpc+tcp" if route else "grpc+wire")
        variables |= {"GLOO_SOCKET_IFNAME": "lo", "TFWIRE_LOG": "warn"}
        if route:
            variables["TFWIRE_HOST_ID"] = f"host{rank}"
            variables["TF_CONFIG"] = variables["TF_CONFIG"].replace("127.0.0.1", route[1])
        ranks.append(subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE))
    printed = b"".join(rank.communicate()[0] for rank in ranks)
    assert not any(rank.returncode for rank in ranks), f"a rank of {way} has failed"
    return list(json.loads(printed))


def plot(medians: dict[tuple[str, str], list[float]], labels: list[str]) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 2, figsize=(11, 4.5), sharey=True, layout="constrained")
    for network, axes in zip(NETWORKS, panels, strict=True):
        for way in (way for where, way in medians if where == network):
            style = "s--" if way in ("Open MPI", "Gloo") else "o-"
            axes.loglog(SIZES, [it * 1e6 for it in medians[network, way]], style, markersize=4, label=way)
        axes.set_xticks(SIZES, labels, fontsize=8, rotation=45)
        axes.set(xlabel="tensor", title=network)
        axes.grid(alpha=0.3)
    panels[0].set(ylabel="all-reduce (µs)")
    panels[1].legend()
    figure.savefig(PLOT, dpi=100)


def main(torch_python: str | None = None) -> None:
    from tfwire import _formatting

    pythons = dict.fromkeys(WAYS, sys.executable) | {"Gloo": torch_python}
    turns = defaultdict(list)
    for _ in range(TURNS):
        for network in NETWORKS:
            for way, python in pythons.items():
                # Gloo has only TCP.
                if python and (way, network) != ("Gloo", "One host"):
                    turns[network, way].append(measure(way, network, python))
    medians = {key: [statistics.median(it) for it in zip(*runs, strict=True)] for key, runs in turns.items()}
    labels = [_formatting.size(size) for size in SIZES]
    rows = [[*key, *(f"{it * 1e6:.1f}" for it in seconds)] for key, seconds in medians.items()]
    print(_formatting.table([["", "µs", *labels], *rows]))
    plot(medians, labels)


def on_a_long_link() -> None:
    for way in ("In a tf.function", "Open MPI"):
        (seconds,) = measure(way, "Long", sys.executable, [32 << 20])
        print(f"{way}: 32 MiB in {seconds * 1e3:.0f} ms", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--rank", *arguments]:
            run_rank(*arguments)
        case ["--long"]:
            os.execv(DELAYED, [str(DELAYED), "--ms", "25", "--", sys.executable, __file__, "--delayed"])
        case ["--delayed"]:
            on_a_long_link()
        case arguments:
            main(*arguments)
