"""Measures the pulls of docs/performance.md in one run, prints their tables and draws their plot.

Run it on a quiet machine. The arguments pick among sweep, small, large and rest.
"""

import contextlib
import os
import socket
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

import tfwire
from tfwire import _formatting
from tfwire._bench import pulls

LARGE, HUGE = 64 << 20, 1 << 30
SIZES = [4, 4 << 10, 64 << 10, 1 << 20, 8 << 20, LARGE, 256 << 20]
ROUNDS = 30
TRANSPORTS = ["shm", "tcp", "ucx", "mpi", "zmq"]
ALLOCATOR = {"TFWIRE_ALLOCATOR": "1"}
PLOT = Path(os.environ.get("PLOTS", Path(__file__).parents[1] / "docs")) / "performance.png"


def median_seconds(step: Callable[[], object], rounds: int = ROUNDS) -> float:
    seconds = []
    for _ in range(3 + rounds):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[3:])


def memcpy() -> float:
    source, target = np.ones(LARGE, "uint8"), np.ones(LARGE, "uint8")
    return median_seconds(lambda: np.copyto(target, source))


def bare_socket() -> float:
    """A request and its reply between two processes, each on its own core, into a reused buffer."""
    buffer, cores = np.ones(LARGE, "uint8").data, os.sched_getaffinity(0)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if os.fork() == 0:
            os.sched_setaffinity(0, [max(cores)])
            server = listener.accept()[0]
            while server.recv(1):
                server.sendall(buffer)
            os._exit(0)
        with socket.create_connection(listener.getsockname()) as client:
            os.sched_setaffinity(0, [min(cores)])
            seconds = median_seconds(
                lambda: (client.send(b"?"), client.recv_into(buffer, LARGE, socket.MSG_WAITALL))
            )
    os.sched_setaffinity(0, cores)
    return seconds


def own_threads_seconds(pid: int) -> float:
    threads = [
        it for it in Path(f"/proc/{pid}/task").iterdir() if (it / "comm").read_text().startswith("tfwire")
    ]
    return sum(int((it / "schedstat").read_text().split()[0]) for it in threads) / 1e9


def idle(protocol: str, seconds: int = 12) -> list[str]:
    """What a worker's endpoint costs after it has pulled large tensors."""
    with pulls.serving(protocol) as (worker, server):
        worker.call(pulls.pull, protocol, LARGE, 1, 3, [worker.pid, server.pid])
        pool_before, cpu_before = worker.call(tfwire.pool_stats), own_threads_seconds(worker.pid)
        time.sleep(seconds)
        share = (own_threads_seconds(worker.pid) - cpu_before) / seconds
        pools = (pool_before, worker.call(tfwire.pool_stats))
    return [protocol, f"{share:.3%}", *(_formatting.size(pool["idle"] + pool["staging"]) for pool in pools)]


def plot(measurements: Sequence[pulls.Measurement]) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
    for protocol in dict.fromkeys(it.protocol for it in measurements):
        points = [(it.bytes, it.seconds * 1e3) for it in measurements if it.protocol == protocol]
        axes.loglog(
            *zip(*points, strict=True), "o-" if "+" in protocol else "s--", markersize=4, label=protocol
        )
    axes.set_xticks([*SIZES, HUGE], list(map(_formatting.size, [*SIZES, HUGE])), fontsize=8)
    axes.set(xlabel="tensor", ylabel="step (ms)", title="One TensorFlow step that pulls one tensor")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(PLOT, dpi=100)


def sweep() -> str:
    found = [*pulls.measure(TRANSPORTS, SIZES, 1, ROUNDS), *pulls.measure(["shm", "tcp"], [HUGE], 1, 5)]
    plot(found)
    return pulls.table(found)


def in_turns(
    ways: Mapping[str, tuple[str, Mapping[str, str]]],
    *works: tuple[int, int, int],
    each_turn: Callable[[], object] = lambda: None,
) -> dict[str, list[list[pulls.Measurement]]]:
    """For each way and each work (size, count, rounds), five runs. So a slow spell falls on all ways."""
    with contextlib.ExitStack() as stack:
        clusters = {name: stack.enter_context(pulls.serving(*way)) for name, way in ways.items()}
        found: dict[str, list[list[pulls.Measurement]]] = {name: [[] for _ in works] for name in ways}
        for _ in range(5):
            for name, tasks in clusters.items():
                for runs, work in zip(found[name], works, strict=True):
                    runs.append(tasks[0].call(pulls.pull, name, *work, [it.pid for it in tasks]))
            each_turn()
        return found


def milliseconds(runs: Sequence[pulls.Measurement], field: str = "seconds") -> str:
    return f"{statistics.median(getattr(it, field) for it in runs) * 1e3:.2f} ms"


def small() -> str:
    ways = {it: (it, dict[str, str]()) for it in ("grpc", "grpc+wire", "grpc+tcp")}
    rows = [["", "4 B", "its p99", "200 x 4 KiB"]]
    for name, (tiny, many) in in_turns(ways, (4, 1, 1000), (4096, 200, 50)).items():
        rows.append([name, milliseconds(tiny), milliseconds(tiny, "p99_seconds"), milliseconds(many)])
    return _formatting.table(rows)


def large() -> str:
    ways = {
        "grpc": ("grpc", {}),
        pulls.TUNED: ("grpc", pulls.TUNED_MALLOC),
        "grpc+shm, TFWIRE_ALLOCATOR=1": ("grpc+shm", ALLOCATOR),
        "grpc+shm, TFWIRE_SHM_READS=0": ("grpc+shm", {"TFWIRE_SHM_READS": "0"}),
        **{f"grpc+{name}": (f"grpc+{name}", {}) for name in TRANSPORTS},
    }
    limits: list[tuple[float, float]] = []
    found = in_turns(ways, (LARGE, 1, 12), each_turn=lambda: limits.append((memcpy(), bare_socket())))
    rows = [["64 MiB", "time", "CPU time"]]
    for name, seconds in zip(("memcpy", "bare socket"), zip(*limits, strict=True), strict=True):
        rows.append([name, f"{statistics.median(seconds) * 1e3:.2f} ms", ""])
    for name, (runs,) in found.items():
        rows.append([name, milliseconds(runs), milliseconds(runs, "cpu_seconds")])
    return _formatting.table(rows)


def rest() -> str:
    return _formatting.table(
        [["idle", "of a core", "pool before", "pool after"], idle("grpc+shm"), idle("grpc+tcp")]
    )


def main() -> None:
    parts = {it.__name__: it for it in (sweep, small, large, rest)}
    for name in sys.argv[1:] or parts:
        print(parts[name](), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
