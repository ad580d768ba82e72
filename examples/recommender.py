"""Trains a small recommender, whose tables are sharded over the ranks, and exports it for serving.

It saves after each epoch. Killed and started again on any number of ranks, it ends with the model of one
uninterrupted process:

tfwire run -n 2 examples/recommender.py /tmp/recommender --die-in-epoch 2
tfwire run -n 3 examples/recommender.py /tmp/recommender
python examples/serve_recommender.py /tmp/recommender
"""

import argparse
import os
import signal

import keras
import numpy as np
import tensorflow as tf

import tfwire.collectives as hvd
import tfwire.embedding as sok

USERS, ITEMS, HISTORY, GLOBAL_BATCH = 200, 100, 3, 256

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", help="a path, or a URL that tf.io.gfile reaches")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--die-in-epoch", type=int, help="kills the last rank in the middle of that epoch")
options = parser.parse_args()

sok.init()


def clicks(count, seed):
    """Made-up data: a user clicks on an item if their hidden tastes agree. This rank's part of each batch."""
    world, random = np.random.default_rng(0), np.random.default_rng(seed)
    tastes, traits = world.normal(size=(USERS, 3)), world.normal(size=(ITEMS, 3))
    users, items = (random.integers(it, size=count) for it in (USERS, ITEMS))
    histories = world.integers(-1, ITEMS, (USERS, HISTORY))
    features = {"user": users + (1 << 40), "item": items, "history": histories[users]}
    has_clicked = ((tastes[users] * traits[items]).sum(1) > 0).astype("float32")
    batches = tf.data.Dataset.from_tensor_slices((features, has_clicked)).batch(GLOBAL_BATCH)
    return batches.map(lambda *batch: tf.nest.map_structure(lambda it: it[hvd.rank() :: hvd.size()], batch))


keras.utils.set_random_seed(0)
shapes = {"user": (), "item": (), "history": (HISTORY,)}
inputs = {name: keras.Input(shape, dtype="int64", name=name) for name, shape in shapes.items()}
vectors = sok.EmbeddingCollection(
    # A user's id is any 64-bit number, so that table is dynamic.
    {"user": sok.Embedding(None, 8), "item": sok.Embedding(ITEMS, 8)},
    {"history": sok.Feature("item", "mean", padding_id=-1)},
)(inputs)
products = keras.layers.Concatenate()([vectors[it] * vectors["item"] for it in ("user", "history")])
model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(keras.layers.Dense(16, "tanh")(products)))

adam = sok.OptimizerWrapper(keras.optimizers.Adam(0.02, global_clipnorm=1.0))
optimizer = hvd.DistributedOptimizer(adam, weight_by_samples=True)
model.compile(optimizer, "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])


class Saving(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.is_doomed = epoch + 1 == options.die_in_epoch and hvd.rank() == hvd.size() - 1

    def on_train_batch_end(self, batch, logs=None):
        if self.is_doomed and batch == 10:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_epoch_end(self, epoch, logs=None):
        sok.save(f"{options.folder}/saves", model, epoch + 1)


done = sok.restore(f"{options.folder}/saves", model) or 0
if hvd.rank() == 0:
    print(f"from epoch {done + 1} on {hvd.size()} ranks", flush=True)
averaging = hvd.callbacks.MetricAverageCallback()
model.fit(
    clicks(10_000, seed=1),
    initial_epoch=done,
    epochs=options.epochs,
    callbacks=[averaging, Saving()],
    shuffle=False,
    verbose=2 if hvd.rank() == 0 else 0,
)
loss, auc = model.evaluate(clicks(2_000, seed=2), callbacks=[averaging], verbose=0)
sok.export_model(model, f"{options.folder}/served")
if hvd.rank() == 0:
    print(f"on new samples: loss {loss:.4f}, AUC {auc:.4f}")
