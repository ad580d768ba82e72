"""The Keras layer, beside whole tables."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfwire.collectives as hvd
import tfwire.embedding as sok
from tables import (
    DIMENSION,
    ROWS,
    assert_close,
    batch,
)

FIT_IDS = np.random.default_rng(0).integers(0, ROWS, (6, 3, 4, 3))
FIT_TARGETS = np.random.default_rng(1).normal(size=(6, 3, 4, 1)).astype("float32")


def new_model(first, second, seed):
    ids = keras.Input([3], dtype="int64")
    joined = keras.layers.Concatenate()([keras.layers.Flatten()(first(ids)), second(ids)])
    dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.RandomNormal(seed=seed))
    return keras.Model(ids, dense(joined))


def fit_both_ways(is_dynamic, folder):
    """Adam on whole tables is dense, so with a wrapper it is Adagrad, which is lazy by nature."""
    make = (lambda: keras.optimizers.Adagrad(0.1)) if is_dynamic else (lambda: keras.optimizers.Adam(0.01))
    loss = keras.losses.MeanSquaredError(reduction="sum")

    def sharded(seed):
        second = sok.Embedding(
            None if is_dynamic else ROWS, 4, "sum", mode="localized:1", seed=seed + 1, name="b"
        )
        model = new_model(sok.Embedding(ROWS, 2, seed=seed, name="a"), second, hvd.rank())
        optimizer = sok.OptimizerWrapper(make()) if is_dynamic else make()
        model.compile(hvd.DistributedOptimizer(optimizer, op=hvd.Sum), loss)
        return model

    def whole_of(model, name):
        return sok.all2all_dense_embedding(model.get_layer(name).embeddings, np.arange(ROWS)).numpy()

    def fit(model):
        own = tf.data.Dataset.from_tensor_slices((FIT_IDS[:, hvd.rank()], FIT_TARGETS[:, hvd.rank()]))
        model.fit(
            own, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)], verbose=0, shuffle=False
        )

    ours = sharded(0)
    # Not Keras's Embedding, whose optimizers square the gradients of a repeated id before they add them.
    layers = [keras.layers.Dense(size, use_bias=False) for size in (2, 4)]
    whole = new_model(
        lambda ids: layers[0](keras.ops.one_hot(ids, ROWS)),
        lambda ids: keras.ops.sum(layers[1](keras.ops.one_hot(ids, ROWS)), 1),
        0,
    )
    for name, layer in zip("ab", layers, strict=True):
        layer.set_weights([whole_of(ours, name)])
    whole.compile(make(), loss)
    together = tf.data.Dataset.from_tensor_slices((FIT_IDS.reshape(6, -1, 3), FIT_TARGETS.reshape(6, -1, 1)))
    whole.fit(together, epochs=2, verbose=0, shuffle=False)

    # The second epoch is another model's, whose callback broadcasts a built optimizer.
    fit(ours)
    ours.save_weights(folder / f"{hvd.rank()}.weights.h5")
    resumed = sharded(7)
    if is_dynamic:
        resumed.get_layer("b").table.sparse_read([ROWS])
    resumed.optimizer.build(resumed.trainable_variables)
    resumed.load_weights(folder / f"{hvd.rank()}.weights.h5")
    fit(resumed)
    for name, layer in zip("ab", layers, strict=True):
        used = np.unique(FIT_IDS)
        assert_close(whole_of(resumed, name)[used], layer.kernel.numpy()[used])
    assert_close(resumed.layers[-1].kernel.numpy(), whole.layers[-1].kernel.numpy())


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_fit_matches_one_process_with_whole_tables(ranks, tmp_path, is_dynamic):
    ranks(3)(fit_both_ways, is_dynamic, tmp_path)


def use_the_layer_on_ragged_ids():
    ids, weights, splits, _ = batch(1)
    ragged = tf.RaggedTensor.from_row_splits(ids, splits)
    plain = sok.Embedding(ROWS, DIMENSION, embeddings_initializer=keras.initializers.RandomNormal(seed=1))
    whole = plain(np.arange(ROWS, dtype="float32")).numpy()
    assert np.array_equal(plain(ragged).flat_values, whole[ids])
    pooling = sok.Embedding.from_config(plain.get_config() | {"combiner": "sum"})
    expected = tf.reduce_sum(ragged.with_values(whole[ids] * weights[:, None]), 1)
    assert_close(pooling(ragged.to_sparse(), ragged.with_values(weights).to_sparse()), expected)


def test_the_layer_takes_ragged_and_sparse_ids(ranks):
    ranks(2)(use_the_layer_on_ragged_ids)
