"""Tensors and ops on the device."""

import pytest
import tensorflow as tf

import clusters
import tfwire
from peers import assert_same
from tfwire import ve
from vector_engine.helpers import CPU, MIB, THRESHOLD, VE, place, round_trip


@pytest.mark.parametrize(
    "size", [0, 1, 3, 4097, THRESHOLD - 1, THRESHOLD, THRESHOLD + 1, 5 * MIB + 2, 129 * MIB + 3, 600 * MIB]
)
def test_a_round_trip_is_exact(worker, size):
    task, card = worker
    assert task.call(round_trip, size)
    by_calls, by_dma = (
        dict.fromkeys(["write", "read"], size),
        dict.fromkeys(["dma-write", "dma-read"], size + -size % 4),
    )
    assert card.moved() == ({} if size == 0 else by_calls if size < THRESHOLD else by_dma)


def keep_types():
    for dtype in (tf.bool, tf.int8, tf.int64, tf.half, tf.bfloat16, tf.float32, tf.float64, tf.complex128):
        value = tf.cast(tf.reshape(tf.range(15), [3, 5]), dtype)
        assert_same(place(value).numpy(), value.numpy())
    with tf.device(VE):
        variable = tf.Variable([1.0, 2.0])
    variable.assign([3.0, 4.0])
    return variable.device[-len(VE) :], variable.numpy().tolist()


def test_tensors_and_variables_keep_their_values(worker):
    assert worker[0].call(keep_types) == (VE, [3.0, 4.0])


def compute():
    ve.enable()
    placed, variable = place([[1.0, 2.0]]), tf.Variable([[1.0], [1.0]])
    variable.assign_add([[1.0], [2.0]])
    with tf.device(VE):
        asked_for = tf.matmul(placed, variable)
    results = [variable, tf.identity(1.0), placed + 1, asked_for, tf.function(lambda it: it * 2)(placed)]
    devices = [it.name for it in tf.config.list_logical_devices()]
    return devices, {it.device[-len(CPU) :] for it in results}, asked_for.numpy().item()


def test_ordinary_ops_run_on_the_cpu(worker):
    assert worker[0].call(compute) == ([CPU, VE], {CPU}, 8.0)


def compute_in_the_scope():
    """TensorFlow has kernels of these for every device."""
    floats, integers = place([[1.0, 2.0], [3.0, 4.0]]), tf.constant([5, 6])
    with tf.device(VE):
        gaps = tf.function(
            lambda: tf.TensorArray(tf.float32, 2, element_shape=[2]).write(1, floats[0]).stack()
        )
        doubled = tf.function(lambda: tf.map_fn(lambda row: row * 2, floats))
        results = [tf.zeros_like(integers), tf.ones_like(integers), tf.shape(floats), gaps(), doubled()]
    return [it.numpy().tolist() for it in results]


def test_ops_that_every_device_has_are_right_on_the_card(worker):
    assert worker[0].call(compute_in_the_scope) == [
        [0, 0],
        [1, 1],
        [2, 2],
        [[0, 0], [1, 2]],
        [[2, 4], [6, 8]],
    ]


def add_in_place():
    with tf.device(VE):
        variable = tf.Variable([1.0])
    return clusters.error_of(variable.assign_add, [1.0])


def test_an_op_that_would_touch_the_cards_memory_is_refused(worker):
    name, text = worker[0].call(add_in_place)
    assert name == "UnimplementedError" and "AssignAddVariableOp has no kernel for the Vector Engine" in text


def test_tfwire_lists_the_transport(worker):
    assert worker[0].call(tfwire.transports)["ve"]["usable"]
