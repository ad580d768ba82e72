"""Measures an elastic job: how long it stands still after a fault, and what a commit costs.

Run it on a quiet machine.
"""

import os
import signal
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tfwire
from tfwire import _formatting, _tasks

FAULT_AFTER, PEER_TIMEOUT = 12, 3
TURNS, STEPS = 14, 8

Steps = list[tuple[float, int]]
"""When each step ended at a rank, and with how many ranks."""


def mobile_net() -> tuple[Any, Any]:
    """The model and the data of keras_step.py, whose step the target for a commit refers to."""
    import keras
    import tensorflow as tf

    import tfwire.collectives as hvd

    tf.config.threading.set_intra_op_parallelism_threads(1)
    hvd.init()
    random = np.random.default_rng(hvd.rank())
    batch = random.random((8, 64, 64, 3), "float32"), random.integers(0, 1000, 8)
    model = keras.applications.MobileNetV2(weights=None, input_shape=(64, 64, 3))
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1e-4))
    model.compile(optimizer, "sparse_categorical_crossentropy", jit_compile=False)
    return model, tf.data.Dataset.from_tensors(batch).repeat()


def keras_steps(started: Path) -> Steps:
    import keras

    import tfwire.collectives as hvd

    model, dataset = mobile_net()
    state, steps = hvd.elastic.KerasState(model, batch=0), Steps()

    def note(batch: int, logs: Any) -> None:
        steps.append((time.time(), hvd.size()))
        if batch == FAULT_AFTER:
            started.touch()

    callbacks = [
        keras.callbacks.LambdaCallback(on_train_batch_end=note),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.CommitStateCallback(state),
    ]
    options = {"steps_per_epoch": 2 * FAULT_AFTER, "callbacks": callbacks, "shuffle": False, "verbose": 0}
    hvd.elastic.run(lambda _: model.fit(dataset, **options))(state)
    return steps


def group_steps(started: Path) -> Steps:
    group, gradient = tfwire.Group(), np.ones(1 << 18, "float32")
    steps, step = Steps(), 0
    while step < 20 * FAULT_AFTER:
        try:
            group.all_reduce(gradient)
        except tfwire.Error:
            step = group.reform(step)
            continue
        steps.append((time.time(), group.size))
        step += 1
        if step == FAULT_AFTER:
            started.touch()
    return steps


def recovery(
    program: Callable[[Path], Steps], planned: int, ranks: int, victim: int, number: int
) -> list[str]:
    """The seconds from the signal until all survivors have ended a step without the victim."""
    cluster, started = _tasks.local_cluster(worker=ranks), Path(f"/dev/shm/tfwire-bench-{os.getpid()}")
    common = {"PYTHONPATH": str(Path(__file__).parent), "TFWIRE_PEER_TIMEOUT": str(PEER_TIMEOUT)}
    variables = [_tasks.tf_config(cluster, "worker", rank, "grpc+wire") | common for rank in range(ranks)]
    with _tasks.launch(variables) as tasks:
        for task in tasks:
            task.start(program, started)
        while not started.exists():
            time.sleep(0.01)
        time.sleep(np.random.uniform(0, 0.1))
        fault_at = time.time()
        os.kill(tasks.pop(victim).pid, number)
        found = _tasks.results(tasks)
    started.unlink()
    seconds = max(next(at for at, size in steps if size < ranks) for steps in found) - fault_at
    usual = statistics.median(np.diff([at for at, size in found[0] if size < ranks]))
    # A step that the fault has broken off is not in the list, and is taken again too.
    return [f"{seconds:.2f} s", f"{usual * 1e3:.0f} ms", str(max(map(len, found)) - planned)]


def commit_cost() -> str:
    import tfwire.collectives as hvd

    model, dataset = mobile_net()
    model.make_train_function()
    batches = iter(dataset)
    model.train_function(batches)

    def median_step(state: Any, commits: bool) -> float:
        hvd.barrier()
        seconds = []
        for _ in range(STEPS):
            start = time.perf_counter()
            model.train_function(batches)
            if commits:
                state.commit()
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds)

    @hvd.elastic.run
    def measure(state: Any) -> dict[bool, list[float]]:
        times: dict[bool, list[float]] = {False: [], True: []}
        for turn in range(TURNS):
            for commits in (False, True) if turn % 2 else (True, False):
                times[commits].append(median_step(state, commits))
        return times

    times = measure(hvd.elastic.KerasState(model))
    plain, committed = (statistics.median(times[commits]) * 1e3 for commits in (False, True))
    ratio = statistics.median(np.divide(times[True], times[False]))
    return f"a step takes {plain:.1f} ms, and {committed:.1f} ms with a commit: {ratio:.3f} times as long"


def main() -> None:
    # The tasks find the functions by this file's name.
    import elastic as this

    parts = sys.argv[1:] or ["commit", "group", "keras"]
    if "commit" in parts:
        cluster, path = _tasks.local_cluster(worker=2), {"PYTHONPATH": str(Path(__file__).parent)}
        with _tasks.launch(
            [_tasks.tf_config(cluster, "worker", it, "grpc+wire") | path for it in range(2)]
        ) as tasks:
            for task in tasks:
                task.start(this.commit_cost)
            print(_tasks.results(tasks)[0], flush=True)

    rows = [["", "fault", "next step ends after", "a usual step", "finished steps taken again"]]
    jobs = {
        "group": (this.group_steps, 20 * FAULT_AFTER, 16),
        "keras": (this.keras_steps, 2 * FAULT_AFTER, 4),
    }
    for name in filter(jobs.__contains__, parts):
        program, planned, ranks = jobs[name]
        faults = [(victim, signal.SIGKILL) for victim in (0, 1, ranks // 2, ranks - 1)] + [
            (0, signal.SIGSTOP)
        ]
        for victim, number in faults:
            cells = recovery(program, planned, ranks, victim, number)
            rows.append([f"{name}, {ranks} ranks", f"{number.name} to rank {victim}", *cells])
    print(_formatting.table(rows))


if __name__ == "__main__":
    main()
