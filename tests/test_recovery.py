"""Jobs that lose a task, or wait for one, and go on as they do on gRPC."""

import os
import select
import signal
import subprocess
import sys
import threading
import time

import pytest
import tensorflow as tf

import forks
from clusters import PROTOCOLS, across, cluster, error_of, on_all, received, resolver, serve, session
from tfwire import _tasks

RUN = [sys.executable, "-m", "tfwire", "run"]
SIZE = 100_000


def survivable(*quick):
    """The protocols that outlive a task, of which all but `quick` are slow checks."""
    others = {"grpc+wire", "grpc+tcp", "grpc+zmq", "grpc+ucx"}.difference(quick)
    return [*quick, *(pytest.param(it, marks=pytest.mark.slow) for it in sorted(others))]


def pull_from_the_server():
    with session() as s:
        return s.run(across(lambda: tf.range(SIZE)))[-1]


@pytest.mark.slow
def test_a_server_that_starts_late_is_waited_for_with_a_line():
    with cluster("grpc+wire", {"TF_CPP_MIN_LOG_LEVEL": "0"}, worker=1, ps=1) as (worker, ps):
        worker.start(pull_from_the_server)
        while "still waiting for response from worker: /job:ps" not in worker.output():
            time.sleep(0.1)
        ps.call(serve)
        assert (worker.result(), worker.call(received)) == (SIZE - 1, {"shm": 4 * SIZE})


class Chief:
    """What the chief keeps from call to call."""

    @classmethod
    def start(cls):
        strategy = tf.distribute.ParameterServerStrategy(resolver())
        cls.coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        with strategy.scope():
            cls.table = tf.Variable(tf.range(SIZE))
        cls.step = tf.function(lambda factor: tf.reduce_max(cls.table * factor))

    @classmethod
    def run_steps(cls, count, victim=None):
        """Schedules them all, and kills the victim once the first is done."""
        results = [cls.coordinator.schedule(cls.step, args=(tf.constant(it),)) for it in range(count)]
        if victim:
            results[0].fetch()
            os.kill(victim, signal.SIGKILL)
        cls.coordinator.join()
        return cls.coordinator.fetch(results[-1]) == (count - 1) * (SIZE - 1)


@pytest.mark.parametrize("protocol", survivable("grpc+wire"))
def test_parameter_server_strategy_survives_a_worker_and_reports_a_lost_server(protocol):
    spec = _tasks.local_cluster(chief=1, worker=1, ps=1)
    roles = [_tasks.tf_config(spec, job, 0, protocol) for job in ("chief", "ps", "worker", "worker")]
    with forks.launch(roles) as (chief, ps, first_life, second_life):
        on_all([ps, first_life], serve)
        chief.call(Chief.start)
        assert chief.call(Chief.run_steps, 3)

        ended = os.pidfd_open(first_life.pid)
        chief.start(Chief.run_steps, 300, first_life.pid)
        select.select([ended], [], [])
        os.close(ended)
        second_life.call(serve)
        assert chief.result()
        carried = second_life.call(received)
        assert list(carried) == [PROTOCOLS[protocol]] and carried[PROTOCOLS[protocol]] >= 4 * SIZE

        kind, message = chief.call(error_of, Chief.run_steps, 300, ps.pid)
        assert kind in {"UnavailableError", "PSUnavailableError"} and "/job:ps/replica:0/task:0" in message


def reduce_until_it_fails(victim):
    strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver())
    step = tf.function(lambda: strategy.reduce("sum", strategy.run(lambda: tf.ones([SIZE])), axis=None))
    assert step()[-1] == 2
    if os.getpid() == victim:
        threading.Timer(0.5, os.kill, [victim, signal.SIGSTOP]).start()
    while True:
        step()


@pytest.mark.slow
def test_tensorflows_own_detector_is_not_waited_out():
    with cluster("grpc+wire", {"TFWIRE_PEER_TIMEOUT": "1h"}, worker=2) as (survivor, victim):
        victim.start(reduce_until_it_fails, victim.pid)
        _, message = survivor.call(error_of, reduce_until_it_fails, victim.pid)
        assert "/job:worker/replica:0/task:1" in message and list(survivor.call(received)) == ["shm"]


