"""Trains a small recommender, whose tables are sharded over the ranks and whose dense layers are not.

It saves after each epoch, and goes on from there on any number of ranks, with the same losses:

tfwire run -n 2 examples/recommender.py /tmp/recommender --epochs 2
tfwire run -n 3 examples/recommender.py /tmp/recommender --epochs 4
"""

import argparse
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tfwire.collectives as hvd
import tfwire.embedding as sok

USERS, ITEMS, TAGS, GLOBAL_BATCH, STEPS = 500, 300, 40, 384, 100

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", type=Path, help="one that all ranks share")
parser.add_argument("--epochs", type=int, default=4)
options = parser.parse_args()

sok.init()


def clicks(epoch):
    """Made-up data: a user clicks on an item if their hidden tastes agree. This rank's share of it."""
    world, random = np.random.default_rng(0), np.random.default_rng([1, epoch])
    tastes, traits = world.normal(size=(USERS, 3)), world.normal(size=(TAGS, 3))
    user_ids, tags_of_item = world.integers(1 << 62, size=USERS), world.integers(TAGS, size=(ITEMS, 3))
    users, items = (random.integers(count, size=STEPS * GLOBAL_BATCH) for count in (USERS, ITEMS))
    has_clicked = (tastes[users] * traits[tags_of_item[items]].sum(1)).sum(1) > 0
    features = {"user": user_ids[users], "item": items, "tags": tags_of_item[items]}
    batches = tf.data.Dataset.from_tensor_slices((features, has_clicked.astype("float32"))).batch(
        GLOBAL_BATCH
    )
    return batches.map(lambda *batch: tf.nest.map_structure(lambda it: it[hvd.rank() :: hvd.size()], batch))


keras.utils.set_random_seed(0)
inputs = {
    name: keras.Input(shape, dtype="int64", name=name)
    for name, shape in [("user", ()), ("item", ()), ("tags", (3,))]
}
# A user's id is any 64-bit number, so that table is dynamic.
user = sok.Embedding(None, 8, seed=1, name="users")(inputs["user"])
item = sok.Embedding(ITEMS, 8, seed=2, name="items")(inputs["item"])
tags = sok.Embedding(TAGS, 8, combiner="mean", mode="localized:0", seed=3, name="tag_table")(inputs["tags"])
hidden = keras.layers.Dense(16, "relu")(keras.layers.Concatenate()([user * item, user * tags]))
model = keras.Model(inputs, keras.layers.Dense(1)(hidden))

# A table's gradient is that of the sum of the ranks' losses. So the dense ones are summed too.
optimizer = hvd.DistributedOptimizer(sok.OptimizerWrapper(keras.optimizers.Adam(0.01)), op=hvd.Sum)
entropy = keras.losses.BinaryCrossentropy(from_logits=True, reduction="sum")
model.compile(optimizer, entropy, loss_weights=1 / GLOBAL_BATCH)
optimizer.build(model.trainable_variables)

tables, dense = sok.filter_variables(model.trainable_variables)
checkpoint = tf.train.Checkpoint(dense=dense, optimizer=optimizer.variables)
# The dense part is written last, so an epoch that has it is whole.
done = max((int(it.parent.name) for it in options.folder.glob("*/dense.index")), default=0)
if done:
    sok.load(options.folder / str(done), tables, optimizer)
    checkpoint.read(options.folder / f"{done}/dense").assert_consumed()

for epoch in range(done + 1, options.epochs + 1):
    history = model.fit(clicks(epoch), shuffle=False, verbose=0)
    loss = hvd.allreduce(history.history["loss"][0], op=hvd.Sum)
    sok.dump(options.folder / str(epoch), tables, optimizer)
    if hvd.rank() == 0:
        checkpoint.write(options.folder / f"{epoch}/dense")
        print(f"epoch {epoch} on {hvd.size()} ranks: loss {loss:.4f}")
