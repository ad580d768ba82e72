"""Measures the pulls of docs/performance.md in one run, prints their tables and draws their plot.

Run it on a quiet machine.
"""

import os
import socket
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import tfwire
from tfwire import _bench, _table

LARGE = 64 << 20
SIZES = [4, 4 << 10, 64 << 10, 1 << 20, 8 << 20, LARGE, 256 << 20]
ROUNDS = 30
PLOT = Path(__file__).parents[1] / "docs/performance.png"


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
    """A request and its reply between two processes, into a buffer that is reused."""
    buffer = np.ones(LARGE, "uint8").data
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if os.fork() == 0:
            server = listener.accept()[0]
            while server.recv(1):
                server.sendall(buffer)
            os._exit(0)
        with socket.create_connection(listener.getsockname()) as client:
            return median_seconds(
                lambda: (client.send(b"?"), client.recv_into(buffer, LARGE, socket.MSG_WAITALL))
            )


def own_threads_seconds(pid: int) -> float:
    threads = [
        it for it in Path(f"/proc/{pid}/task").iterdir() if (it / "comm").read_text().startswith("tfwire")
    ]
    return sum(int((it / "schedstat").read_text().split()[0]) for it in threads) / 1e9


def idle(protocol: str, seconds: int = 12) -> list[str]:
    """What a worker's endpoint costs after it has pulled large tensors."""
    with _bench.serving(protocol) as (worker, server):
        worker.call(_bench.pull, protocol, LARGE, 1, 3, [worker.pid, server.pid])
        pool_before, cpu_before = worker.call(tfwire.pool_stats), own_threads_seconds(worker.pid)
        time.sleep(seconds)
        share = (own_threads_seconds(worker.pid) - cpu_before) / seconds
        pools = (pool_before, worker.call(tfwire.pool_stats))
    return [protocol, f"{share:.3%}", *(_table.size(pool["idle"] + pool["staging"]) for pool in pools)]


def plot(sweep: Sequence[_bench.Measurement]) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
    for protocol in dict.fromkeys(it.protocol for it in sweep):
        points = [(it.bytes, it.seconds * 1e3) for it in sweep if it.protocol == protocol]
        axes.loglog(
            *zip(*points, strict=True), "o-" if "+" in protocol else "s--", markersize=4, label=protocol
        )
    axes.set_xticks(SIZES, list(map(_table.size, SIZES)), fontsize=8)
    axes.set(xlabel="tensor", ylabel="step (ms)", title="One TensorFlow step that pulls one tensor")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(PLOT, dpi=100)


def main() -> None:
    limits = {"memcpy": memcpy(), "bare socket": bare_socket()}
    sweep = _bench.measure(["shm", "tcp", "ucx", "mpi", "zmq"], SIZES, 1, ROUNDS)
    print(
        _bench.table([*sweep, *_bench.measure(["shm", "tcp", "ucx", "mpi", "zmq"], [4096], 200, ROUNDS)]),
        end="\n\n",
    )
    plot(sweep)

    rows = [
        ["64 MiB", "time", "CPU time"],
        *([name, f"{it * 1e3:.1f} ms", ""] for name, it in limits.items()),
    ]
    with _bench.serving("grpc+shm", {"TFWIRE_SHM_READS": "0"}) as tasks:
        rings = tasks[0].call(_bench.pull, "grpc+shm, no reads", LARGE, 1, ROUNDS, [it.pid for it in tasks])
    for it in [*(it for it in sweep if it.bytes == LARGE), rings]:
        rows.append([it.protocol, f"{it.seconds * 1e3:.1f} ms", f"{it.cpu_seconds * 1e3:.1f} ms"])
    print(_table.render(rows), end="\n\n")
    print(
        _table.render(
            [["idle", "of a core", "pool before", "pool after"], idle("grpc+shm"), idle("grpc+tcp")]
        )
    )


if __name__ == "__main__":
    main()
