"""Whole programs on tfwire.collectives, under each launcher."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import forks
import tfwire
from tfwire import _tasks

EXAMPLE = Path(__file__).parents[1] / "examples/keras_fit.py"
RUN = [sys.executable, "-m", "tfwire", "run"]
# The fork is a data loader's. It must not enter MPI, and its exit must not take the rank out of its group.
PROGRAM = """
import os, sys, tfwire, tfwire.collectives as hvd
hvd.init()
if os.fork() == 0:
    refusal = ""
    try:
        tfwire.Subscriber("wire://127.0.0.1:0").close()
    except tfwire.Error as error:
        refusal = str(error)
    hvd.shutdown()
    os._exit(("forked child" in refusal) != (os.environ.get("TFWIRE_TRANSPORTS") == "mpi"))
assert os.wait()[1] == 0
total = int(hvd.allreduce(hvd.rank() + 1, op=hvd.Sum))
carriers = [name for name, it in tfwire.stats().items() if it["bytes_received"]]
sys.stdout.write(f"<{hvd.rank()} {hvd.size()} {hvd.local_size()} {total} {carriers[0]}>")
"""


def output_of(*command, **variables):
    ended = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def assert_two_ranks(output, local_size=2, transport="shm"):
    assert sorted(re.findall("<(.*?)>", output)) == [
        f"{rank} 2 {local_size} 3 {transport}" for rank in (0, 1)
    ]


@pytest.mark.parametrize(
    ("launcher", "transport"),
    [
        (["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-x", "TFWIRE_TRANSPORTS=mpi"], "mpi"),
        (["mpirun.mpich"], "shm"),
    ],
)
def test_under_mpirun(launcher, transport):
    assert_two_ranks(output_of(*launcher, "-n", "2", sys.executable, "-c", PROGRAM), transport=transport)


def test_with_the_variables_of_srun_on_two_hosts():
    step = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2"}
    step |= {"SLURM_STEP_NODELIST": "127.0.0.[1-2]", "TFWIRE_TRANSPORTS": "tcp"}
    rank = f'SLURM_PROCID=$n TFWIRE_HOST_ID=$n {sys.executable} -c "$0"'
    output = output_of("sh", "-c", f"n=1; {rank} & n=0; {rank} && wait $!", PROGRAM, **step)
    assert_two_ranks(output, local_size=1, transport="tcp")


def test_under_tfwire_run_beside_a_strategy():
    strategy = (
        "import tensorflow as tf, tfwire; tfwire.register(); tf.distribute.MultiWorkerMirroredStrategy()"
    )
    assert_two_ranks(output_of(*RUN, "-n", "2", sys.executable, "-c", strategy + PROGRAM))


# Then no signal interrupts the main thread's wait, as when one comes just before that begins.
ON_ANOTHER_THREAD = """
import signal, threading
threading.Thread(target=threading.Event().wait, daemon=True).start()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
"""


def test_ctrl_c_ends_the_wait_for_a_rank_that_does_not_come():
    variables = os.environ | _tasks.tf_config(_tasks.local_cluster(worker=2), "worker", 0, "grpc+wire")
    command, variables["TFWIRE_LOG"] = [sys.executable, "-c", ON_ANOTHER_THREAD + PROGRAM], "debug"
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as rank:
        try:
            assert any("rank 0 listens" in line for line in rank.stderr)
            rank.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in rank.communicate(timeout=30)[1]
        finally:
            rank.kill()


@pytest.mark.parametrize(
    "options", [pytest.param([], marks=pytest.mark.slow), ["--global-clipnorm", "0.5", "--accumulate", "2"]]
)
def test_the_example_on_three_ranks_matches_one_process(options, tmp_path):
    paths = [tmp_path / "three.keras", tmp_path / "one.keras"]
    printed = output_of(*RUN, "-n", "3", EXAMPLE, *options, "--save", paths[0])
    assert float(re.search(r"unseen digits: (.*)%", printed)[1]) > 85
    output_of(sys.executable, EXAMPLE, *options, "--save", paths[1])
    for three, one in zip(*(keras.models.load_model(path).get_weights() for path in paths), strict=True):
        np.testing.assert_allclose(three, one, atol=1e-5)


@pytest.mark.slow
def test_the_example_finishes_with_unequal_numbers_of_batches():
    assert "unseen digits" in output_of(*RUN, "-n", "3", EXAMPLE, "--unequal", "--epochs", "3")


def test_the_exit_code_is_that_of_the_rank_that_failed_first_however_slowly_it_exits():
    program = """
import atexit, sys, time
atexit.register(lambda: hvd.rank() and time.sleep(3))
import tfwire.collectives as hvd
hvd.init()
sys.exit(7) if hvd.rank() else hvd.barrier()
"""
    assert (
        subprocess.run([*RUN, "-n", "2", sys.executable, "-c", program], capture_output=True).returncode == 7
    )


def init_with_few_descriptors(left, is_hard):
    """What `init` and a first collective come to, when rank 0 has only so many descriptors to spare."""
    import tfwire.collectives as hvd

    tfwire.register()
    if json.loads(os.environ["TF_CONFIG"])["task"]["index"] == 0:
        limit = len(list(Path("/proc/self/fd").iterdir())) - 1 + left
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit if is_hard else 4096))
    try:
        hvd.init()
        return int(hvd.allreduce(1, op=hvd.Sum))
    except Exception as error:
        return str(error)


@pytest.mark.parametrize(("left", "is_hard"), [(14, False), (4, True), (20, True), (26, True)])
def test_a_rank_that_is_short_of_descriptors_raises_its_limit_or_names_it(left, is_hard):
    spec = _tasks.local_cluster(worker=6)
    with forks.launch([_tasks.tf_config(spec, "worker", rank, "grpc+wire") for rank in range(6)]) as ranks:
        for rank in ranks:
            rank.start(init_with_few_descriptors, left, is_hard)
        outcome = ranks[0].result()
    if is_hard:
        assert re.search(r"run out of descriptors: its limit is \d+ open files \(ulimit -n\)", outcome)
        assert "lost" not in outcome and "gave up" not in outcome
    else:
        assert outcome == 6
