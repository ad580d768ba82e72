"""Measures sharded embedding tables in one run: a training step, `fit`, a rank's memory, and a dynamic table.

Run it on a quiet machine. The arguments pick among step, fit, memory and dynamic.
"""

import contextlib
import os
import re
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from report import median_seconds

from tfwire import _formatting, _tasks

ROWS, DIMENSION, SAMPLES, IDS = 1_000_000, 64, 8192, 10
RATE, TURNS, BATCHES = 0.01, 3, 8
# The tables in `fit` have from 10 rows to each of these, evenly on a log scale.
FIT_ROWS = (100_000, 1_000_000)
FIT_TABLES, FIT_DIMENSION, FIT_SAMPLES, FIT_STEPS = 26, 16, 4096, 30
Step = Callable[[], object]
_steps: dict[str, Step] = {}


def training_step(table: Any, look_up: Any, optimizer: Any, share: slice = slice(None)) -> Step:
    """Each call takes the next of some batches, so that no step finds its rows in the cache."""
    import tensorflow as tf

    ids = np.random.default_rng(0).integers(0, ROWS, (BATCHES, SAMPLES, IDS))[:, share]
    batches = [tf.RaggedTensor.from_tensor(it).to_sparse() for it in ids]

    def step(ids: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(look_up(table, ids)))
        optimizer.apply_gradients([(tape.gradient(loss, table), table)])
        return loss

    traced, turns = tf.function(step), iter(range(sys.maxsize))
    return lambda: traced(batches[next(turns) % BATCHES]).numpy()


def stock_lookup(table: Any, ids: Any, **options: bool) -> Any:
    import tensorflow as tf

    return tf.nn.embedding_lookup_sparse(table, ids, None, "mean", **options)


def prepare_stock() -> None:
    """TensorFlow 1's SGD is the fastest of the stock ones here: it scatters without looking for repeats."""
    import tensorflow as tf

    table, sgd = tf.Variable(tf.ones([ROWS, DIMENSION])), tf.compat.v1.train.GradientDescentOptimizer(RATE)
    _steps["stock, one process"] = training_step(table, stock_lookup, sgd)
    _steps["stock, allow_fast_lookup"] = training_step(
        table, lambda table, ids: stock_lookup(table, ids, allow_fast_lookup=True), sgd
    )


def prepare_sharded() -> None:
    import tensorflow as tf

    import tfwire.embedding as sok

    sok.init()
    own = slice(sok.communication.rank(), None, sok.communication.num_ranks())
    table, dynamic = sok.Variable(shape=[ROWS, DIMENSION], initializer="ones"), sok.DynamicVariable(DIMENSION)
    keys = np.arange(ROWS)[own]
    sok.assign(dynamic, keys, tf.ones([len(keys), DIMENSION]))
    _steps["tfwire"] = training_step(table, sok.lookup_sparse, sok.SGD(RATE), own)
    _steps["tfwire, stock SGD"] = training_step(
        table, sok.lookup_sparse, tf.compat.v1.train.GradientDescentOptimizer(RATE), own
    )
    _steps["tfwire, dynamic table"] = training_step(dynamic, sok.lookup_sparse, sok.SGD(RATE), own)


def serve() -> None:
    import tensorflow as tf

    task = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    server = tf.distribute.Server(task.cluster_spec(), task.task_type, task.task_id, protocol="grpc")
    _steps["server"] = server.join


