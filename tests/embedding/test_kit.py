"""The rest of SparseOperationKit, and optimizers as its scripts use them."""

import struct
import time
from datetime import UTC, datetime

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfwire.collectives as hvd
import tfwire.embedding as sok
from clusters import error_of
from tables import ROWS, WHOLE, assert_close, new_table, own_ids, own_rows


def step(optimizer, tables, ids, **options):
    with tf.GradientTape() as tape:
        found = sok.lookup_sparse(
            tables, [tf.constant(ids, tf.int64)] * len(tables), combiners="sum", **options
        )
    optimizer.apply_gradients(zip(tape.gradient(found, tables), tables, strict=True))
    return found


def whole_of(table):
    return sok.all2all_dense_embedding(table, np.arange(ROWS)).numpy()


def train_in_float16(folder):
    static = sok.Variable(shape=WHOLE.shape, initializer="normal", seed=1, dtype=tf.float16, name="a")
    tables = [static, sok.DynamicVariable(5, "normal", seed=1, dtype=tf.float16, name="b")]
    expected = whole_of(static)
    assert expected.dtype == "float16" and np.array_equal(whole_of(tables[1]), expected)
    tf.function(step)(sok.SGD(0.125), tables, [[3, 3, 4]])
    optimizer = sok.OptimizerWrapper(keras.optimizers.Adam(0.25))
    step(optimizer, tables, [[4]])
    expected[3:5] -= np.array([[0.5], [0.5]])
    sok.dump(folder, tables, optimizer)
    sok.dump(folder, new_table("distributed", name="other"))
    sok.load(folder, wide := new_table("distributed", name="b"))
    for table in (*tables, wide):
        np.testing.assert_allclose(whole_of(table), expected, atol=3e-3)


def test_float16_tables_train_and_are_dumped_with_meta_info(ranks, tmp_path):
    ranks(2)(train_in_float16, tmp_path)
    assert (tmp_path / "a_0-weight").stat().st_size == 296 + WHOLE.nbytes // 2
    numbers = struct.pack(">I3I3I3I3Q", 3, 1, 1, 1, 4, 4, 5, 5, 5, 5, ROWS, ROWS, ROWS)
    names = [it.rjust(256) for it in ("a_0", "b_0", "other_0")] + [
        it.rjust(32) for it in ("Adam", "Adam", "")
    ]
    assert (tmp_path / "meta_info").read_bytes() == numbers + "".join(names).encode()


def filter_keys():
    table = sok.DynamicVariable(1, "ones", seed=3, filter_ratio=0.25, name="t")
    optimizer, ids, admitted = sok.OptimizerWrapper(keras.optimizers.SGD(0.0)), np.arange(1000)[:, None], []
    for _ in range(2):
        admitted.append(step(optimizer, [table], ids, use_low_frequency_filter=True)[0].numpy()[:, 0])
        assert int(hvd.allreduce(table.size[0], op=hvd.Sum)) == admitted[-1].sum()
    assert 200 < admitted[0].sum() < 300 < admitted[1].sum() < 500 and np.all(admitted[1] >= admitted[0])
    return admitted


def test_the_filter_admits_the_same_keys_on_any_number_of_ranks(ranks):
    assert np.array_equal(ranks(1)(filter_keys)[0], ranks(3)(filter_keys)[1])


def test_evicted_rows_are_handed_back():
    table = sok.DynamicVariable(1, "11", var_type="hybrid", max_capacity=3)
    with tf.GradientTape() as tape:
        rows, keys, _ = sok.sparse_read_and_evict(table, [1, 2, 3])
    sok.SGD(1).apply_gradients([(tape.gradient(rows, table), table)])
    assert keys.shape == [0]
    found = [it.numpy().tolist() for it in tf.function(sok.sparse_read_and_evict)(table, [4, 1])]
    assert found == [[[11], [10]], [2], [[10]]]


