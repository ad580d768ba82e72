"""Trains a Keras model from three producers, of which one is killed, and accounts for every batch.

tfwire run -n 2 examples/stream_fleet/train.py
"""

import argparse
import subprocess
import sys

import keras
import numpy as np
import produce
import tensorflow as tf

import tfwire.collectives as hvd
from tfwire.data import StreamDataset

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--port", type=int, default=7880, help="rank 0's; the others take the next")
parser.add_argument("--epochs", type=int, default=5)
options = parser.parse_args()

hvd.init()
urls = [f"wire://127.0.0.1:{options.port + rank}" for rank in range(hvd.size())]
signature = {key: tf.TensorSpec(shape, dtype) for key, (shape, dtype) in produce.LAYOUT.items()}
stream = StreamDataset(urls[hvd.rank()], signature, producers=produce.PRODUCERS, on_lost="skip")

# How often this rank has read each batch of each epoch.
times_read = tf.Variable(tf.zeros([options.epochs, produce.BATCHES], tf.int32))


def count(element: dict[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
    times_read.scatter_nd_add([element["place"]], [1])
    return element["images"], element["labels"]


def account(epoch: int, logs: dict[str, float]) -> None:
    by_rank = hvd.allgather(times_read[None]).numpy()
    total = by_rank.sum(axis=0)
    missing = np.flatnonzero(total[epoch] == 0)
    assert total.max() == 1, "a batch was read twice"
    assert not total[epoch + 1 :].any(), "a batch was read before its epoch"
    assert all(missing % produce.PRODUCERS == produce.VICTIM), "a living producer's batch was lost"
    if hvd.rank() == 0:
        shares = " + ".join(map(str, by_rank[:, epoch].sum(axis=1)))
        print(f"epoch {epoch}: {shares} batches read, {len(missing)} never sent, loss {logs['loss']:.2f}")


model = keras.Sequential([keras.Input([8, 8]), keras.layers.Flatten(), keras.layers.Dense(10)])
model.compile(
    hvd.DistributedOptimizer(keras.optimizers.Adam(0.03)),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
)
callbacks = [
    hvd.callbacks.BroadcastGlobalVariablesCallback(0),
    keras.callbacks.LambdaCallback(on_epoch_end=account),
]

# They could as well be started by hand, on other machines.
command = [sys.executable, produce.__file__, *urls, f"--epochs={options.epochs}"]
fleet = subprocess.Popen(command) if hvd.rank() == 0 else None
model.fit(stream.map(count), epochs=options.epochs, callbacks=callbacks, shuffle=False, verbose=0)
if fleet:
    fleet.wait()
    stats = stream.stats
    print(f"{stats['lost_producers']} producer lost, {stats['dropped']} batches dropped")
    print(f"rank 0 starved for {stats['starved_seconds']:.2f} s")
    print(f"the producers were blocked for {stats['blocked_seconds']:.2f} s")
hvd.barrier()
