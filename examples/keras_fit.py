"""Trains a Keras 3 model with `fit` on handwritten digits, over any number of ranks.

tfwire run -n 3 examples/keras_fit.py
python examples/keras_fit.py    # one process, with the same batches and so the same weights
"""

import argparse
from importlib import resources

import keras
import numpy as np
import tensorflow as tf

import tfwire.collectives as hvd

GLOBAL_BATCH, TRAINING_ROWS = 48, 1440

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--global-clipnorm", type=float)
parser.add_argument("--accumulate", type=int, metavar="STEPS", help="apply the gradients of so many at once")
parser.add_argument("--unequal", action="store_true", help="give each rank fewer batches than the one before")
parser.add_argument("--save", metavar="FILE.keras")
options = parser.parse_args()

hvd.init()

with resources.as_file(resources.files("tfwire") / "_digits/digits.csv.gz") as path:
    digits = np.loadtxt(path, delimiter=",", dtype="float32")
images, labels = digits[:, :-1].reshape(-1, 8, 8, 1) / 16, digits[:, -1]
rows = TRAINING_ROWS - options.unequal * hvd.rank() * 2 * GLOBAL_BATCH
shard = tf.data.Dataset.from_tensor_slices((images[:rows], labels[:rows])).shard(hvd.size(), hvd.rank())

# Only the seed of rank 0 counts: the first callback passes its weights on.
keras.utils.set_random_seed(hvd.rank())
model = keras.Sequential(
    [
        keras.Input([8, 8, 1]),
        keras.layers.Conv2D(16, 3, activation="tanh"),
        keras.layers.Flatten(),
        keras.layers.Dense(10),
    ]
)
optimizer = keras.optimizers.SGD(
    0.1, momentum=0.9, global_clipnorm=options.global_clipnorm, gradient_accumulation_steps=options.accumulate
)
model.compile(
    hvd.DistributedOptimizer(optimizer),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
    jit_compile=False,
)
history = model.fit(
    shard.batch(GLOBAL_BATCH // hvd.size()),
    epochs=options.epochs,
    shuffle=False,
    validation_data=(images[TRAINING_ROWS:], labels[TRAINING_ROWS:]),
    callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0), hvd.callbacks.MetricAverageCallback()],
    verbose=2 if hvd.rank() == 0 else 0,
)

if hvd.rank() == 0:
    print(f"accuracy on unseen digits: {history.history['val_accuracy'][-1]:.1%}")
    if options.save:
        model.save(options.save)
