"""Deadlines cost no thread, and a cancelled function has ended before its caller goes on."""

import threading
from pathlib import Path

import pytest
import tensorflow as tf
from tensorflow.python.eager import cancellation, context

import forks
import tfwire
from clusters import PS, WORKER, cluster, error_of, on_all, resolver, serve


def threads_left_by(step):
    """How many threads 300 steps add, once the first few have started TensorFlow's pools."""
    counts = []
    for steps in (20, 300):
        for _ in range(steps):
            step()
        counts.append(len(list(Path("/proc/self/task").iterdir())))
    return counts[1] - counts[0]


def call_with_deadlines():
    context.context().operation_timeout_in_ms = 600_000
    spec = tf.train.ClusterSpec({"ps": resolver().cluster_spec().job_tasks("ps")})
    tf.config.experimental_connect_to_cluster(spec, job_name="worker", protocol="grpc+wire")

    @tf.function
    def double(x):
        with tf.device(PS):
            x *= 2
        with tf.device(WORKER):
            return x + 1

    with tf.device(WORKER):
        return threads_left_by(lambda: double(tf.constant(1.0)).numpy()), tfwire.stats()["shm"]["calls"]


def test_calls_with_a_deadline_leave_no_thread_behind():
    with cluster("grpc+wire", worker=1, ps=1) as (worker, ps):
        ps.call(serve)
        threads, calls = worker.call(call_with_deadlines)
    assert threads < 30 and calls >= 320


def reduce_with_timeouts():
    strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver())
    options = tf.distribute.experimental.CommunicationOptions(timeout_seconds=600)
    step = tf.function(lambda: tf.distribute.get_replica_context().all_reduce("sum", tf.ones(1), options))
    return threads_left_by(lambda: strategy.run(step).numpy()), tfwire.stats()["shm"]["tensors_received"]


def test_collectives_with_a_timeout_leave_no_thread_behind():
    with cluster("grpc+wire", worker=2) as workers:
        for threads, tensors in on_all(workers, reduce_with_timeouts):
            assert threads < 30 and tensors >= 320


def cancel_and_drop_everything(is_nested):
    """The servers are in this process, so a use of freed memory in one of them ends it."""
    tfwire.register()
    for _ in range(3):
        servers = [tf.distribute.Server({"alone": ["localhost:0"]}, protocol="grpc+wire") for _ in range(2)]
        spec = tf.train.ClusterSpec({"worker": [it.target.partition("://")[2] for it in servers]})
        tf.config.experimental_connect_to_cluster(spec, protocol="grpc+wire")
        for _ in range(4):
            with tf.device("/job:worker/task:0"):
                queue = tf.queue.FIFOQueue(1, tf.int32)
            manager = cancellation.CancellationManager()
            take = manager.get_cancelable_function(tf.function(queue.dequeue).get_concrete_function())
            threading.Timer(0.15, manager.start_cancel).start()
            with tf.device(f"/job:worker/task:{int(is_nested)}"):
                assert error_of(take)[0] == "CancelledError"
            del queue, take
        context._reset_context()
    return tfwire.stats()["shm"]["calls"]


@pytest.mark.parametrize("is_nested", [False, True], ids=["direct", "through another task"])
def test_a_queue_and_a_context_may_go_right_after_a_cancel(is_nested):
    # Only calls outside a stream can be cancelled. glibc overwrites what is freed.
    variables = {"TF_ENABLE_EAGER_CLIENT_STREAMING_ENQUEUE": "False", "MALLOC_PERTURB_": "165"}
    with forks.launch([variables]) as (task,):
        assert task.call(cancel_and_drop_everything, is_nested) > 0
