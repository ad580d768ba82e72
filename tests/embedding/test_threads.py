"""Threads that use one table at once."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import tfwire.embedding as sok
from clusters import error_of

ROWS, DIMENSION = 64, 4096


def zeros():
    return sok.Variable(shape=[ROWS, DIMENSION], initializer="zeros")


def repeat_at_once(times, *functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        list(pool.map(lambda function: [function() for _ in range(times)], functions))


def update_and_read():
    table, ones = zeros(), tf.ones([ROWS, DIMENSION])

    @tf.function(autograph=False)
    def add_sparsely():
        sok.SGD(-1.0).apply_gradients([(tf.IndexedSlices(ones, tf.range(ROWS)), table)])

    @tf.function(autograph=False)
    def add_densely():
        table.assign_add(ones, read_value=False)

    def look_up():
        assert not np.ptp(sok.all2all_dense_embedding(table, tf.range(ROWS)), axis=1).any()

    repeat_at_once(500, add_sparsely, add_sparsely, add_sparsely, look_up)
    repeat_at_once(200, add_sparsely, add_densely)
    return np.unique(table).tolist()


def test_no_update_is_lost_and_no_lookup_sees_half_of_one(ranks):
    assert ranks(1)(update_and_read) == [[1900]]


def train_own_rows(is_graph):
    table, optimizer = zeros(), sok.OptimizerWrapper(tf.keras.optimizers.SGD(1.0))
    optimizer.build([table])

    def step(ids):
        gradient = -tf.cast(ids, tf.float32)[:, None] * tf.ones([DIMENSION])
        optimizer.apply_gradients([(tf.IndexedSlices(gradient, ids), table)])

    if is_graph:
        step = tf.function(step, input_signature=[tf.TensorSpec([None], tf.int32)], autograph=False)
    # A step that fails must not keep the others out.
    assert error_of(step, tf.constant([ROWS]))[0] == "InvalidArgumentError"
    low, high = tf.split(tf.range(ROWS), 2)
    repeat_at_once(100, lambda: step(low), lambda: step(high))
    assert np.array_equal(table[:, 0], 100 * np.arange(ROWS))


@pytest.mark.parametrize("is_graph", [False, True])
def test_the_steps_of_one_wrapped_optimizer_take_turns(ranks, is_graph):
    ranks(1)(train_own_rows, is_graph)