def prepare_parameter_server() -> None:
    """Two workers take half of the batch each, as two ranks do. It is timed over a queue of steps."""
    import tensorflow as tf

    strategy = tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        table = tf.Variable(lambda: tf.ones([ROWS, DIMENSION]))

    def halves() -> Any:
        ids = np.random.default_rng(0).integers(0, ROWS, (BATCHES, SAMPLES // 2, IDS))
        sparse = tf.data.Dataset.from_tensor_slices(ids).map(
            lambda it: tf.RaggedTensor.from_tensor(it).to_sparse()
        )
        return sparse.cache().repeat()

    def half_step(ids: Any) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(stock_lookup(table, ids)))
        gradient = tape.gradient(loss, table)
        table.scatter_sub(tf.IndexedSlices(RATE * gradient.values, gradient.indices))

    batches = iter(coordinator.create_per_worker_dataset(halves))
    traced = tf.function(lambda batches: strategy.run(half_step, (next(batches),)))

    def steps() -> None:
        for _ in range(2 * BATCHES):
            coordinator.schedule(traced, (batches,))
        coordinator.join()

    _steps["ParameterServerStrategy, gRPC"] = steps


def time_steps() -> dict[str, float]:
    return {
        name: median_seconds(step, 2) / BATCHES if name.startswith("Parameter") else median_seconds(step, 24)
        for name, step in _steps.items()
    }


@contextlib.contextmanager
def cluster(protocol: str, **jobs: int) -> Iterator[list[_tasks.Task]]:
    spec, path = _tasks.local_cluster(**jobs), {"PYTHONPATH": str(Path(__file__).parent)}
    roles = [(job, index) for job, count in jobs.items() for index in range(count)]
    with _tasks.launch([_tasks.tf_config(spec, *role, protocol) | path for role in roles]) as tasks:
        yield tasks


def at(tasks: Sequence[_tasks.Task], function: Callable[..., Any], *arguments: Any) -> Any:
    """The first task's result."""
    for task in tasks:
        task.start(function, *arguments)
    return _tasks.results(tasks)[0]


def compare(
    title: str, jobs: Sequence[Sequence[_tasks.Task]], measure: Callable[[], dict[str, float]], ours: str
) -> list[list[str]]:
    """The jobs take turns."""
    turns = defaultdict(list)
    for _ in range(TURNS):
        for tasks in jobs:
            for name, seconds in at(tasks, measure).items():
                turns[name].append(seconds)
    medians = {name: statistics.median(it) for name, it in turns.items()}
    rows = [[name, f"{it * 1e3:.2f} ms", f"{it / medians[ours]:.2f}x"] for name, it in medians.items()]
    return [[title, "time", "of tfwire's"], *rows]


def step() -> list[list[str]]:
    with (
        cluster("grpc", worker=1) as alone,
        cluster("grpc+wire", worker=2) as ranks,
        cluster("grpc", chief=1, ps=1, worker=2) as (chief, *servers),
    ):
        at(alone, prepare_stock)
        at(ranks, prepare_sharded)
        at(servers, serve)
        at([chief], prepare_parameter_server)
        return compare(f"a step of {SAMPLES} x {IDS} ids", [alone, [chief], ranks], time_steps, "tfwire")


def prepare_fit(is_sharded: bool, most_rows: int) -> None:
    """Each sample has one id in each table, by Zipf's law. Two dense layers follow."""
    import keras
    import tensorflow as tf

    random, own = np.random.default_rng(0), slice(None)
    inputs = {f"c{it:02}": keras.Input((), dtype="int64", name=f"c{it:02}") for it in range(FIT_TABLES)}
    rows = dict(
        zip(inputs, np.geomspace(10, most_rows, FIT_TABLES).round().astype(int).tolist(), strict=True)
    )
    if is_sharded:
        import tfwire.collectives as hvd
        import tfwire.embedding as sok

        sok.init()
        own = slice(hvd.rank(), None, hvd.size())
        vectors = sok.EmbeddingCollection({it: sok.Embedding(rows[it], FIT_DIMENSION) for it in rows})(inputs)
        adam = hvd.DistributedOptimizer(sok.OptimizerWrapper(keras.optimizers.Adam()), weight_by_samples=True)
    else:
        vectors = {it: keras.layers.Embedding(rows[it], FIT_DIMENSION)(inputs[it]) for it in rows}
        adam = keras.optimizers.Adam()
    hidden = keras.layers.Dense(64, "relu")(keras.layers.Concatenate()(list(vectors.values())))
    model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(hidden))
    model.compile(adam, "binary_crossentropy")

    shape = (FIT_STEPS, FIT_SAMPLES)
    ids = {
        it: random.permutation(count)[random.zipf(1.1, shape) % count][:, own] for it, count in rows.items()
    }
    batches = tf.data.Dataset.from_tensor_slices(
        (ids, random.integers(0, 2, shape).astype("float32")[:, own])
    )
    name = "tfwire, two ranks" if is_sharded else "stock Keras, one process"
    _steps[name] = lambda: model.fit(batches, shuffle=False, verbose=0)
    _steps[name]()


