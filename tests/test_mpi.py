"""grpc+mpi under mpirun: beside mpi4py, with tensorflow/networking's variables, and at exit."""

import os
import select
import threading

import pytest
import tensorflow as tf

from clusters import across, cluster, on_all, received, serve, session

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
