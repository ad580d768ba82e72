"""Collectives that XLA has compiled give what the ops give, and fail as they do."""

import os
import signal

import numpy as np
import tensorflow as tf

import tfwire.collectives as hvd
from clusters import error_of, received
from ranks import job, processes


def compiled(function):
    return tf.function(function, jit_compile=True)


def compare_with_eager_ops():
    odd = hvd.add_process_set([0, 2])

    def results(x):
        found = [hvd.allreduce(x, op=op, name='a "name" \\') for op in hvd.Reduction]
        found += [
            hvd.broadcast(tf.transpose(x), 1),
            hvd.allgather(x),
            hvd.alltoall(x),
            hvd.reducescatter(x[:4]),
        ]
        hvd.barrier()
        return found + ([hvd.allgather(x, process_set=odd)] if odd.included() else [])

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            found = results(x)
            loss = sum(tf.reduce_sum(tf.square(it)) * (hvd.rank() + 1) for it in found)
        others = [tf.cast(x, it) for it in ("int8", "uint64", "bfloat16", "float16", "complex64")] + [
            x[:0],
            x[0, 0],
        ]
        others = hvd.grouped_allreduce(others, op=hvd.Sum)
        in_control_flow = tf.cond(tf.size(x) > 0, lambda: hvd.allreduce(x), lambda: x)
        return [*found, tape.gradient(loss, x), *others, in_control_flow, hvd.rank_op(), hvd.size_op()]

    x = tf.constant(np.random.default_rng(hvd.rank()).integers(0, 4, (6, 2)), tf.float32)
    expected, before, run = step(x), received()["shm"], compiled(step)
    for _ in range(3):
        for found, right in zip(run(x), expected, strict=True):
            assert found.dtype == right.dtype
            np.testing.assert_allclose(*(tf.cast(it, "complex128") for it in (found, right)), rtol=1e-6)
    return received()["shm"] > before


def test_ops_and_their_gradients_are_those_without_xla(three):
    assert three(compare_with_eager_ops) == [True] * 3


def reduce_many():
    step = compiled(lambda x: [hvd.allreduce(x * it, op=hvd.Sum) for it in range(24)])
    return {tuple(int(it[0]) for it in step(tf.ones([5000], "int32"))) for _ in range(30)}


def test_independent_calls_keep_one_order(three):
    assert three(reduce_many) == [{tuple(range(0, 72, 3))}] * 3


def misuse():
    x, slices = tf.ones([3]), tf.IndexedSlices(tf.ones([1, 1]), tf.zeros([1], "int32"), tf.constant([2, 1]))
    calls = [
        lambda: hvd.allreduce(tf.ones([2 + (hvd.rank() == 1)]), name="w"),
        lambda: hvd.allgather(tf.ones([1 + (hvd.rank() == 1)])),
        lambda: hvd.alltoall(x, [1, 1, 1]),
        lambda: hvd.allreduce(slices),
        hvd.join,
    ]
    errors = [error_of(compiled(call)) for call in calls]
    errors.append(error_of(compiled(lambda x: hvd.allreduce(tf.boolean_mask(x, x > 0))), x))
    return errors, float(compiled(hvd.allreduce)(x)[0])


def test_a_mismatch_and_what_cannot_be_compiled_are_named(three):
    expected = [
        ("FailedPreconditionError", "float32[3] on rank 1"),
        ("InvalidArgumentError", "every rank must give the same number of rows"),
        ("ValueError", "alltoall with splits"),
        ("ValueError", "IndexedSlices"),
        ("ValueError", "tfwire's join"),
        ("InvalidArgumentError", "shape depends on data"),
    ]
    for errors, afterwards in three(misuse):
        assert afterwards == 1
        for (kind, message), (right_kind, part) in zip(errors, expected, strict=True):
            assert kind == right_kind and part in message, message


def reduce_until_one_dies():
    step = compiled(hvd.allreduce)
    step(tf.ones([4]))
    if hvd.rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return error_of(step, tf.ones([4]))


def test_a_lost_rank_is_named():
    with processes(2) as tasks, job(tasks):
        for task in tasks:
            task.start(reduce_until_one_dies)
        kind, message = tasks[0].result()
    assert kind == "UnavailableError" and "lost rank 1" in message


def gather_under_auto_clustering():
    tf.config.optimizer.set_jit("autoclustering")
    step = tf.function(lambda x: tf.tanh(hvd.allgather(tf.tanh(x * 2) + 1) * 2) + 1)
    return {len(step(tf.ones([hvd.rank() + 1]))) for _ in range(4)}


def test_auto_clustering_leaves_the_ops_alone():
    flags = "--tf_xla_cpu_global_jit --tf_xla_min_cluster_size=1"
    with processes(2, TF_XLA_FLAGS=flags) as tasks, job(tasks) as run:
        assert run(gather_under_auto_clustering) == [{3}] * 2
