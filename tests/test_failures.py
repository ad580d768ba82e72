"""Lost peers, aborts, and the end of the process."""

import contextlib
import os
import signal
import threading
import time

import pytest
import tensorflow as tf

import forks
from clusters import (
    PROTOCOLS,
    PS,
    WORKER,
    across,
    cluster,
    error_of,
    on_all,
    received,
    resolver,
    serve,
    session,
)
from tfwire import _tasks

# MPI's launcher ends the job when a rank dies.
SURVIVABLE = ["grpc+wire", "grpc+tcp", "grpc+zmq", "grpc+ucx"]


def pull_once():
    with session() as s:
        return s.run(across(lambda: tf.range(100_000)))[-1]


def wait_for_what_is_never_sent(victim, number, afterwards=signal.SIGKILL):
    """Only the worker has a part in the step, so that nothing but its receives can fail it."""
    with session() as s:
        sender = next(it for it in s.list_devices() if it.name == f"{PS}/device:CPU:0")
        with tf.device(WORKER):
            receives = [
                tf.raw_ops.Recv(
                    tensor_type=tf.float32,
                    tensor_name=f"lost{index}",
                    send_device=sender.name,
                    send_device_incarnation=(sender.incarnation + (1 << 63)) % (1 << 64) - (1 << 63),
                    recv_device=f"{WORKER}/device:CPU:0",
                )
                for index in range(20)
            ]
        threading.Timer(1, os.kill, [victim, number]).start()
        found = error_of(s.run, receives)
        with contextlib.suppress(ProcessLookupError):
            os.kill(victim, afterwards)
        return found


@pytest.mark.parametrize("protocol", SURVIVABLE)
def test_a_killed_peer_fails_pending_receives_and_leaves_nothing_behind(protocol):
    before = set(os.listdir("/dev/shm"))  # noqa: PTH208
    with cluster(protocol, worker=1, ps=1) as (worker, ps):
        on_all([worker, ps], serve)
        worker.call(pull_once)
        kind, message = worker.call(wait_for_what_is_never_sent, ps.pid, signal.SIGKILL)
    assert kind == "UnavailableError"
    assert f"from {PS} over {PROTOCOLS[protocol]}: " in message and ";lost" in message
    assert protocol == "grpc+ucx" or set(os.listdir("/dev/shm")) <= before  # noqa: PTH208


@pytest.mark.parametrize("protocol", ["grpc+wire", "grpc+mpi"])
def test_a_frozen_peer_fails_pending_receives(protocol):
    with cluster(protocol, {"TFWIRE_PEER_TIMEOUT": "3s"}, worker=1, ps=1) as (worker, ps):
        on_all([worker, ps], serve)
        worker.call(pull_once)
        kind, message = worker.call(wait_for_what_is_never_sent, ps.pid, signal.SIGSTOP, signal.SIGCONT)
    assert kind == "UnavailableError"
    assert f"from {PS} over {PROTOCOLS[protocol]}: it has given no sign of life" in message


def is_taken_for_a_lost_server(message):
    from tensorflow.python.distribute.coordinator import cluster_coordinator

    error = tf.errors.UnavailableError(None, None, message)
    return cluster_coordinator._is_ps_failure(error), cluster_coordinator._is_worker_failure(error)


def test_a_lost_server_is_recognised_and_its_successor_is_reached():
    spec = _tasks.local_cluster(worker=1, ps=1)
    worker_variables, ps_variables = (_tasks.tf_config(spec, job, 0, "grpc+wire") for job in spec)
    with forks.launch([worker_variables, ps_variables, ps_variables]) as (worker, first_life, second_life):
        on_all([worker, first_life], serve)
        worker.call(pull_once)
        _, message = worker.call(wait_for_what_is_never_sent, first_life.pid, signal.SIGKILL)
        assert worker.call(is_taken_for_a_lost_server, message) == (True, False)
        second_life.call(serve)
        assert worker.call(pull_once) == 99_999
        assert worker.call(received) == {"shm": 800_000}


def gather(key, timeout=0.0):
    task = resolver()
    with tf.device(f"/job:worker/task:{task.task_id}/cpu:0"):
        return tf.raw_ops.CollectiveGatherV2(
            input=tf.ones([100_000]),
            group_size=2,
            group_key=1,
            instance_key=key,
            ordering_token=[],
            timeout_seconds=timeout,
        ).shape[0]


def join_the_group():
    tf.distribute.MultiWorkerMirroredStrategy(resolver())
    return gather(1001)


def gather_alone_until_aborted():
    from tensorflow.python.eager import context

    threading.Timer(1, context.context().abort_collective_ops, [tf.errors.DATA_LOSS, "called off"]).start()
    return error_of(gather, 1001)


def test_a_collective_that_waits_for_its_peer_can_be_aborted():
    with cluster("grpc+wire", worker=2) as workers:
        assert on_all(workers, join_the_group) == [200_000] * 2
        kind, message = workers[0].call(gather_alone_until_aborted)
        assert kind == "DataLossError" and "called off" in message
        assert list(workers[0].call(received)) == ["shm"]


def keep_pulling():
    def pull():
        with session() as s:
            step = across(lambda: tf.zeros([4 << 20])).op
            while True:
                s.run(step)

    threading.Thread(target=pull, daemon=True).start()
    while sum(received().values()) < 100 << 20:
        time.sleep(0.01)


def exit_status(task):
    task.dismiss()
    ended = os.waitid(os.P_PID, task.pid, os.WEXITED | os.WNOWAIT)
    return ended.si_code, ended.si_status


@pytest.mark.parametrize("protocol", SURVIVABLE)
def test_both_sides_exit_cleanly_after_their_work(protocol):
    with cluster(protocol, anew=True, worker=1, ps=1) as tasks:
        on_all(tasks, serve)
        tasks[0].call(pull_once)
        assert [exit_status(task) for task in tasks] == [(os.CLD_EXITED, 0)] * 2, tasks[0].output()


@pytest.mark.parametrize("protocol", ["grpc+wire", "grpc+tcp"])
def test_a_server_exits_cleanly_in_the_midst_of_transfers(protocol):
    with cluster(protocol, anew=True, worker=1, ps=1) as (worker, ps):
        on_all([worker, ps], serve)
        worker.call(keep_pulling)
        assert exit_status(ps) == (os.CLD_EXITED, 0), ps.output()
