"""tfwire.Group on GPU memory, and `tfwire check`, between processes that have the stand-in GPU and NCCL."""

import ctypes
import functools
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpus
import manual
import tfwire
from gpus import on_all
from tfwire import _dlpack, _group
from tfwire._check import cuda


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with gpus.job(gpus.variables(tmp_path_factory.mktemp("gpu")), 3) as tasks:
        yield tasks


@functools.cache
def place():
    group = tfwire.Group()
    return group, cuda.Gpu(group.rank)


def on_gpu(values, dtype="float32"):
    return cuda.Array(place()[1], np.array(values, dtype))


def total(group=None, **options):
    x = on_gpu([place()[0].rank + 1])
    return (group or place()[0]).all_reduce(x, x, **options).numpy().tolist()


class Exported:
    """A GPU's array that speaks only DLPack, as one of PyTorch's or CuPy's would."""

    def __init__(self, array):
        self.array, self.streams = array, []
        self.shape = (ctypes.c_int64 * len(array.shape))(*array.shape)
        self.tensor = _dlpack._Tensor(array.address, 2, 0, len(array.shape), 2, 32, 1, self.shape)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        return make(("PyCapsule_New", ctypes.pythonapi))(ctypes.addressof(self.tensor), b"dltensor", None)


def reduce_behind_a_busy_stream():
    (group, gpu), stream = place(), ctypes.c_void_p()
    value, x = on_gpu([group.rank + 1]), Exported(on_gpu([0]))
    gpu.call("cuStreamCreate", ctypes.byref(stream), 1)
    gpus.count("hold", 1)
    addresses = [ctypes.c_uint64(it.address) for it in (x.array, value)]
    gpu.call("cuMemcpyAsync", *addresses, ctypes.c_size_t(4), stream)
    threading.Timer(0.1 * group.rank, gpus.count, ("hold", -1)).start()
    assert group.all_reduce(x, x, stream=stream.value) is x and x.streams == [stream.value] * 2
    stats = tfwire.stats()["collectives"]
    return x.array.numpy().tolist(), stats["gpu_path"], stats["gpu_path_detail"], stats["device_bytes_staged"]


def test_a_dlpack_array_is_reduced_after_the_work_on_its_stream(ranks):
    assert on_all(ranks, reduce_behind_a_busy_stream) == [([6], "nccl", "NCCL 2.30.7", 0)] * 3
    assert ranks[0].output().count("collectives on GPUs use NCCL 2.30.7") == 1


def with_a_mistake_at_rank_1():
    group, x, messages = place()[0], on_gpu([[1, 2], [3, 4]]), []
    interface = x.__cuda_array_interface__

    def like(**changes):
        return type("Array", (), {"__cuda_array_interface__": interface | changes})()

    for wrong in [
        {"out": None},
        {"out": np.zeros((2, 2), "float32")},
        {"out": on_gpu([1, 2, 3, 4])},
        {"out": like(typestr="<i4")},
        {"out": like(data=(x.address, True))},
        {"x": like(strides=(4, 8))},
        {"x": like(data=(4096, False))},
        {"x": like(stream=1), "out": like(stream=2)},
        {"stream": "default"},
        {"x": np.zeros(1), "out": None, "stream": 0},
    ]:
        with pytest.raises(tfwire.Error) as caught:
            group.all_reduce(**{"x": x, "out": x} | (wrong if group.rank == 1 else {}))
        messages.append(str(caught.value))
    assert x.numpy().tolist() == [[1, 2], [3, 4]] and total() == [6]
    return messages


def test_a_wrong_argument_fails_at_every_rank_and_the_group_goes_on(ranks):
    first, own, _ = on_all(ranks, with_a_mistake_at_rank_1)
    messages = ["both must be", "both must be", "has the shape (4,)", "out is of int32", "read-only"]
    messages += [
        "contiguous",
        "no allocation on a GPU",
        "different streams",
        "number of a CUDA",
        "not on one",
    ]
    assert [it for it, message in zip(own, messages, strict=True) if message not in it] == []
    assert all("a call with a wrong argument on rank 1" in it for it in first)


def reduce_in_overlapping_groups():
    whole = place()[0]
    groups = [whole] + [_group.subset(it) for it in ([0, 1], [1, 2], [0, 2]) if whole.rank in it]
    arrays = [[on_gpu([whole.rank + 1]) for _ in range(20)] for _ in groups]
    whole.barrier()
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda group, own: [group.all_reduce(x, x) for x in own], groups, arrays))
    return [{x.numpy()[0] for x in own} for own in arrays], tfwire.stats()["collectives"][
        "device_bytes_staged"
    ]


def test_two_groups_never_have_kernels_on_one_gpu_at_once(ranks):
    """The stand-in would abort the process."""
    found = on_all(ranks, reduce_in_overlapping_groups)
    assert found == [([{6}, {3}, {4}], 0), ([{6}, {3}, {5}], 0), ([{6}, {5}, {4}], 0)]


