"""grpc+mpi under mpirun: beside mpi4py, with tensorflow/networking's variables, and at exit."""

import os
import select
import subprocess
import sys
import threading

import pytest
import tensorflow as tf

from clusters import across, cluster, on_all, received, serve, session
from freezing import freeze
from tfwire import _tasks

LENGTH = 300_000


def pull():
    with session() as s:
        assert s.run(across(lambda: tf.range(LENGTH))).tolist() == list(range(LENGTH))
    return received()


def sum_of_ranks():
    from mpi4py import MPI

    return MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank + 1)


def ask_for_a_tensor_that_never_comes():
    """Leaves the step running, and so its receive pending."""

    def wait():
        with session() as s:
            s.run(across(lambda: tf.compat.v1.FIFOQueue(1, tf.int32, shapes=[]).dequeue()))

    threading.Thread(target=wait, daemon=True).start()


@pytest.mark.parametrize("first", [sum_of_ranks, serve], ids=["mpi4py first", "tfwire first"])
def test_mpi4py_shares_the_job_and_every_rank_exits_with_a_receive_pending(first):
    # The worker is rank 0 and the server rank 1, against the order of their names.
    with cluster("grpc+mpi", worker=1, ps=1) as tasks:
        on_all(tasks, first)
        on_all(tasks, serve)
        tasks[0].call(ask_for_a_tensor_that_never_comes)
        assert tasks[0].call(pull) == {"mpi": 4 * LENGTH}
        assert on_all(tasks, sum_of_ranks) == [3, 3]

        exits = [os.pidfd_open(task.pid) for task in tasks]
        for task in tasks:
            task.dismiss()
        for each in exits:
            assert select.select([each], [], [], 60)[0], "a rank hangs at its exit"
            os.close(each)
        output = tasks[0].output()
        assert "signal" not in output.lower() and "abort" not in output.lower(), output


@pytest.mark.parametrize(("variable", "carrier"), [("MPI_DISABLED", "grpc"), ("MPI_OPTIMAL_PATH", "mpi")])
def test_mpi_takes_the_variables_of_tensorflow_networking(variable, carrier):
    with cluster("grpc+mpi", {variable: "1"}, worker=1, ps=1) as tasks:
        on_all(tasks, serve)
        assert tasks[0].call(pull) == {carrier: 4 * LENGTH}


def test_a_launcher_that_hangs_is_killed_and_its_ranks_end():
    with _tasks.launch([{}], mpirun=True) as (task,):
        launcher = task.call(os.getppid)
        exits = [os.pidfd_open(launcher), os.pidfd_open(task.pid)]
        freeze(launcher)
    for each in exits:
        assert select.select([each], [], [], 60)[0]
        os.close(each)


@pytest.mark.slow
def test_a_check_ends_although_its_launcher_hangs(tmp_path):
    (tmp_path / "mpirun").write_text("#!/bin/sh\ntrap '' TERM\necho stuck\nexec sleep 120")
    (tmp_path / "mpirun").chmod(0o755)
    command = [sys.executable, "-m", "tfwire", "check", "--transports=mpi", "--no-tensorflow", "--timeout=1"]
    variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    check = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
    assert check.returncode == 1 and "it took more than 1 s" in check.stdout and "stuck" in check.stderr
