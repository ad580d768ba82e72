"""tfwire.Group: collectives on NumPy and DLPack arrays, in processes that never import TensorFlow."""

import contextlib
import functools
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import tfwire
from tfwire import _tasks

DTYPES = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
DTYPES += ["float16", "float32", "float64", ml_dtypes.bfloat16]
UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum, "product": np.multiply}


@functools.cache
def group():
    return tfwire.Group()


def on_all(tasks, function, *arguments):
    for task in tasks:
        task.start(function, *arguments)
    return _tasks.results(tasks)


def rank_of_task():
    return group().rank


@contextlib.contextmanager
def job(size, transport="wire", hosts=None, **settings):
    spec = _tasks.local_cluster(worker=size)
    variables = [_tasks.tf_config(spec, "worker", it, f"grpc+{transport}") | settings for it in range(size)]
    for own, host in zip(variables, hosts or (), strict=False):
        own["TFWIRE_HOST_ID"] = host
    with _tasks.launch(variables) as tasks:
        assert on_all(tasks, rank_of_task) == list(range(size))
        yield tasks


@pytest.fixture(scope="module")
def three():
    with job(3) as tasks:
        yield functools.partial(on_all, tasks)


def of_all(shape, dtype="float32"):
    """Small whole numbers, so that every order of reduction is exact."""
    return [np.random.default_rng(it).integers(0, 3, shape).astype(dtype) for it in range(group().size)]


