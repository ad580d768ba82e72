"""Mismatches, stalls, interrupts and lost ranks."""

import os
import signal
import threading

import numpy as np
import pytest
import tensorflow as tf

import tfwire.collectives as hvd
from clusters import error_of, on_all
from ops.values import assert_equal
from ranks import job, processes


def disagree():
    is_odd = hvd.rank() == 1

    @tf.function
    def step(x):
        return [hvd.allreduce(tf.ones(1 << 16) * index) for index in range(8)], hvd.allreduce(x, name="w")

    def gradient_of_another_variable():
        variables = [tf.Variable(1.0), tf.Variable(1.0)]
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = variables[is_odd] * 2
        tape.gradient(loss, variables)

    errors = []
    for call in [
        lambda: hvd.allreduce(tf.ones([2, 3 + is_odd])),
        lambda: hvd.allreduce(tf.ones([2], "float64" if is_odd else "float32"), name="w"),
        lambda: (hvd.allgather if is_odd else hvd.allreduce)([1]),
        lambda: hvd.broadcast(1, int(is_odd)),
        lambda: hvd.allreduce(1, name="b" if is_odd else "a"),
        lambda: hvd.grouped_allreduce([1] * (2 + is_odd)),
        gradient_of_another_variable,
        lambda: step(tf.ones([2 + is_odd])),
    ]:
        errors.append(error_of(call))
        assert int(hvd.allreduce(1, op=hvd.Sum)) == 3
    assert_equal(step(tf.ones([2]))[0][7], np.full(1 << 16, 7, "float32"))
    return errors


def test_ranks_that_disagree_all_see_how_and_go_on(three):
    differences = [
        "float32[2, 3] on rank 0 and rank 2; allreduce (average) of float32[2, 4] on rank 1",
        '"w": allreduce (average) of float32[2] on rank 0 and rank 2; allreduce (average) of float64[2]',
        "allgather of int32[1] on rank 1",
        "broadcast from rank 0 on rank 0 and rank 2; broadcast from rank 1 on rank 1",
        '"a" on rank 0 and rank 2; "b" on rank 1',
        '"(unnamed) [3 of 3]" on rank 1',
        '"Variable" only on rank 0 and rank 2; "Variable #2" only on rank 1',
        "float32[3] on rank 1",
    ]
    for errors in three(disagree):
        for (kind, message), difference in zip(errors, differences, strict=True):
            assert kind == "FailedPreconditionError" and difference in message, message


def misuse():
    hvd.shutdown()
    return error_of(hvd.rank), error_of(hvd.allreduce, 1), hvd.is_initialized()


def test_a_missing_init_says_what_to_do(tasks):
    with job(tasks[:1]) as run:
        ((rank, op, is_initialized),) = run(misuse)
    assert not is_initialized
    assert (rank[0], op[0]) == ("ValueError", "FailedPreconditionError") and "call init()" in op[1]


def sum_of_ones(name):
    return int(hvd.allreduce(1, op=hvd.Sum, name=name))


def test_a_stall_names_the_tensor_and_the_missing_ranks(tasks):
    with job(tasks[:3]):
        tasks[1].start(sum_of_ones, "late")
        while '"late" has waited' not in tasks[1].output():
            tasks[0].call(os.getpid)
        assert " s for rank 0 and rank 2" in tasks[1].output()
        assert [*on_all([tasks[0], tasks[2]], sum_of_ones, "late"), tasks[1].result()] == [3] * 3


def press_ctrl_c(is_graph):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    reduce = tf.function(hvd.allreduce).get_concrete_function(tf.ones(1)) if is_graph else hvd.allreduce
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        reduce(tf.ones(1))


@pytest.mark.parametrize("is_graph", [False, True])
def test_ctrl_c_ends_a_wait_and_the_group_goes_on(tasks, is_graph):
    with job(tasks[:2]) as run:
        tasks[1].call(press_ctrl_c, is_graph)
        assert run(sum_of_ones, None) == [2, 2]


def wait_in_different_sets():
    both = hvd.add_process_set([0, 1])
    error = error_of(lambda: hvd.barrier(both if hvd.rank() else hvd.global_process_set, name="step"))
    return error, int(hvd.allreduce(1, op=hvd.Sum, process_set=both))


def test_a_deadlock_across_process_sets_is_reported(tasks):
    with job(tasks[:2]) as run:
        for (kind, message), total in run(wait_in_different_sets):
            assert kind == "FailedPreconditionError" and '"step"' in message and total == 2, message


def reduce_until_it_fails(victim, number):
    if hvd.rank() == victim:
        threading.Timer(0.3, os.kill, [os.getpid(), number]).start()

    def reduce():
        while True:
            assert_equal(hvd.allreduce(tf.ones(1 << 20), name="w"), np.ones(1 << 20, "float32"))

    return error_of(reduce)


@pytest.mark.parametrize(
    ("victim", "number"), [(0, signal.SIGKILL), (2, signal.SIGKILL), (1, signal.SIGSTOP)]
)
def test_a_dead_or_frozen_rank_fails_the_others_by_name(victim, number):
    with processes(3, TFWIRE_PEER_TIMEOUT="4s") as tasks, job(tasks):
        for task in tasks:
            task.start(reduce_until_it_fails, victim, number)
        survivors = tasks[:victim] + tasks[victim + 1 :]
        for kind, message in (task.result() for task in survivors):
            assert kind == "UnavailableError" and f'"w" failed: lost rank {victim}: ' in message, message
        with job(survivors) as run:
            assert run(sum_of_ones, "again") == [2, 2]
