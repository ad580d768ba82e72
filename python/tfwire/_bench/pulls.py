"""`tfwire bench`: a worker pulls tensors from a parameter server, on gRPC and on each transport."""

import contextlib
import ctypes
import functools
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tfwire
from tfwire import _formatting, _tasks
from tfwire._library import log

STOCK = "grpc"
TUNED = "grpc, malloc tuned"
# Most of gRPC's time on a large tensor goes to page faults, which this avoids without tfwire.
TUNED_MALLOC = {
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4000000000"
    ":glibc.malloc.arena_max=1:glibc.malloc.hugetlb=1"
}
_GRPC_LIMIT = 1 << 31
_WARM_UP = 3


@dataclass(frozen=True)
class Measurement:
    """One size on one protocol. Times are for a step, which pulls `count` tensors."""

    protocol: str
    bytes: int
    count: int
    seconds: float
    """The median."""
    p99_seconds: float
    cpu_seconds: float
    """The CPU time of both processes together."""
    carried_by: list[str]


def measure(transports: Sequence[str], sizes: Sequence[int], count: int, rounds: int) -> list[Measurement]:
    found = []
    for label in (STOCK, TUNED, *(f"grpc+{name}" for name in transports)):
        log(f"measuring {label}")
        protocol, extra = (STOCK, TUNED_MALLOC) if label == TUNED else (label, {})
        with serving(protocol, extra) as tasks:
            pids = [task.pid for task in tasks]
            possible = [size for size in sizes if protocol != STOCK or size < _GRPC_LIMIT]
            found += [tasks[0].call(pull, label, size, count, rounds, pids) for size in possible]
    return found


@contextlib.contextmanager
def serving(protocol: str, extra: Mapping[str, str] | None = None) -> Iterator[list[_tasks.Task]]:
    """A worker and a parameter server that are up, with `extra` variables."""
    cluster = _tasks.local_cluster(worker=1, ps=1)
    variables = [{**_tasks.tf_config(cluster, job, 0, protocol), **(extra or {})} for job in cluster]
    with _tasks.launch(variables, mpirun=protocol == "grpc+mpi") as tasks:
        for task in tasks:
            task.start(target)
        _tasks.results(tasks)
        yield tasks


def table(measurements: Sequence[Measurement]) -> str:
    """A row for each size, with the step time on each protocol and its speed-up over stock gRPC."""
    protocols = list(dict.fromkeys(each.protocol for each in measurements))
    seconds = {(each.bytes, each.count, each.protocol): each.seconds for each in measurements}

    def cell(size: int, count: int, protocol: str) -> str:
        ours, stock = seconds.get((size, count, protocol)), seconds.get((size, count, STOCK))
        if ours is None:
            return "over 2 GB" if size >= _GRPC_LIMIT else ""
        return f"{ours * 1e3:.2f} ms" + (f" {stock / ours:5.1f}x" if stock and protocol != STOCK else "")

    rows = [["step", *protocols]]
    for size, count in sorted({(each.bytes, each.count) for each in measurements}):
        name = _formatting.size(size) if count == 1 else f"{count} x {_formatting.size(size)}"
        rows.append([name, *(cell(size, count, protocol) for protocol in protocols)])
    return _formatting.table(rows)


@functools.cache
def _server() -> Any:
    import tensorflow as tf

    tfwire.register()
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    return tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, 0, protocol=resolver.rpc_layer)


def target() -> str:
    return str(_server().target)


def pull(label: str, size: int, count: int, rounds: int, pids: list[int]) -> Measurement:
    import tensorflow.compat.v1 as tf

    def contents(index: int) -> tf.Tensor:
        return tf.cast(tf.range(-(-size // 4), dtype=tf.int64) * 2654435761 + index, tf.int32)

    config = tf.ConfigProto(isolate_session_state=True)
    # Without this, the graph would be optimised down to nothing.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    with tf.Graph().as_default(), tf.Session(target(), config=config) as session:
        with tf.device("/job:ps"):
            held = [tf.Variable(contents(index), use_resource=True).read_value() for index in range(count)]
        with tf.device("/job:worker"):
            pulled = [tf.identity(tensor) for tensor in held]
            step = tf.group(pulled)
            are_right = [tf.reduce_all(tf.equal(tensor, contents(i))) for i, tensor in enumerate(pulled)]
        session.run(tf.global_variables_initializer())

        before, seconds = tfwire.stats(), []
        for _ in range(_WARM_UP):
            session.run(step)
        cpu_before = sum(map(_cpu_seconds, pids))
        for _ in range(rounds):
            start = time.perf_counter()
            session.run(step)
            seconds.append(time.perf_counter() - start)
        cpu_seconds = (sum(map(_cpu_seconds, pids)) - cpu_before) / rounds
        if not all(session.run(are_right)):
            raise tfwire.Error(f"{label} delivered wrong data at {size} bytes")

    used = [
        name for name, now in tfwire.stats().items() if now["bytes_received"] > before[name]["bytes_received"]
    ]
    median, p99 = statistics.median(seconds), sorted(seconds)[(99 * rounds - 1) // 100]
    return Measurement(label, -(-size // 4) * 4, count, median, p99, cpu_seconds, used or [STOCK])


def _cpu_seconds(pid: int) -> float:
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) != 0:
        raise tfwire.Error(f"cannot read the CPU time of task {pid}")
    return time.clock_gettime(clock.value)
