"""Measures what the timeline costs a Keras training step. Run it under `tfwire run -n 2`."""

import statistics
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tfwire.collectives as hvd

TURNS, STEPS = 14, 8


def median_step(model: keras.Model, batch: tuple[tf.Tensor, tf.Tensor]) -> float:
    hvd.barrier()
    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        model.train_on_batch(*batch)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main() -> None:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    hvd.init()
    random = np.random.default_rng(hvd.rank())
    batch = tf.constant(random.random((8, 64, 64, 3), "float32")), tf.constant(random.integers(0, 1000, 8))
    model = keras.applications.MobileNetV2(weights=None, input_shape=(64, 64, 3))
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1e-4))
    model.compile(optimizer, "sparse_categorical_crossentropy", jit_compile=False)
    median_step(model, batch)

    times: dict[bool, list[float]] = {False: [], True: []}
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(TURNS):
            for is_traced in (False, True) if turn % 2 else (True, False):
                if is_traced:
                    hvd.start_timeline(str(Path(folder, "trace.json")))
                times[is_traced].append(median_step(model, batch))
                if is_traced:
                    hvd.stop_timeline()
    if hvd.rank() == 0:
        off, on = (statistics.median(times[is_traced]) * 1e3 for is_traced in (False, True))
        ratio = statistics.median(
            traced / plain for traced, plain in zip(times[True], times[False], strict=True)
        )
        print(f"a step takes {off:.1f} ms, and {on:.1f} ms with the timeline: {ratio:.3f} times as long")


if __name__ == "__main__":
    main()
