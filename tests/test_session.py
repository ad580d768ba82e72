"""A Session with a parameter server: every kind of tensor, through the rendezvous."""

import functools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import tfwire
from clusters import (
    PROTOCOLS,
    PS,
    WORKER,
    across,
    cluster,
    deny_cross_process_reads,
    on_all,
    resolver,
    serve,
    session,
)

tf1 = tf.compat.v1
READS_DENIED = "grpc+shm, reads denied"
# XLA's CPU device keeps its tensors behind handles, so reading one as host memory gives garbage.
XLA_DEVICES = {"TF_XLA_FLAGS": "--tf_xla_enable_xla_devices"}
PINNED = {"TFWIRE_POOL_CAP": "256MiB"} | XLA_DEVICES
WAYS = [*(it for it in PROTOCOLS if it != "grpc+shm"), READS_DENIED]


@pytest.fixture(scope="module", params=WAYS)
def check(request):
    """Runs a function in the worker, and checks that one transport alone brought what it returns."""
    protocol = request.param.split(",")[0]
    with cluster(protocol, PINNED, worker=1, ps=1) as tasks:
        if request.param == READS_DENIED:
            on_all(tasks, deny_cross_process_reads)
        on_all(tasks, serve)

        def run(function):
            before = tasks[0].call(tfwire.stats)
            least = tasks[0].call(function)
            after = tasks[0].call(tfwire.stats)
            transport = PROTOCOLS[protocol]
            assert [name for name in after if after[name] != before[name]] == [transport]
            assert after[transport]["bytes_received"] - before[transport]["bytes_received"] >= least
            assert request.param != READS_DENIED or after[transport]["bytes_read"] == 0

        yield run


def every_plain_dtype():
    others = {tf.string, tf.variant, tf.resource}
    dtypes = {
        it
        for module in (tf.dtypes, tf.dtypes.experimental)
        for it in vars(module).values()
        if isinstance(it, tf.DType)
    }
    dtypes = sorted(dtypes - others, key=lambda it: it.name)
    assert len(dtypes) >= 24
    total = 0
    for dtype in dtypes:
        for shape in [(), (3, 5), (70_001,)]:
            count, is_narrow = int(np.prod(shape)), dtype.size == 1
            raw = np.random.default_rng(count).integers(
                2 if is_narrow else 256, size=count * dtype.size, dtype="uint8"
            )
            proto = tf.make_tensor_proto(0, shape=shape)
            proto.ClearField("int_val")
            proto.dtype, proto.tensor_content = dtype.as_datatype_enum, raw.tobytes()
            with session() as s:
                pulled = s.run(across(functools.partial(tf.raw_ops.Const, value=proto, dtype=dtype)))
            assert (np.shape(pulled), np.asarray(pulled).tobytes()) == (shape, raw.tobytes()), dtype
            total += raw.size
    return total


def strings():
    values = [
        b"",
        np.array([[b"a\0b", b""], [b"\xff" * 200, "é".encode()]], object),
        [b"x" * 3_000_000, b"y"],
    ]
    with session() as s:
        for value in values:
            np.testing.assert_equal(
                s.run(across(functools.partial(tf.constant, value))), np.array(value, object)
            )
    return 3_000_000


def variants():
    rows = np.arange(60_000, dtype="float32").reshape(3, -1)
    with session() as s:
        listed = across(lambda: tf.raw_ops.TensorListFromTensor(tensor=rows, element_shape=[20_000]))
        optional = across(
            lambda: tf.raw_ops.OptionalFromValue(components=[tf.constant("word"), tf.constant(7)])
        )
        with tf.device(WORKER):
            stacked = tf.raw_ops.TensorListStack(
                input_handle=listed, element_shape=[20_000], element_dtype=tf.float32
            )
            inside = tf.raw_ops.OptionalGetValue(
                optional=optional, output_types=[tf.string, tf.int32], output_shapes=[[], []]
            )
        np.testing.assert_array_equal(s.run(stacked), rows)
        assert s.run(inside) == [b"word", 7]
    return rows.nbytes


def empty_tensors():
    with session() as s:
        for dtype in (tf.float32, tf.string):
            for shape in [(0,), (3, 0, 2), (1 << 40, 0)]:
                arrived = s.run(across(functools.partial(tf.constant, [], dtype, shape)))
                assert (arrived.shape, arrived.dtype) == (shape, dtype.as_numpy_dtype)
    return 0


def dead_tensors():
    with session() as s:
        choice = tf1.placeholder(tf.bool, [])
        with tf.device(PS):
            untaken, taken = tf.raw_ops.Switch(data=tf.range(20_000), pred=choice)
        with tf.device(WORKER):
            merged, branch = tf.raw_ops.Merge(inputs=[untaken + 1, taken + 2])
        for side in (0, 1):
            values, which = s.run([merged, branch], {choice: bool(side)})
            assert (which, values.tolist()) == (side, list(range(1 + side, 20_001 + side)))
    return 160_000