def time_fit() -> dict[str, float]:
    ((name, epoch),), start = _steps.items(), time.perf_counter()
    epoch()
    return {name: (time.perf_counter() - start) / FIT_STEPS}


def fit() -> list[list[str]]:
    found = []
    with cluster("grpc", worker=1) as alone, cluster("grpc+wire", worker=2) as ranks:
        for most_rows in FIT_ROWS:
            for task in [*alone, *ranks]:
                task.start(prepare_fit, task in ranks, most_rows)
            _tasks.results([*alone, *ranks])
            title = f"fit, {FIT_TABLES} tables of up to {most_rows} rows"
            found += compare(title, [alone, ranks], time_fit, "tfwire, two ranks")
    return found


def resident(field: str = "VmRSS") -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def start_counting() -> int:
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
    return resident()


def memory_of_a_rank(rows: int, folder: str) -> list[float]:
    """Beyond that of a process which has trained a tiny table on tiny batches, as parts of the shard."""
    import tfwire.embedding as sok

    sok.init()
    own, sgd = slice(sok.communication.rank(), None, 2), sok.SGD(RATE)
    tiny = sok.Variable(shape=[ROWS, 1], initializer="zeros")
    training_step(tiny, sok.lookup_sparse, sgd, slice(1))()
    before = start_counting()
    table = sok.Variable(shape=[rows, DIMENSION], initializer="random")
    peaks = [resident("VmHWM")]
    median_seconds(training_step(table, sok.lookup_sparse, sgd, own), 100)
    peaks.append(resident("VmHWM"))
    sok.dump(folder, table)
    sok.load(folder, table)
    return [(it - before) / (rows // 2 * DIMENSION * 4) for it in [*peaks, resident("VmHWM")]]


def memory() -> list[list[str]]:
    found = [["peak of a rank, in shards", "made", "100 steps", "dump and load"]]
    for rows in (ROWS, 4 * ROWS):
        with cluster("grpc+wire", worker=2) as ranks, tempfile.TemporaryDirectory() as folder:
            found.append(
                [f"{rows} x {DIMENSION}", *(f"{it:.3f}" for it in at(ranks, memory_of_a_rank, rows, folder))]
            )
    return found


def grow_a_dynamic_table(dimension: int) -> list[list[str]]:
    """On one core. Keys are spread over 64 bits, and come 81,920 at a time."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    import tfwire.embedding as sok

    batch, random, rows = SAMPLES * IDS, np.random.default_rng(0), []

    def keys(numbers: Any) -> Any:
        return (numbers.astype("uint64") * np.uint64(0x9E3779B97F4A7C15)).view("int64")

    def seconds_per_key(table: Any, numbers: Iterator[Any]) -> float:
        seconds, count = 0.0, 0
        for it in map(keys, numbers):
            start = time.perf_counter()
            table.sparse_read(it)
            seconds, count = seconds + time.perf_counter() - start, count + len(it)
        return seconds / count

    seconds_per_key(sok.DynamicVariable(dimension), iter([np.arange(batch)] * 3))
    for count in (ROWS, 10 * ROWS):
        before, table = start_counting(), sok.DynamicVariable(dimension)
        inserting = seconds_per_key(
            table, (np.arange(it, min(it + batch, count)) for it in range(0, count, batch))
        )
        share = (resident("VmHWM") - before) / (count * (8 + 4 * dimension))
        reading = seconds_per_key(table, (random.integers(0, count, batch) for _ in range(50)))
        assert int(table.size[0]) == count
        rows.append(
            [f"{count} x {dimension}", f"{share:.2f}", f"{inserting * 1e9:.0f} ns", f"{reading * 1e9:.0f} ns"]
        )
        del table  # Freed later, it would be taken off the next one's peak.
    return rows


def dynamic() -> list[list[str]]:
    found = [["dynamic table", "peak / raw bytes", "insert a key", "read a key"]]
    for dimension in (4, 16, 64):
        with cluster("grpc", worker=1) as alone:
            found += at(alone, grow_a_dynamic_table, dimension)
    return found


def main() -> None:
    parts = {it.__name__: it for it in (step, fit, memory, dynamic)}
    for name in sys.argv[1:] or parts:
        print(_formatting.table(parts[name]()), end="\n\n", flush=True)


if __name__ == "__main__":
    # By its name, so that the tasks can import its functions.
    __import__("embedding").main()
