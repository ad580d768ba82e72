"""The ops of tfwire.collectives: their results, their gradients and their errors."""

import functools
import os
import pickle
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tfwire
import tfwire.collectives as hvd
from clusters import error_of, on_all, received
from ranks import job, processes

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
NUMPY = {hvd.Sum: np.add, hvd.Min: np.minimum, hvd.Max: np.maximum, hvd.Product: np.multiply}


@pytest.fixture(scope="module")
def tasks():
    with processes(8, TFWIRE_DEADLOCK_TIMEOUT="4s", TFWIRE_STALL_WARNING="1s") as started:
        yield started


@pytest.fixture
def three(tasks):
    with job(tasks[:3]) as run:
        yield run


def values_of(rank, shape, dtype="float32"):
    """Small whole numbers, so that every order of reduction is exact."""
    values = np.random.default_rng(rank).integers(0 if dtype[0] == "u" else -2, 3, shape)
    return values.astype(tf.as_dtype(dtype).as_numpy_dtype)


def of_all(shape, dtype="float32"):
    return [values_of(rank, shape, dtype) for rank in range(hvd.size())]


def assert_equal(found, expected):
    np.testing.assert_array_equal(tf.convert_to_tensor(found).numpy(), expected, strict=True)


def match_numpy():
    rank, size = hvd.rank(), hvd.size()
    for dtype in INTEGERS + FLOATS:
        for shape in [(), (0, 3), (17, 5), (70_001,)]:
            all_values = of_all(shape, dtype)
            for op, ufunc in NUMPY.items():
                assert_equal(hvd.allreduce(all_values[rank], op=op), functools.reduce(ufunc, all_values))
            total = functools.reduce(np.add, all_values)
            assert_equal(hvd.allreduce(all_values[rank]), (total.astype(float) / size).astype(total.dtype))
    for dtype, rows in [("bool", 3), ("complex64", 10), ("float32", 100_003)]:
        all_values = of_all((rows, 2), dtype)
        assert_equal(hvd.broadcast(all_values[rank], size - 1), all_values[-1])
        unequal = [it[: rows * (index % 3) // 2] for index, it in enumerate(all_values)]
        assert_equal(hvd.allgather(unequal[rank]), np.concatenate(unequal))
        shares = [np.array_split(it, size) for it in all_values]
        dealt, counts = hvd.alltoall(all_values[rank], [len(it) for it in shares[rank]])
        assert_equal(dealt, np.concatenate([it[rank] for it in shares]))
        assert counts.numpy().tolist() == [len(it[rank]) for it in shares]
        if dtype != "bool":
            assert_equal(hvd.reducescatter(all_values[rank], op=hvd.Sum), sum(it[rank] for it in shares))
    assert_equal(hvd.alltoall(tf.fill([size], rank)), np.arange(size, dtype="int32"))
    tiny = np.float32([1e-42])
    assert_equal(hvd.allreduce(tiny, op=hvd.Sum), tiny * size)
    hvd.barrier()
    return rank, size, hvd.local_rank(), hvd.local_size(), hvd.cross_size(), list(received())


@pytest.mark.parametrize("size", range(1, 9))
def test_results_match_numpy(tasks, size):
    with job(tasks[:size]) as run:
        carriers = ["shm"] if size > 1 else []
        assert run(match_numpy) == [(rank, size, rank, size, 1, carriers) for rank in range(size)]


def bytes_of_a_large_sum(transport):
    before = received().get(transport, 0)
    assert_equal(hvd.allreduce(values_of(hvd.rank(), 1 << 20), op=hvd.Sum), sum(of_all(1 << 20)))
    return received()[transport] - before


@pytest.mark.parametrize("transport", ["tcp", "zmq", "ucx"])
def test_the_rpc_layer_names_the_transport(tasks, transport):
    with job(tasks[-2:], f"grpc+{transport}") as run:
        assert min(run(bytes_of_a_large_sum, transport)) >= 4 << 20


def use_the_options():
    rank, x = hvd.rank(), np.float32(1 + 2**-12)
    assert_equal(hvd.allreduce(x, compression=hvd.Compression.fp16), np.float32(1))
    assert_equal(hvd.allreduce(x, average=False), 3 * x)
    assert_equal(hvd.allreduce(2.0, op=hvd.Sum, prescale_factor=0.5, postscale_factor=10), np.float32(30))
    slices = tf.IndexedSlices(tf.fill([rank, 2], 3.0), tf.range(rank), tf.constant([4, 2]))
    for reduce in (hvd.allreduce, tf.function(hvd.allreduce)):
        assert_equal(tf.convert_to_tensor(reduce(slices)), np.float32([[2, 2], [1, 1], [0, 0], [0, 0]]))
    mixed = hvd.grouped_allreduce([tf.Variable(rank), slices, [1.5]], op=hvd.Sum)
    assert (int(mixed[0]), mixed[1].indices.numpy().tolist(), float(mixed[2][0])) == (3, [0, 0, 1], 4.5)
    assert hvd.grouped_allreduce([]) == []

    variables = [tf.Variable(rank), tf.keras.Variable([float(rank)]), tf.Variable(rank == 1)]
    tf.function(lambda: hvd.broadcast_variables(variables, 1))()
    assert [np.asarray(it).tolist() for it in variables] == [1, [1.0], True]
    assert hvd.broadcast_object({"from": rank}, root_rank=2) == {"from": 2}
    assert hvd.allgather_object("x" * rank) == ["", "x", "xx"]
    with pytest.raises(pickle.PicklingError, match="rank 1 cannot pickle"):
        hvd.allgather_object(threading.Lock() if rank == 1 else None)

    assert "has not been added" in error_of(hvd.barrier, hvd.ProcessSet([0, 2]))[1]
    odd = hvd.add_process_set([2, 0])
    assert (odd.size(), odd.rank(), odd.included()) == (2, [0, -1, 1][rank], rank != 1)
    if odd.included():
        assert hvd.allgather([rank], process_set=odd).numpy().tolist() == [0, 2]
        assert int(hvd.broadcast(rank, 2, process_set=odd)) == 2
        assert float(hvd.allreduce(float(rank), process_set=odd)) == 1
    else:
        assert "rank 1 is not in the subset [0, 2]" in error_of(lambda: hvd.barrier(odd))[1]

    averages = [float(hvd.allreduce(3.0)) for _ in range(rank)]
    return averages, int(hvd.join())


def test_horovods_options_objects_subsets_and_join(three):
    assert three(use_the_options) == [([], 2), ([2.0], 2), ([2.0, 1.0], 2)]


def issue_in_another_order():
    names = np.random.default_rng(hvd.rank()).permutation(40).tolist()

    @tf.function
    def step(x):
        totals = {name: hvd.allreduce(x * name, op=hvd.Sum, name=f"x{name}") for name in names}
        # Its result is of use to one rank only, and must not be pruned at the others.
        unused = hvd.allgather([x], name="unused")
        return [totals[name] for name in range(40)], unused if hvd.rank() == 0 else None

    inner = tf.function(lambda x: hvd.allreduce(x, op=hvd.Sum))

    @tf.function
    def nested(x):
        if hvd.rank() == 0:
            tf.cond(x > 0, lambda: tf.print(end=""), tf.no_op)
        for _ in tf.range(3):
            x = inner(x) + hvd.allreduce(x, op=hvd.Max)
        return tf.cond(x > 0, lambda: hvd.allreduce(x, op=hvd.Sum), lambda: x, name="last")

    for _ in range(20):
        assert_equal(step(tf.constant(1))[0], 3 * np.arange(40, dtype="int32"))
    return int(nested(tf.constant(1)))


def test_ops_in_functions_match_by_name_in_any_order(three):
    assert three(issue_in_another_order) == [4**3 * 3] * 3


def race():
    def late(x, is_late):
        return tf.numpy_function(lambda x: (time.sleep(0.3 * is_late), x)[1], [x], x.dtype, stateful=False)

    inner = tf.function(lambda x: hvd.allreduce(late(x, hvd.rank() == 0), op=hvd.Sum, name="total"))

    @tf.function
    def one_name_twice(x):
        return hvd.allreduce(late(x, hvd.rank() != 0), op=hvd.Sum, name="total"), inner(100 * x)

    @tf.function
    def step(x, is_last):
        total = hvd.allreduce(late(x, hvd.rank() == 1), op=hvd.Sum)
        tf.cond(is_last, hvd.join, lambda: 0)
        return total

    steps = [1] if hvd.rank() else [1, 10]
    totals = [int(it) for it in one_name_twice(tf.constant(1))]
    return totals + [int(step(tf.constant(x), tf.constant(x == steps[-1]))) for x in steps]


def test_neither_a_nested_name_nor_a_join_overtakes(three):
    assert three(race) == [[3, 300, 3, 10], [3, 300, 3], [3, 300, 3]]


def compare_gradients(is_graph):
    """Each op's gradient, beside that of the sum of all ranks' losses, computed in one process."""
    rank, size = hvd.rank(), hvd.size()
    reducers = {hvd.Sum: tf.reduce_sum, hvd.Average: tf.reduce_mean, hvd.Min: tf.reduce_min}
    reducers |= {hvd.Max: tf.reduce_max, hvd.Product: tf.reduce_prod}
    cases = [
        (
            lambda x: hvd.allgather(x[: rank + 1]),
            lambda xs, _: tf.concat([xs[r][: r + 1] for r in range(size)], 0),
        ),
        (lambda x: hvd.broadcast(x, 1), lambda xs, _: xs[1]),
        (
            lambda x: hvd.alltoall(x, [1, 2, 3])[0],
            lambda xs, r: tf.concat([tf.split(x, [1, 2, 3])[r] for x in xs], 0),
        ),
    ]
    for op, reduce in reducers.items():
        cases.append((lambda x, op=op: hvd.allreduce(x, op=op, name="x"), lambda xs, _, f=reduce: f(xs, 0)))
        cases.append(
            (lambda x, op=op: hvd.reducescatter(x, op=op), lambda xs, r, f=reduce: f(xs, 0)[2 * r :][:2])
        )

    def loss(y, rank):
        return tf.reduce_sum(y * tf.reshape(tf.range(tf.size(y), dtype=y.dtype) + rank + 1, tf.shape(y)))

    def gradient(loss_of, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = loss_of(x)
        return tape.gradient(total, x)

    xs = [tf.constant(it) for it in of_all((6, 5))]
    for ours, whole in cases:
        found = (tf.function(gradient) if is_graph else gradient)(
            lambda x, f=ours: loss(f(x), rank), xs[rank]
        )
        expected = gradient(lambda xs, f=whole: sum(loss(f(xs, r), r) for r in range(size)), xs)[rank]
        np.testing.assert_allclose(found, tf.zeros_like(found) if expected is None else expected, rtol=1e-6)
    return len(cases)


@pytest.mark.parametrize("is_graph", [False, True])
def test_gradients_are_those_of_the_sum_of_all_losses(three, is_graph):
    assert three(compare_gradients, is_graph) == [13] * 3


def disagree():
    is_odd = hvd.rank() == 1

    @tf.function
    def step(x):
        return [hvd.allreduce(tf.ones(1 << 16) * index) for index in range(8)], hvd.allreduce(x, name="w")

    def gradient_of_another_variable():
        variables = [tf.Variable(1.0), tf.Variable(1.0)]
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = variables[is_odd] * 2
        tape.gradient(loss, variables)

    errors = []
    for call in [
        lambda: hvd.allreduce(tf.ones([2, 3 + is_odd])),
        lambda: hvd.allreduce(tf.ones([2], "float64" if is_odd else "float32"), name="w"),
        lambda: (hvd.allgather if is_odd else hvd.allreduce)([1]),
        lambda: hvd.broadcast(1, int(is_odd)),
        lambda: hvd.allreduce(1, name="b" if is_odd else "a"),
        lambda: hvd.grouped_allreduce([1] * (2 + is_odd)),
        gradient_of_another_variable,
        lambda: step(tf.ones([2 + is_odd])),
    ]:
        errors.append(error_of(call))
        assert int(hvd.allreduce(1, op=hvd.Sum)) == 3
    assert_equal(step(tf.ones([2]))[0][7], np.full(1 << 16, 7, "float32"))
    return errors


def test_ranks_that_disagree_all_see_how_and_go_on(three):
    differences = [
        "float32[2, 3] on rank 0 and rank 2; allreduce (average) of float32[2, 4] on rank 1",
        '"w": allreduce (average) of float32[2] on rank 0 and rank 2; allreduce (average) of float64[2]',
        "allgather of int32[1] on rank 1",
        "broadcast from rank 0 on rank 0 and rank 2; broadcast from rank 1 on rank 1",
        '"a" on rank 0 and rank 2; "b" on rank 1',
        '"(unnamed) [3 of 3]" on rank 1',
        '"Variable" only on rank 0 and rank 2; "Variable #2" only on rank 1',
        "float32[3] on rank 1",
    ]
    for errors in three(disagree):
        for (kind, message), difference in zip(errors, differences, strict=True):
            assert kind == "FailedPreconditionError" and difference in message, message


def misuse():
    hvd.shutdown()
    return error_of(hvd.rank), error_of(hvd.allreduce, 1), hvd.is_initialized()


def test_a_missing_init_says_what_to_do(tasks):
    with job(tasks[:1]) as run:
        ((rank, op, is_initialized),) = run(misuse)
    assert not is_initialized
    assert (rank[0], op[0]) == ("ValueError", "FailedPreconditionError") and "call init()" in op[1]


def sum_of_ones(name):
    return int(hvd.allreduce(1, op=hvd.Sum, name=name))


def test_a_stall_names_the_tensor_and_the_missing_ranks(tasks):
    with job(tasks[:3]):
        tasks[1].start(sum_of_ones, "late")
        while '"late" has waited' not in tasks[1].output():
            tasks[0].call(os.getpid)
        assert " s for rank 0 and rank 2" in tasks[1].output()
        assert [*on_all([tasks[0], tasks[2]], sum_of_ones, "late"), tasks[1].result()] == [3] * 3


def resident_bytes():
    """Without shared memory: the arena's rings have a fixed size, but are touched only as they are used."""
    resident, shared = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def growth_by_new_names():
    x = tf.ones([4])
    for _ in range(200):
        hvd.allreduce(x, name="loss")
    before = resident_bytes()
    for step in range(20_000):
        hvd.allreduce(x, name=f"loss.{step}")
    return resident_bytes() - before


def test_names_that_never_come_back_keep_no_memory(three):
    assert max(three(growth_by_new_names)) < 4 << 20


def mix_eager_and_graph():
    def sums():
        pair = [tf.ones([2], "bfloat16"), tf.constant(1 + 2j)]
        return hvd.grouped_allreduce(pair, op=hvd.Sum, name="pair", ignore_name_scope=True)

    first, second = (tf.function(sums) if hvd.rank() else sums)()
    return first.numpy().tolist(), complex(second)


def test_an_eager_op_matches_one_in_a_graph_by_name(three):
    assert three(mix_eager_and_graph) == [([3, 3], 3 + 6j)] * 3


def press_ctrl_c(is_graph):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    reduce = tf.function(hvd.allreduce).get_concrete_function(tf.ones(1)) if is_graph else hvd.allreduce
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        reduce(tf.ones(1))


@pytest.mark.parametrize("is_graph", [False, True])
def test_ctrl_c_ends_a_wait_and_the_group_goes_on(tasks, is_graph):
    with job(tasks[:2]) as run:
        tasks[1].call(press_ctrl_c, is_graph)
        assert run(sum_of_ones, None) == [2, 2]


def wait_in_different_sets():
    both = hvd.add_process_set([0, 1])
    error = error_of(lambda: hvd.barrier(both if hvd.rank() else hvd.global_process_set, name="step"))
    return error, int(hvd.allreduce(1, op=hvd.Sum, process_set=both))


def test_a_deadlock_across_process_sets_is_reported(tasks):
    with job(tasks[:2]) as run:
        for (kind, message), total in run(wait_in_different_sets):
            assert kind == "FailedPreconditionError" and '"step"' in message and total == 2, message


def reduce_until_it_fails(victim, number):
    if hvd.rank() == victim:
        threading.Timer(0.3, os.kill, [os.getpid(), number]).start()

    def reduce():
        while True:
            assert_equal(hvd.allreduce(tf.ones(1 << 20), name="w"), np.ones(1 << 20, "float32"))

    return error_of(reduce)


@pytest.mark.parametrize(
    ("victim", "number"), [(0, signal.SIGKILL), (2, signal.SIGKILL), (1, signal.SIGSTOP)]
)
def test_a_dead_or_frozen_rank_fails_the_others_by_name(victim, number):
    with processes(3, TFWIRE_PEER_TIMEOUT="4s") as tasks, job(tasks):
        for task in tasks:
            task.start(reduce_until_it_fails, victim, number)
        survivors = tasks[:victim] + tasks[victim + 1 :]
        for kind, message in (task.result() for task in survivors):
            assert kind == "UnavailableError" and f'"w" failed: lost rank {victim}: ' in message, message
        with job(survivors) as run:
            assert run(sum_of_ones, "again") == [2, 2]


def reduce_into_a_constant():
    one = tf.constant(1.0)
    message = error_of(tfwire.Group().all_reduce, one, one)[1]
    return message, float(tfwire.Group().all_reduce(one)), float(tf.constant(1.0))


def test_a_group_reads_a_tensor_and_never_writes_one(three):
    assert three(reduce_into_a_constant) == [("out is read-only", 3, 1)] * 3
