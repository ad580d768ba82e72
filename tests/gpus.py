"""The stand-ins for NVIDIA's driver and NCCL, for processes that look for the real ones."""

import ctypes
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

from tfwire import _tasks

ROOT = Path(__file__).parents[1]
NAMES = ("libcuda.so", "libcuda.so.1", "libnccl.so.2")
# TensorFlow makes no device unless it can open all of these.
TENSORFLOWS_NAMES = (*NAMES, "libnvidia-ml.so.1", "libcudart.so.12", "libcublas.so.12", "libcublasLt.so.12")
TENSORFLOWS_NAMES += ("libcufft.so.11", "libcusolver.so.11", "libcusparse.so.12", "libcudnn.so.9")


def variables(folder, *switches, names=NAMES):
    """Those under which a process finds the stand-in by each of `names`. It is linked into `folder`."""
    # Apart from the Rust tests' copy, which is built with other features of its dependencies.
    target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "stand-in"
    build = ["cargo", "build", "-q", "--locked", "-p", "cuda-stand-in", "--target-dir", target]
    subprocess.run(build, cwd=ROOT, check=True)
    for name in names:
        (folder / name).symlink_to(target / "debug/libcuda_stand_in.so")
    return {
        "LD_LIBRARY_PATH": str(folder),
        "TMPDIR": str(folder),
        "STAND_IN": ",".join(["one rank", *switches]),
    }


def count(name, change=0):
    """Adds to one of the stand-in's switches or counts in this process, and returns it."""
    function = ctypes.CDLL("libcuda.so.1").stand_in_count
    function.restype = ctypes.c_int64
    return function(name.encode(), ctypes.c_int64(change))


def job(variables, size):
    """Processes that are the ranks of one job, once they join it."""
    cluster, path = _tasks.local_cluster(worker=size), [str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]
    variables = variables | {"PYTHONPATH": os.pathsep.join(filter(None, path))}
    return _tasks.launch(
        [variables | _tasks.tf_config(cluster, "worker", it, "grpc+wire") for it in range(size)]
    )


def on_all(tasks, function, *arguments):
    for task in tasks:
        task.start(function, *arguments)
    return _tasks.results(tasks)


def die_in_the_next_kernel(rank, victim):
    """The others' kernels are then running, and wait for the victim's."""
    kernels = count("NCCL's kernels")

    def die():
        while count("NCCL's kernels") == kernels:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    if rank == victim:
        count("NCCL hangs", victim + 1)
        threading.Thread(target=die).start()
