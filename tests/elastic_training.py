"""A Keras program that trains elastically, and one that replays it with no elastic code at all."""

import hashlib
import importlib
import os
import time
from pathlib import Path

import numpy as np

import ranks

SAMPLES, BATCH, SEED = 203, 4, 5


def data():
    random = np.random.default_rng(0)
    return random.normal(size=(SAMPLES, 6)).astype("float32"), random.normal(size=(SAMPLES, 2)).astype(
        "float32"
    )


def new_model(package, jit, seed):
    import tfwire.collectives as hvd

    keras = importlib.import_module(package)
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input([6]), keras.layers.Dense(8, "tanh"), keras.layers.Dense(2)])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.01)), "mse", jit_compile=jit)
    return keras, model


def digest(model):
    return hashlib.sha256(b"".join(it.tobytes() for it in model.get_weights())).hexdigest()


def train(package, jit, folder, fault=None):
    """Until the epoch in which `folder` gets a file "stop". It gives the size at each step, and the weights.

    After each step it writes that to a file named by its process id. `fault` is a step and a signal for
    itself.
    """
    import tfwire.collectives as hvd

    hvd.init()
    # Only the first rank's seed counts.
    keras, model = new_model(package, jit, hvd.rank())
    sampler = hvd.elastic.ElasticSampler(SAMPLES, BATCH, seed=SEED)
    state = hvd.elastic.KerasState(model, sampler=sampler, epoch=0, batch=0, sizes=bytearray())
    counts = {"steps": 0}

    class Log(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if fault and len(state.sizes) == fault[0]:
                os.kill(os.getpid(), fault[1])
            time.sleep(0.01)

        def on_train_batch_end(self, batch, logs=None):
            state.sizes.append(hvd.size())
            counts["steps"] += 1
            Path(folder, str(os.getpid())).write_text(f"{len(state.sizes)} {hvd.size()}")

        def on_epoch_end(self, epoch, logs=None):
            model.stop_training = Path(folder, "stop").exists()

    @hvd.elastic.run
    def fit(state):
        callbacks = [
            hvd.elastic.CommitStateCallback(state),
            hvd.elastic.UpdateBatchStateCallback(state),
            hvd.elastic.UpdateEpochStateCallback(state),
            hvd.callbacks.MetricAverageCallback(),
            Log(),
        ]
        model.fit(
            sampler.dataset(data()).prefetch(3), epochs=10**6, callbacks=callbacks, shuffle=False, verbose=0
        )

    fit(state)
    assert state.epoch == sampler.epoch and state.batch == 0
    return {"sizes": list(state.sizes), "weights": digest(model), "steps": counts["steps"]}


def progress(folder, task):
    """Its last step and the size then. Both are 0 until it has taken one."""
    path = Path(folder, str(task.pid))
    return tuple(map(int, (path.exists() and path.read_text().split()) or (0, 0)))


def replay(package, jit, sizes):
    """The weights after these steps, by a plain job of the right size for each. Every epoch must be whole."""
    runs, order, epoch = [], [], 0
    for size in sizes:
        if not len(order):
            order, epoch = np.random.default_rng([SEED, epoch]).permutation(SAMPLES), epoch + 1
        count = len(order) if len(order) < size * (BATCH + 1) else size * BATCH
        if not runs or runs[-1][0] != size:
            runs.append((size, []))
        runs[-1][1].append(np.array_split(order[:count], size))
        order = order[count:]
    assert not len(order)
    with ranks.processes(max(sizes)) as tasks:
        for size, steps in runs:
            with ranks.job(tasks[:size]) as on_all:
                (weights,) = set(on_all(_replay_steps, package, jit, steps))
        return weights


_replayed = {}


def _replay_steps(package, jit, steps):
    import tfwire.collectives as hvd

    if not _replayed:
        model = _replayed["model"] = new_model(package, jit, 0)[1]
        model.optimizer.build(model.trainable_weights)
    model, (x, y) = _replayed["model"], data()
    hvd.broadcast_variables([*model.weights, *model.optimizer.variables], 0)
    for batches in steps:
        model.train_on_batch(x[batches[hvd.rank()]], y[batches[hvd.rank()]])
    return digest(model)


def exit_code(*arguments):
    try:
        train(*arguments)
    except SystemExit as exit:
        return exit.code


def stop(job, folder):
    Path(folder, "stop").touch()
    return job.results()