def die_in_a_kernel():
    gpus.die_in_the_next_kernel(place()[0].rank, victim=2)
    with pytest.raises(tfwire.Error) as caught:
        total(name="gradient")
    return str(caught.value), caught.value.lost_ranks, gpus.count("communicators")


def test_a_rank_that_dies_in_nccl_is_named(tmp_path):
    with gpus.job(gpus.variables(tmp_path), 3) as tasks:
        assert on_all(tasks, total) == [[6]] * 3
        tasks[2].start(die_in_a_kernel)
        for message, lost, communicators in on_all(tasks[:2], die_in_a_kernel):
            assert message.startswith('allreduce (sum) "gradient" failed: ') and "rank 2" in message
            assert (lost, communicators) == ((2,), 0)


def go_on_without_rank_1():
    group = place()[0]
    gpus.die_in_the_next_kernel(group.rank, victim=1)
    with pytest.raises(tfwire.Error, match="rank 1"):
        total()
    group.reform(1)
    result, stats = total(), tfwire.stats()["collectives"]
    return group.size, result, gpus.count("communicators"), stats["device_bytes_direct"]


def test_an_elastic_job_goes_on_over_nccl_after_a_lost_rank(tmp_path):
    with gpus.job(gpus.variables(tmp_path), 4) as tasks:
        assert on_all(tasks, total) == [[10]] * 4
        tasks[1].start(go_on_without_rank_1)
        assert on_all([tasks[0], *tasks[2:]], go_on_without_rank_1) == [(3, [6], 1, 8)] * 3


def command(*arguments, **variables):
    line = [sys.executable, "-m", "tfwire", *arguments]
    return subprocess.run(line, env=os.environ | variables, capture_output=True, text=True)


def rows(finished):
    return {(it["part"], it["check"]): (it["result"], it["detail"]) for it in json.loads(finished.stdout)}


def test_check_passes_on_every_gpu_path(tmp_path):
    variables = gpus.variables(tmp_path)
    finished = command("check", "-n", "3", "--transports", "shm", "--no-tensorflow", "--json", **variables)
    found = rows(finished)
    assert finished.returncode == 0 and {result for result, _ in found.values()} == {"ok"}, finished.stderr
    for allocator in cuda.ALLOCATORS:
        assert found["shm", f"GPU to GPU, {allocator}"] == ("ok", "direct")
    assert found["shm", "host to GPU"] == found["GPU, staged", "all_reduce"] == ("ok", "staged")
    assert [detail for (part, _), (_, detail) in found.items() if part == "GPU, nccl"][1:] == ["by NCCL"] * 5


@pytest.mark.slow
def test_check_fails_on_a_wrong_byte_and_on_a_hang(tmp_path):
    variables = gpus.variables(tmp_path, "NCCL is wrong after its start")
    finished = command("check", "--transports", "tcp", "--no-tensorflow", "--json", **variables)
    assert finished.returncode == 1 and rows(finished)["GPU, staged", "all_to_all"] == ("ok", "staged")
    assert rows(finished)["GPU, nccl", "all_reduce"] == (
        "FAILED",
        "rank 0: 1 bytes of float32[1, 3] are wrong, from byte 11 on",
    )
    variables["STAND_IN"] = "NCCL hangs"
    finished = command("check", "--transports", "tcp", "--no-tensorflow", "--timeout", "15", **variables)
    assert finished.returncode == 1 and "| FAILED | it took more than 15 s |" in finished.stdout


@pytest.mark.slow
def test_check_on_this_machine():
    (script,) = manual.blocks("troubleshooting.md", "Checking a machine")
    finished = subprocess.run(script, shell=True, capture_output=True, text=True)
    table = [[cell.strip() for cell in line.split("|")[1:4]] for line in finished.stdout.splitlines()]
    assert finished.returncode == 0, finished.stdout + finished.stderr
    for part in ("shm", "tcp", "ucx", "mpi", "zmq"):
        assert [part, "host to host", "ok"] in table and [part, "collectives", "ok"] in table
    assert ["TensorFlow", "XLA", "ok"] in table


def test_info_says_how_collectives_move_gpu_memory(tmp_path):
    variables = gpus.variables(tmp_path)
    assert f"by NCCL 2.30.7, if every rank can: {tmp_path}/lib" in command("info", **variables).stdout
    staged = command("info", **variables, TFWIRE_GPU_COLLECTIVES="staged").stdout
    assert "staged through the host: TFWIRE_GPU_COLLECTIVES is staged" in staged


def test_check_refuses_to_pass_on_nothing_and_names_a_bad_setting():
    assert "at least two ranks" in command("check", "-n", "1").stderr
    assert command("check", "--transports", "verbs", "--no-tensorflow").returncode == 1
    options = ("--transports", "mpi,tcp", "--no-tensorflow", "--json", "--timeout", "9999999999")
    found = rows(command("check", *options, "-x", "TFWIRE_GPU_DIRECT=maybe"))
    assert all("TFWIRE_GPU_DIRECT=maybe" in found[part, "the job"][1] for part in ("mpi", "tcp"))
