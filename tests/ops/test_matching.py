"""How the ranks' ops are matched with each other."""

import os
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

import tfwire.collectives as hvd
from ops.values import assert_equal


def issue_in_another_order():
    names = np.random.default_rng(hvd.rank()).permutation(40).tolist()

    @tf.function
    def step(x):
        totals = {name: hvd.allreduce(x * name, op=hvd.Sum, name=f"x{name}") for name in names}
        # Its result is of use to one rank only, and must not be pruned at the others.
        unused = hvd.allgather([x], name="unused")
        return [totals[name] for name in range(40)], unused if hvd.rank() == 0 else None

    inner = tf.function(lambda x: hvd.allreduce(x, op=hvd.Sum))

    @tf.function
    def nested(x):
        if hvd.rank() == 0:
            tf.cond(x > 0, lambda: tf.print(end=""), tf.no_op)
        for _ in tf.range(3):
            x = inner(x) + hvd.allreduce(x, op=hvd.Max)
        return tf.cond(x > 0, lambda: hvd.allreduce(x, op=hvd.Sum), lambda: x, name="last")

    for _ in range(20):
        assert_equal(step(tf.constant(1))[0], 3 * np.arange(40, dtype="int32"))
    return int(nested(tf.constant(1)))


def test_ops_in_functions_match_by_name_in_any_order(three):
    assert three(issue_in_another_order) == [4**3 * 3] * 3


def race():
    def late(x, is_late):
        return tf.numpy_function(lambda x: (time.sleep(0.3 * is_late), x)[1], [x], x.dtype, stateful=False)

    inner = tf.function(lambda x: hvd.allreduce(late(x, hvd.rank() == 0), op=hvd.Sum, name="total"))

    @tf.function
    def one_name_twice(x):
        return hvd.allreduce(late(x, hvd.rank() != 0), op=hvd.Sum, name="total"), inner(100 * x)

    @tf.function
    def step(x, is_last):
        total = hvd.allreduce(late(x, hvd.rank() == 1), op=hvd.Sum)
        tf.cond(is_last, hvd.join, lambda: 0)
        return total

    steps = [1] if hvd.rank() else [1, 10]
    totals = [int(it) for it in one_name_twice(tf.constant(1))]
    return totals + [int(step(tf.constant(x), tf.constant(x == steps[-1]))) for x in steps]


def test_neither_a_nested_name_nor_a_join_overtakes(three):
    assert three(race) == [[3, 300, 3, 10], [3, 300, 3], [3, 300, 3]]


def resident_bytes():
    """Without shared memory: the arena's rings have a fixed size, but are touched only as they are used."""
    resident, shared = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def growth_by_new_names():
    x = tf.ones([4])
    for _ in range(200):
        hvd.allreduce(x, name="loss")
    before = resident_bytes()
    for step in range(20_000):
        hvd.allreduce(x, name=f"loss.{step}")
    return resident_bytes() - before


def test_names_that_never_come_back_keep_no_memory(three):
    assert max(three(growth_by_new_names)) < 4 << 20


def mix_eager_and_graph():
    def sums():
        pair = [tf.ones([2], "bfloat16"), tf.constant(1 + 2j)]
        return hvd.grouped_allreduce(pair, op=hvd.Sum, name="pair", ignore_name_scope=True)

    first, second = (tf.function(sums) if hvd.rank() else sums)()
    return first.numpy().tolist(), complex(second)


def test_an_eager_op_matches_one_in_a_graph_by_name(three):
    assert three(mix_eager_and_graph) == [([3, 3], 3 + 6j)] * 3
