"""Remote eager ops and functions."""

import numpy as np
import pytest
import tensorflow as tf

import tfwire
from clusters import PROTOCOLS, cluster, on_all, received, resolver, serve

FIRST, SECOND = "/job:worker/replica:0/task:0", "/job:worker/replica:0/task:1"
COUNT = 300_000


def connect(workers):
    task = resolver()
    addresses = task.cluster_spec().job_tasks("worker")[:workers]
    tf.config.experimental_connect_to_cluster(
        tf.train.ClusterSpec({"worker": addresses}), protocol=task.rpc_layer
    )


def run_ops_and_functions():
    with tf.device(FIRST):
        values, words = tf.range(COUNT) * 2, tf.strings.as_string(tf.range(3))
        counter = tf.Variable(values)
    with tf.device(SECOND):
        np.testing.assert_array_equal(values + 1, np.arange(COUNT) * 2 + 1)
        assert tf.strings.join([words, "!"]).numpy().tolist() == [b"0!", b"1!", b"2!"]
        # A handle that is copied between tasks still names the variable.
        handle = tf.identity(counter.handle)
        np.testing.assert_array_equal(tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int32), values)

    @tf.function
    def step():
        with tf.device(SECOND):
            doubled = counter * 2
        return counter.assign(doubled)

    step()
    np.testing.assert_array_equal(step(), np.arange(COUNT) * 8)


@pytest.mark.parametrize("protocol", ["grpc+wire", "grpc+tcp"])
def test_ops_and_functions_in_a_cluster_that_grows(protocol):
    with cluster(protocol, client=1, worker=2) as tasks:
        on_all(tasks[1:], serve)
        tasks[0].call(connect, 1)
        tasks[0].call(connect, 2)
        tasks[0].call(run_ops_and_functions)
        for carried in on_all(tasks, received):
            assert list(carried) == [PROTOCOLS[protocol]] and carried[PROTOCOLS[protocol]] >= 4 * COUNT


def gather_before_and_after_an_update():
    """Gathers on two workers, and then again on servers whose definition has been updated."""
    from tensorflow.python.eager import context

    task, carried = resolver(), []
    definition = tf.train.ServerDef(
        cluster=task.cluster_spec().as_cluster_def(),
        job_name="worker",
        task_index=task.task_id,
        protocol=task.rpc_layer,
    )
    definition.default_session_config.experimental.collective_group_leader = FIRST
    context.ensure_initialized()
    for key in (1, 2):
        context.context().enable_collective_ops(definition)
        with tf.device(f"/job:worker/task:{task.task_id}/cpu:0"):
            mine = tf.fill([COUNT], task.task_id)
            both = tf.raw_ops.CollectiveGatherV2(
                input=mine, group_size=2, group_key=key, instance_key=key, ordering_token=[]
            )
        np.testing.assert_array_equal(both, np.repeat([0, 1], COUNT))
        carried.append(tfwire.stats()["tcp"]["bytes_received"])
        yield carried[-1]


def next_gather(steps=gather_before_and_after_an_update()):  # noqa: B008 (one generator for each task)
    return next(steps)


def test_collectives_stay_on_tfwire_when_the_server_is_updated():
    with cluster("grpc+tcp", worker=2) as workers:
        for gathers in (1, 2):
            # The rest is what the members tell each other when a group forms.
            assert all(0 <= it - gathers * 4 * COUNT < 2000 for it in on_all(workers, next_gather))