def dump_changes():
    tables = [
        sok.DynamicVariable(2, "1", "hybrid", "a"),
        sok.DynamicVariable(2, "1", name="b", track_changes=True),
    ]
    step(sok.SGD(0.5), tables, [[1, 2, 3]])
    hvd.barrier()
    time.sleep(0.001)
    since = datetime.now(UTC)
    step(sok.OptimizerWrapper(keras.optimizers.SGD(0.5)), tables, [[2, 10 + hvd.rank()]])
    sok.all2all_dense_embedding(tables[0], [3, 4], training=False)
    for keys, rows in zip(*sok.incremental_model_dump(tables, since), strict=True):
        assert dict(zip(keys, rows[:, 0], strict=True)) == {2: -1, 10: 0.5, 11: 0.5}
    assert "track_changes" in error_of(sok.incremental_model_dump, sok.DynamicVariable(2), since)[1]


def test_an_incremental_dump_has_the_rows_that_changed(ranks):
    ranks(2)(dump_changes)


def use_one_optimizer_for_everything(folder):
    plain = tf.keras.optimizers.legacy.SGD(learning_rate=1.0, momentum=0.5)
    static, dynamic, later = (new_table(it) for it in ("distributed", "dynamic", "dynamic"))
    wrapper, dense = sok.OptimizerWrapper(plain), tf.Variable([0.0])
    for optimizer, table in [(plain, static), (wrapper, dynamic), (wrapper, later)] * 2:
        step(optimizer, [table], [[0], [1]])
        plain.apply_gradients([(tf.ones([1]), dense)])
    assert plain.get_slot_names() == ["momentum"] and dynamic._unique_id in plain._slots
    for table in (static, dynamic, later):
        assert_close(own_rows(table)[0], WHOLE[hvd.rank()] - 5)
        assert np.all(own_rows(plain.get_slot(table, "momentum"))[0] == -3)
    assert float(dense[0]) == -10.03125
    path = tf.train.Checkpoint(table=static, optimizer=plain).write(folder / str(hvd.rank()))
    assert not any("OPTIMIZER_SLOT" in name for name, _ in tf.train.list_variables(path))


def test_an_optimizer_of_keras_3_serves_as_a_legacy_one(ranks, tmp_path):
    ranks(2)(use_one_optimizer_for_everything, tmp_path)


def accumulate(is_of_keras):
    tables = [new_table(it) for it in ("distributed", "dynamic")]
    wrapper = sok.OptimizerWrapper(
        keras.optimizers.Adam(0.5, gradient_accumulation_steps=2 if is_of_keras else None)
    )
    optimizer = hvd.DistributedOptimizer(wrapper, backward_passes_per_step=1 if is_of_keras else 2)
    for ids in ([[0]], [[1]], [[2]], [[2]], [[3]]):
        step(optimizer, tables, ids)
    for table in tables:
        moved = (WHOLE - whole_of(table))[:, 0]
        assert_close(moved[:2], 0.5)
        assert moved[2] > 0.3 and not moved[3:].any()


@pytest.mark.parametrize("is_of_keras", [False, True])
def test_accumulated_gradients_stay_sparse(ranks, is_of_keras):
    ranks(2)(accumulate, is_of_keras)


def step_in_place(make):
    table, whole = new_table("distributed"), tf.Variable(WHOLE)
    wrapper, stock = sok.OptimizerWrapper(make()), make()
    for _ in range(3):
        step(wrapper, [table], np.arange(ROWS)[:, None])
        stock.apply_gradients([(tf.fill(WHOLE.shape, float(hvd.size())), whole)])
    assert_close(own_rows(table), whole.numpy()[own_ids(table)])


def rules_in_place():
    step_in_place(lambda: keras.optimizers.AdamW(0.1, weight_decay=0.5, clipnorm=1.0))
    step_in_place(lambda: keras.optimizers.SGD(0.1, 0.9, nesterov=True, loss_scale_factor=4.0))
    step_in_place(lambda: keras.optimizers.Adam(0.1, amsgrad=True, weight_decay=0.5, global_clipnorm=1.0))


def test_steps_in_place_have_the_options_of_keras(ranks):
    ranks(2)(rules_in_place)
