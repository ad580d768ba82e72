"""A small recommender with every kind of table, and batches that the ranks share unevenly."""

import keras
import numpy as np
import tensorflow as tf

import tfwire.collectives as hvd
import tfwire.embedding as sok

ITEMS, BATCH, SAMPLES = 23, 12, 50
_random = np.random.default_rng(0)
FEATURES = {
    "user": _random.integers(0, 20, SAMPLES) + 2**40,
    "item": _random.integers(0, ITEMS, SAMPLES),
    "history": _random.integers(-1, ITEMS, (SAMPLES, 3)),
}
LABELS = _random.normal(size=(SAMPLES, 1)).astype("float32")


def recommender(optimizer, *hidden, seed=0, loss="mse", table_options=None, **options):
    keras.utils.set_random_seed(seed)
    inputs = {name: keras.Input(it.shape[1:], dtype="int64", name=name) for name, it in FEATURES.items()}
    tables = {
        "user": sok.Embedding(None, 4, name="users", **table_options or {}),
        "item": sok.Embedding(ITEMS, 4, embeddings_initializer="glorot_uniform", name="items"),
    }
    vectors = sok.EmbeddingCollection(tables, {"history": sok.Feature("item", "mean", padding_id=-1)})(inputs)
    x = keras.layers.Concatenate()([vectors[name] for name in FEATURES])
    for layer in hidden:
        x = layer(x)
    model = keras.Model(inputs, keras.layers.Dense(1, kernel_regularizer="l2")(x))
    optimizer = hvd.DistributedOptimizer(optimizer, weight_by_samples=True, **options)
    model.compile(optimizer, loss, metrics=["mae"])
    return model


def adam(**options):
    return sok.OptimizerWrapper(keras.optimizers.Adam(0.05, epsilon=1e-4, **options))


def own_batches():
    """The last batch has two samples, so a third rank has one batch fewer."""
    starts = range(hvd.rank(), SAMPLES, BATCH)
    rows = [np.arange(start, min(start - hvd.rank() + BATCH, SAMPLES), hvd.size()) for start in starts]
    indices = tf.data.Dataset.from_tensor_slices(tf.ragged.constant(rows, tf.int64))
    return indices.map(lambda it: tf.nest.map_structure(lambda all: tf.gather(all, it), (FEATURES, LABELS)))


def fit(model, epochs=1, **options):
    return model.fit(own_batches(), epochs=epochs, verbose=0, shuffle=False, **options).history


def predictions(model):
    return model(FEATURES, training=False).numpy()