def assert_equal(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


def error_of(function, *arguments, **options):
    with pytest.raises(tfwire.Error) as caught:
        function(*arguments, **options)
    return str(caught.value)


def match_numpy():
    ranks, rank, size = group(), group().rank, group().size
    for dtype in DTYPES:
        for shape in [(), (0, 3), (17, 5), (70_001,)]:
            arrays = of_all(shape, dtype)
            for op, ufunc in UFUNCS.items():
                expected, own = functools.reduce(ufunc, arrays), np.array(arrays[rank])
                assert_equal(ranks.all_reduce(own, op=op), expected)
                assert ranks.all_reduce(own, own, op) is own
                assert_equal(own, expected)
    for rows in [3, 300_003]:
        arrays = of_all((rows, 2))
        unequal = [it[: rows * (index % 3) // 2] for index, it in enumerate(arrays)]
        shares = [np.array_split(it, size) for it in arrays]
        cases = [
            (functools.partial(ranks.all_reduce, arrays[rank], op="average"), sum(arrays) / size),
            (functools.partial(ranks.broadcast, arrays[rank], root=size - 1), arrays[-1]),
            (functools.partial(ranks.all_gather, unequal[rank]), np.concatenate(unequal)),
            (functools.partial(ranks.reduce_scatter, arrays[rank]), sum(it[rank] for it in shares)),
            (
                functools.partial(ranks.all_to_all, arrays[rank], splits=list(map(len, shares[rank]))),
                np.concatenate([it[rank] for it in shares]),
            ),
        ]
        for call, expected in cases:
            assert_equal(call(), expected)
            out = np.empty_like(expected)
            assert call(out=out) is out
            assert_equal(out, expected)
    ranks.barrier()
    assert "tensorflow" not in sys.modules
    return sorted(name for name, it in tfwire.stats().items() if it["bytes_received"])


@pytest.mark.parametrize(
    ("size", "transport", "hosts", "carriers"),
    [
        (1, "wire", None, []),
        (2, "wire", None, ["shm"]),
        (8, "wire", None, ["shm"]),
        (3, "tcp", "abc", ["tcp"]),
        (4, "wire", "aabb", ["shm"]),
        (4, "tcp", "aabb", ["tcp"]),
    ],
)
def test_results_match_numpy(size, transport, hosts, carriers):
    with job(size, transport, hosts) as tasks:
        assert on_all(tasks, match_numpy) == [carriers] * size


class Foreign:
    """An array of another library, which has only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def use_any_layout():
    ranks, arrays = group(), of_all((6, 4))
    own, total = arrays[ranks.rank], sum(arrays)
    assert_equal(ranks.all_reduce(own.T), total.T)
    assert_equal(ranks.all_reduce(own.astype(">f4")), total)
    assert_equal(ranks.all_reduce(own.tolist()), total.astype("float64"))
    assert_equal(ranks.all_reduce(Foreign(own[::2])), total[::2])
    unaligned = np.zeros(own.nbytes + 1, "uint8")[1:].view("float32").reshape(own.shape)
    for out in [np.zeros((4, 6), "float32").T, np.zeros((6, 4), ">f4"), unaligned]:
        assert ranks.all_reduce(own, out) is out
        np.testing.assert_array_equal(out, total)
    for out in [np.zeros((6, 4), "float32"), np.zeros((6, 8), "float32")[:, ::2]]:
        ranks.all_reduce(Foreign(own), Foreign(out))
        assert_equal(out, total)

    overlapping = np.concatenate([own, own[:1]])
    assert_equal(ranks.all_reduce(overlapping[:-1], overlapping[1:]), total)
    dealt = own.copy()
    assert_equal(ranks.all_to_all(dealt, dealt), np.concatenate([it[2 * ranks.rank :][:2] for it in arrays]))
    return float(ranks.all_reduce(1.5))


def test_arrays_may_have_any_layout_and_come_by_dlpack(three):
    assert three(use_any_layout) == [4.5] * 3


def misuse():
    ranks, x = group(), np.ones(3, "float32")
    for message, found in [
        ("no reduction", error_of(ranks.all_reduce, x, x, "mean")),
        ("op must be", error_of(ranks.all_reduce, x, x, sum)),
        ("out is of int32", error_of(ranks.all_reduce, x, np.ones(3, "int32"))),
        ("shape (1, 3)", error_of(ranks.all_reduce, x, np.ones((1, 3), "float32"))),
        ("read-only", error_of(ranks.all_reduce, x, np.broadcast_to(x, 3))),
        ("its type is list", error_of(ranks.all_reduce, x, [0, 0, 0])),
        ("do not carry object", error_of(ranks.all_reduce, None)),
        ("do not carry str", error_of(ranks.all_gather, ["text"])),
        ("cannot take x", error_of(ranks.all_gather, [[1], [1, 2]])),
        ("name must be", error_of(ranks.barrier, name=1)),
        ("root is wrong", error_of(ranks.broadcast, x, root=0.5)),
        ("its root is 3", error_of(ranks.broadcast, x, root=3)),
        ("splits", error_of(ranks.all_to_all, x, splits=[1, 1, 2])),
        ("splits is empty", error_of(ranks.all_to_all, x, splits=[])),
        ("the output given has 12", error_of(ranks.all_gather, x, x.copy())),
        ("float32[2] on rank 1", error_of(ranks.all_reduce, *[x[: 3 - ranks.rank % 2]] * 2)),
    ]:
        assert message in found, found
    assert_equal(x, np.ones(3, "float32"))
    return ranks.all_reduce(x, x).tolist()


def test_what_is_wrong_is_named_and_the_group_goes_on(three):
    assert three(misuse) == [[3, 3, 3]] * 3


def err_at_one_rank():
    ranks, x = group(), np.ones(3, "float32")
    wrong = [{"out": np.ones(3, "int32")}, {"out": x, "op": "mean"}, {"x": ["text"]}, {"x": [[1], [1, 2]]}]
    for step, options in enumerate(wrong):
        for name in (None, "loss \udc80"):
            message = error_of(ranks.all_reduce, **{"x": x} | (options if ranks.rank == 1 else {}), name=name)
            assert ("a call with a wrong argument on rank 1" in message) == (ranks.rank != 1), message
            assert ranks.all_reduce(step, name=name) == 3 * step


def test_a_call_that_one_rank_refuses_fails_at_all_and_shifts_no_other(three):
    three(err_at_one_rank)


def reduce_on_threads():
    def count(number):
        return {int(group().all_reduce(number, name=f"thread {number}")) for _ in range(200)}

    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(count, range(4)))


def test_threads_wait_side_by_side_and_are_matched_by_name(three):
    assert three(reduce_on_threads) == [[{0}, {3}, {6}, {9}]] * 3


def get_signals():
    handled, x = [], np.ones(1 << 20, "float32")
    signal.signal(signal.SIGTERM, lambda number, _: handled.append(number))
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start()
    threading.Timer(0.6, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        group().all_reduce(x, x)
    return handled, float(x.max())


def count_ranks():
    return int(group().all_reduce(1))


def test_handlers_run_during_a_wait_and_ctrl_c_ends_it():
    with job(2) as tasks:
        for task in tasks:
            assert task.call(get_signals) == ([signal.SIGTERM], 1)
            assert on_all(tasks, count_ranks) == [2, 2]


def spin_until_it_fails(victim):
    if group().rank == victim:
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGKILL]).start()

    def count():
        x, total = np.ones(1, "int32"), np.ones(1, "int32")
        while True:
            assert group().all_reduce(x, total)[0] == 3

    return error_of(count)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_dies_while_the_others_spin_is_named(victim):
    with job(3, TFWIRE_SPIN="100ms") as tasks:
        for task in tasks:
            task.start(spin_until_it_fails, victim)
        for task in tasks[:victim] + tasks[victim + 1 :]:
            assert f"lost rank {victim}" in task.result()


def switches_at_rest():
    count_ranks()
    time.sleep(0.5)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    time.sleep(1)
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before


def test_an_idle_group_wakes_only_for_heartbeats(three):
    assert max(three(switches_at_rest)) < 15


def use_in_a_child():
    ranks = group()
    if (child := os.fork()) == 0:
        os._exit("forked process" not in error_of(ranks.barrier))
    return os.waitpid(child, 0)[1], count_ranks()


def test_a_forked_child_is_refused_and_harms_nothing(three):
    assert three(use_in_a_child) == [(0, 3)] * 3


MANY = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
import numpy as np, tfwire
group = tfwire.Group()
for length in [1, 1024, 1 << 18]:
    for _ in range(3):
        assert (group.all_reduce(np.full(length, group.rank, "int32")) == 255 * 128).all()
print("agreed")
"""


@pytest.mark.slow
def test_256_ranks_fit_into_the_usual_limit_of_descriptors(tmp_path):
    (tmp_path / "many.py").write_text(MANY)
    command = [sys.executable, "-m", "tfwire", "run", "-n", "256", tmp_path / "many.py"]
    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert done.stdout.count("agreed") == 256, done.stderr[-3000:]
