"""What the layers take: floats, initializers, padding and weights."""

import logging
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import tfwire.collectives as hvd
import tfwire.embedding as sok
from clusters import error_of
from tables import ROWS, WHOLE, assert_close, new_table
from tfwire.embedding import _initializers


def give_floats():
    ids, layer = (2**40 + 2 * np.arange(8) + hvd.rank())[:, None], sok.Embedding(None, 2, "sum", name="users")
    keras.Sequential([layer, keras.layers.Dense(1)])(ids)
    assert int(layer.table.size[0]) == 8
    for dtype, limit in [("float16", 2**11), ("bfloat16", 2**8), ("float32", 2**24), ("float64", 2**53)]:
        layer(tf.constant([[limit - 1]], dtype))
        for bad in (limit, -limit, 0.5, np.nan):
            kind, message = error_of(layer, tf.constant([[bad if hvd.rank() == 1 else 1]], dtype))
            assert kind == "InvalidArgumentError" and f"below {limit}" in message
    integers = keras.Input([1], dtype="int64")
    assert "floats" in error_of(keras.Model(integers, layer(integers)), ids.astype("float32"))[1]


def test_ids_never_pass_through_a_float_that_cannot_hold_them(ranks):
    ranks(2)(give_floats)


INITIALIZERS = [
    keras.initializers.GlorotUniform,
    lambda: keras.initializers.HeNormal(seed=5),
    lambda: "random_normal",
    lambda: keras.initializers.TruncatedNormal(1.0, 0.5),
]


def first_rows():
    def rows(kind, count, make):
        keras.utils.set_random_seed(0)
        return kind(count, 8, embeddings_initializer=make())(np.arange(400)).numpy()

    found = []
    for make in INITIALIZERS:
        stock, small = rows(keras.layers.Embedding, 400, make), rows(sok.Embedding, 400, make)
        assert make() == "random_normal" or np.array_equal(small, stock)
        with mock.patch.object(_initializers, "_MOST_MADE_WHOLE", 0):
            large = rows(sok.Embedding, 400, make)
        assert (
            abs(large.std() / stock.std() - 1) < 0.06 and abs(large.mean() - stock.mean()) < 0.1 * stock.std()
        )
        found += [small, large, rows(sok.Embedding, None, make)]
    assert all(len(np.unique(it, axis=0)) == 400 for it in found)
    return found


def test_a_keras_initializer_gives_distinct_rows_on_any_number_of_ranks(ranks):
    assert np.array_equal(ranks(1)(first_rows)[0], ranks(3)(first_rows)[2])


def pad_and_mask():
    table = sok.Embedding(ROWS, 5, embeddings_initializer=keras.initializers.Constant(WHOLE), name="t")
    features = {
        "masked": sok.Feature("t", mask_zero=True),
        "padded": sok.Feature("t", padding_id=0),
        "mean": sok.Feature("t", "mean", mask_zero=True),
    }
    layer, ids = sok.EmbeddingCollection({"t": table}, features), np.array([[4, 0, 7], [0, 0, 0]])
    found = layer(dict.fromkeys(layer.features, ids), weights={"mean": np.array([[1.0, 9, 3]] * 2)})
    assert np.array_equal([found["t"], found["masked"]], [WHOLE[ids]] * 2)
    assert np.array_equal(found["padded"], WHOLE[ids] * (ids != 0)[..., None])
    assert_close(found["mean"], [(WHOLE[4] + 3 * WHOLE[7]) / 4, np.zeros(5)])
    assert_close(keras.layers.GlobalAveragePooling1D()(found["masked"])[0], WHOLE[[4, 7]].mean(0))
    assert "no feature 'x'" in error_of(layer, {"x": ids})[1]

    given = {name: tf.TensorSpec([None, 3], tf.int64) for name in layer.features}
    with mock.patch.object(logging.Logger, "warning") as warn:
        graph = tf.function(lambda it: layer(it)).get_concrete_function(given).graph
    assert [it.type for it in graph.get_operations()].count("TfwireLookup") == 1 and not warn.called


def test_one_layer_pads_masks_and_makes_one_exchange(ranks):
    ranks(3)(pad_and_mask)


def pad_with_any_id():
    ids = np.array([[2**64 - 1, 2**63, 1]], np.uint64)
    for padding in (2**64 - 1, np.uint64(2**64 - 1), -1):
        layer = sok.Embedding(None, 1, embeddings_initializer="ones", padding_id=padding)
        assert np.array_equal(layer(ids)[..., 0], [[0, 1, 1]])
        assert np.array_equal(layer.compute_mask(tf.constant(ids)), [[False, True, True]])
        assert np.array_equal(sok.lookup_sparse(layer.table, ids, "sum", padding_id=padding), [[2]])
    for bad, kind in [(1.5, "TypeError"), (2**64, "ValueError"), (-(2**63) - 1, "ValueError")]:
        for make in (
            lambda it: sok.Embedding(3, 1, padding_id=it),
            lambda it: sok.Feature("t", padding_id=it),
            lambda it: sok.lookup_sparse(layer.table, ids, padding_id=[it]),
        ):
            found, message = error_of(make, bad)
            assert found == kind and "padding_id" in message


def test_the_padding_is_any_id_of_64_bits_and_nothing_else(ranks):
    ranks(2)(pad_with_any_id)


def misalign():
    table, ids = new_table("distributed", name="t"), tf.ragged.constant([[1], [2, 3]], tf.int64)
    for bad_ids, weights in [
        (ids, tf.ragged.constant([[1.0, 2.0], [3.0]])),
        (ids.to_sparse(), tf.SparseTensor([[0, 1], [1, 0], [1, 1]], [1.0, 2.0, 3.0], [2, 2])),
        (ids, tf.ones([3, 1])),
        (tf.ones([2, 3], tf.int64), tf.ones([3, 2])),
    ]:
        kind, message = error_of(sok.lookup_sparse, table, bad_ids, weights if hvd.rank() == 1 else None)
        assert kind == "InvalidArgumentError" and "do not line up" in message


def test_weights_that_do_not_line_up_are_refused_at_every_rank(ranks):
    ranks(2)(misalign)
