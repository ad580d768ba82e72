"""Gradients are matched by their variables, and hvd.assert_in_sync finds variables that differ."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfwire.collectives as hvd
from clusters import error_of
from models import assert_same, flat, network, rows
from ranks import job, processes

MODES = {"eager": lambda it: it, "graph": tf.function, "xla": lambda it: tf.function(it, jit_compile=True)}


def gradients_of(variables, slopes, **options):
    with tf.GradientTape() as tape:
        loss = sum(tf.reduce_sum(it * slope) for it, slope in zip(variables, slopes, strict=True) if slope)
    return hvd.DistributedGradientTape(tape, **options).gradient(loss, variables)


def use_other_variables(mode):
    is_odd = hvd.rank() == 1
    named = [keras.Variable([0.0], name=name) for name in ("left", "right")]
    heads = [keras.layers.Dense(1) for _ in range(2)]
    for head in heads:
        head.build([1])
    unnamed, unshared = [tf.Variable([0.0]) for _ in range(2)], [tf.Variable([0.0]) for _ in range(2)]
    hvd.broadcast_variables(unnamed, 0)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    optimizer.build(unshared)
    steps = [
        (lambda: gradients_of([named[is_odd]], [1]), '"right" only on rank 1'),
        (lambda: gradients_of(named, [1, is_odd]), '"right" only on rank 1'),
        (lambda: gradients_of([heads[is_odd].kernel], [1]), f'"{heads[1].kernel.path}" only on rank 1'),
        (lambda: gradients_of([unnamed[is_odd]], [1]), "only on rank 0 and rank 2"),
        (lambda: optimizer.apply([tf.ones(1)], [unshared[is_odd]]), '"Variable #2" only on rank 1'),
    ]
    for step, difference in steps:
        kind, message = error_of(MODES[mode](step))
        assert kind == "FailedPreconditionError" and difference in message, message
    return flat(unshared).tolist()


@pytest.mark.parametrize("mode", MODES)
def test_gradients_of_different_variables_are_refused_by_name(three, mode):
    assert three(use_other_variables, mode) == [[0, 0]] * 3


def list_them_in_another_order(mode):
    # The names of this rank's layers will have other numbers.
    for _ in range(9 * hvd.rank()):
        keras.layers.Activation("relu", name=None), keras.layers.EinsumDense("ab,bc->ac", 1)
    layers = [keras.layers.EinsumDense("ab,bc->ac", 1) for _ in range(3)]
    for layer in layers:
        layer.build([None, 1])
    order = np.roll(range(3), hvd.rank()).tolist()
    found = MODES[mode](lambda: gradients_of([layers[it].kernel for it in order], [it + 1 for it in order]))()
    own = tf.Variable([0.0], name=f"own{hvd.rank()}")
    (by_order,) = gradients_of([own], [hvd.rank() + 1], use_generic_names=True)
    return flat([found[order.index(it)] for it in range(3)] + [by_order]).tolist()


def test_neither_the_order_nor_keras_numbering_matters():
    with processes(3) as tasks, job(tasks) as run:
        for mode in MODES:
            assert run(list_them_in_another_order, mode) == [[1, 2, 3, 2]] * 3


def train_other_heads(mode):
    heads, table = (
        [keras.Variable([0.0], name=f"head{it}") for it in range(3)],
        keras.Variable(np.zeros(2, "f")),
    )
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), missing_as_zero=True)
    optimizer.build([*heads, table])

    def step():
        used = [heads[hvd.rank()], table][: 1 + (hvd.rank() == 0)]
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(used[0] * 3 * (hvd.rank() + 1)) + 6 * tf.gather(table, 1)
        optimizer.apply(tape.gradient(loss, used), used)

    MODES[mode](step)()
    return flat([*heads, table]).tolist()


@pytest.mark.parametrize("mode", MODES)
def test_missing_gradients_may_count_as_zero(three, mode):
    assert three(train_other_heads, mode) == [[-1, -2, -3, 0, -2]] * 3


def reduce_in_buckets():
    weights = [tf.Variable(tf.zeros([200_000]), name=f"w{it}") for it in range(9)]
    step = tf.function(lambda: gradients_of(weights, [(hvd.rank() + 1) * (it + 1) for it in range(9)]))
    ops = step.get_concrete_function().graph.get_operations()
    return [float(it[-1]) for it in step()], [
        len(it.inputs) - 1 for it in ops if it.type == "TfwireCollective"
    ]


def test_a_graph_reduces_in_buckets(three):
    assert three(reduce_in_buckets) == [([2 * (it + 1) for it in range(9)], [3, 3, 3])] * 3


def train_in_a_subset():
    some, weight = hvd.add_process_set([0, 2]), tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), process_set=some)
    optimizer.apply(gradients_of([weight], [[1, 10, 3][hvd.rank()]], process_set=some), [weight])
    return float(weight)


def test_a_rank_outside_the_process_set_keeps_its_gradient(three):
    assert three(train_in_a_subset) == [-2, -10, -2]


def check_variables():
    model, own = network(keras.layers.Dense(3, name="hidden")), tf.Variable(float(hvd.rank()))
    hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=own)
    variables = [
        *model.weights,
        own,
        tf.constant(["text"]),
        tf.Variable(np.nan),
        tf.zeros([0, 2], "bfloat16"),
    ]
    hvd.assert_in_sync(variables)
    check = tf.function(lambda: hvd.assert_in_sync(model.weights))
    check()
    if hvd.rank() == 2:
        for weight in model.weights[1:]:
            weight.assign(np.nextafter(weight.numpy(), np.float32(9)))
    fewer = rows(2)[: 1 + (hvd.rank() == 0)]
    return (
        error_of(hvd.assert_in_sync, variables),
        "hidden/bias" in error_of(check)[1],
        error_of(hvd.assert_in_sync, fewer),
    )


def test_assert_in_sync_names_the_first_variable_that_differs_and_the_ranks(three):
    results = three(check_variables)
    assert_same(results)
    (kind, message), is_named_in_a_graph, (_, count) = results[0]
    assert (
        kind == "FailedPreconditionError" and 'hidden/bias" differs between ranks 0, 1 and rank 2' in message
    )
    assert is_named_in_a_graph and "the number of variables differs between rank 0 and ranks 1, 2" in count