def shapes_that_change_in_many_threads():
    with session() as s:
        shape, start = tf1.placeholder(tf.int32, [None]), tf1.placeholder(tf.int32, [])
        arrived = across(lambda: tf.reshape(tf.range(tf.reduce_prod(shape)) + start, shape))

        def steps(seed):
            random, total = np.random.default_rng(seed), 0
            for _ in range(40):
                dimensions = random.integers(0, 80, size=random.integers(4))
                expected = np.arange(dimensions.prod(), dtype="int32").reshape(dimensions) + seed
                np.testing.assert_array_equal(
                    s.run(arrived, {shape: dimensions, start: seed}), expected, strict=True
                )
                total += expected.nbytes
            return total

        with ThreadPoolExecutor(16) as threads:
            return sum(threads.map(steps, range(16)))


def ten_thousand_receives_in_reverse():
    count, graph = 10_000, tf1.GraphDef()

    def add(name, op, device, *inputs, **attributes):
        graph.node.add(name=name, op=op, device=device, input=inputs, attr=attributes)

    integer = tf1.AttrValue(type=tf.int32.as_datatype_enum)
    add(f"sent{count}", "Placeholder", PS, dtype=integer)
    add("one", "Const", PS, dtype=integer, value=tf1.AttrValue(tensor=tf.make_tensor_proto(1)))
    for index in range(count):
        add(f"sent{index}", "Sub", PS, f"sent{index + 1}", "one", T=integer)
    add(
        "all",
        "Pack",
        WORKER,
        *(f"sent{index}" for index in range(count)),
        T=integer,
        N=tf1.AttrValue(i=count),
    )
    with session() as s:
        with tf.device(PS):
            gate = tf.queue.FIFOQueue(1, tf.int32)
            first, release = gate.dequeue(), gate.enqueue(count)
        (packed,) = tf.graph_util.import_graph_def(graph, {f"sent{count}": first}, ["all:0"])
        # The first run prepares the step, so that in the second every receive waits at the gate.
        for delay in (0, 1):
            opener = threading.Timer(delay, s.run, [release])
            opener.start()
            np.testing.assert_array_equal(s.run(packed), np.arange(count))
            opener.join()
    return 2 * 4 * count


def overwriting_what_arrived():
    with session() as s:
        with tf.device(PS):
            weights = tf.Variable(tf.ones([1 << 20]))
        with tf.device(WORKER):
            negated = tf.reduce_sum(-across(weights.read_value))
        s.run(weights.initializer)
        assert [s.run(negated) for _ in range(3)] == [-(1 << 20)] * 3
    return 12 << 20


def tensors_on_a_device():
    on_device = "/device:XLA_CPU:0"
    with session() as s:
        for count in (0, 3, 300_001):
            values = np.arange(count, dtype="float32")
            for source, target in [
                (PS + on_device, WORKER),
                (PS, WORKER + on_device),
                (PS + on_device, WORKER + on_device),
            ]:
                arrived = across(lambda values=values: tf.constant(values) + 1, source, target)
                with tf.device(target):
                    np.testing.assert_array_equal(s.run(arrived * 2), (values + 1) * 2)
    return 3 * 4 * 300_001


def the_resolvers_master():
    target = resolver().master()
    assert target.startswith("grpc+")
    with session(target) as s:
        assert s.run(across(lambda: tf.range(3))).tolist() == [0, 1, 2]
    return 12


def a_failed_step_and_a_timeout():
    with session() as s:
        with tf.device(PS):
            never = tf.queue.FIFOQueue(1, tf.float32)
        failing = across(lambda: tf.debugging.check_numerics(tf.constant(np.nan), "the first cause"))
        for _ in range(3):
            with pytest.raises(tf.errors.InvalidArgumentError, match="the first cause"):
                s.run(failing)
            with pytest.raises(tf.errors.DeadlineExceededError):
                s.run(across(never.dequeue), options=tf1.RunOptions(timeout_in_ms=200))
        assert s.run(across(lambda: tf.constant(5))) == 5
    return 4


def more_than_4_gib():
    count = (1 << 29) + 1001
    with session() as s:
        arrived = across(lambda: tf.range(count, dtype=tf.int64))
        with tf.device(WORKER):
            total, samples = tf.reduce_sum(arrived), arrived[::-99_991]
        total, samples = s.run([total, samples])
    assert total == count * (count - 1) // 2
    np.testing.assert_array_equal(samples, np.arange(count - 1, -1, -99_991))
    # The step may end a moment before its last tensor is freed.
    deadline = time.monotonic() + 30
    while (pool := tfwire.pool_stats())["tensors"] and time.monotonic() < deadline:
        time.sleep(0.01)
    assert pool["tensors"] == 0 and pool["idle"] + pool["staging"] <= pool["cap"] == 256 << 20
    return count * 8


@pytest.mark.parametrize(
    "case",
    [
        every_plain_dtype,
        strings,
        variants,
        empty_tensors,
        dead_tensors,
        shapes_that_change_in_many_threads,
        ten_thousand_receives_in_reverse,
        overwriting_what_arrived,
        tensors_on_a_device,
        the_resolvers_master,
        a_failed_step_and_a_timeout,
    ],
)
def test_the_rendezvous_carries(check, case):
    check(case)


# Each takes up to half a minute, so all but the first are among the slow checks.
@pytest.mark.parametrize(
    "check",
    [pytest.param(it, marks=() if it == "grpc+wire" else pytest.mark.slow) for it in WAYS],
    indirect=True,
)
def test_the_rendezvous_carries_more_than_4_gib(check):
    check(more_than_4_gib)