TRAINING = """
import hashlib, os, signal, sys, threading, pathlib
import tensorflow as tf, tfwire

folder, deadly_step = pathlib.Path(sys.argv[1]), int(sys.argv[2])
strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank = strategy.cluster_resolver.task_id
weights, steps = tf.Variable(tf.zeros([300, 300])), tf.Variable(0)
checkpoint = tf.train.Checkpoint(weights=weights, steps=steps)
manager = tf.train.CheckpointManager(checkpoint, folder / "checkpoints", max_to_keep=2)
checkpoint.restore(manager.latest_checkpoint)
print("from step", int(steps))

def die_once():
    if rank == 1 and int(steps) == deadly_step and not (folder / "died").exists():
        (folder / "died").touch()
        os.kill(os.getpid(), signal.SIGKILL)

def gradient():
    context = tf.distribute.get_replica_context()
    x = tf.random.stateless_normal([8, 300], [steps, context.replica_id_in_sync_group])
    error = context.all_reduce("sum", tf.tanh(x @ weights) - x)
    # Between two collectives of one step.
    with tf.control_dependencies([error]):
        death = tf.py_function(die_once, [], [])
    with tf.control_dependencies([death]):
        return context.all_reduce("mean", tf.transpose(tf.identity(x)) @ error)

step = tf.function(lambda: strategy.run(gradient))
while steps < 12:
    weights.assign_sub(0.01 * step())
    if steps.assign_add(1) % 4 == 0 and rank == 0:
        manager.save()
carriers = [name for name, it in tfwire.stats().items() if it["bytes_received"]]
print("weights", hashlib.sha256(weights.numpy()).hexdigest(), *carriers)
"""


@pytest.mark.parametrize("protocol", survivable("grpc+wire"))
def test_a_job_that_is_killed_in_mid_step_ends_with_the_weights_of_one_that_is_not(protocol, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    options = [
        "-n",
        "2",
        "--max-restarts",
        "1",
        "--grace",
        "1",
        "--transport",
        protocol.removeprefix("grpc+"),
    ]
    outputs = []
    for deadly_step in ("-1", "6"):
        (tmp_path / deadly_step).mkdir()
        command = [*RUN, *options, tmp_path / "train.py", tmp_path / deadly_step, deadly_step]
        job = subprocess.run(command, capture_output=True, text=True)
        assert job.returncode == 0, job.stderr
        outputs.append([line.partition("] ")[2] for line in job.stdout.splitlines() if "UCX" not in line])
    (weights,) = set(outputs[0]) - {"from step 0"}
    assert weights.endswith(f" {PROTOCOLS[protocol]}")
    assert outputs[1] == ["from step 0"] * 2 + ["from step 4"] * 2 + [weights] * 2


def test_a_task_with_another_secret_gets_no_tensor_by_any_way():
    secrets = [{"TFWIRE_SECRET": it} for it in ("ours", "theirs")]
    with cluster("grpc+wire", secrets, worker=1, ps=1) as (worker, ps):
        on_all([worker, ps], serve)
        kind, message = worker.call(error_of, pull_from_the_server)
        assert (kind, worker.call(received)) == ("UnauthenticatedError", {})
        assert "/job:ps/replica:0/task:0" in message and "TFWIRE_SECRET" in message
        assert "refused a connection" in ps.output()


HEALTH_OF = "/job:worker/replica:0/task:1"


def start_collectives():
    """Without a strategy, whose coordination service would refuse a task that returns."""
    from tensorflow.python.eager import context

    task, eager = resolver(), context.context()
    eager.configure_collective_ops(collective_leader="/job:worker/replica:0/task:0")
    definition = tf.train.ServerDef(
        cluster=task.cluster_spec().as_cluster_def(),
        default_session_config=eager.config,
        job_name="worker",
        task_index=task.task_id,
        protocol=task.rpc_layer,
    )
    eager.enable_collective_ops(definition)
    context.ensure_initialized()


def reduce_once():
    group = {"group_size": 2, "group_key": 1, "instance_key": 1, "ordering_token": []}
    total = tf.raw_ops.CollectiveReduceV2(input=tf.ones(1000), merge_op="Add", final_op="Id", **group)
    return float(total[0]), list(received())


def check_health():
    from tensorflow.python.eager import context

    try:
        context.context().check_collective_ops_peer_health(HEALTH_OF, timeout_in_ms=10_000)
    except tf.errors.OpError as error:
        return type(error).__name__
    return "healthy"


def test_the_health_check_tells_a_worker_that_has_restarted():
    spec = _tasks.local_cluster(worker=2)
    roles = [_tasks.tf_config(spec, "worker", index, "grpc+wire") for index in (0, 1, 1)]
    with forks.launch(roles) as (chief, first_life, second_life):
        on_all([chief, first_life], start_collectives)
        assert on_all([chief, first_life], reduce_once) == [(2, ["shm"])] * 2
        assert chief.call(check_health) == "healthy"
        os.kill(first_life.pid, signal.SIGKILL)
        while chief.call(check_health) == "healthy":
            time.sleep(0.1)
        second_life.call(start_collectives)
        while (health := chief.call(check_health)) == "UnavailableError":
            time.sleep(0.1)
        assert health == "FailedPreconditionError"
