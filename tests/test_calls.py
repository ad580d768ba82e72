"""The calls of every step go over tfwire, and behave as they do on gRPC."""

import functools
import time

import numpy as np
import pytest
import tensorflow as tf

import tfwire
from clusters import PS, WORKER, across, cluster, error_of, on_all, profiled, resolver, serve, server, session
from freezing import freeze, thaw

BIG = (1 << 31) + 4096
# The two that answer calls, and one that leaves them to gRPC.
CLUSTERS = {"shm": ["grpc+wire"] * 2, "tcp": ["grpc+seastar"] * 2, "grpc": ["grpc+wire", "grpc"]}


def counts(count):
    return {name: it[count] for name, it in tfwire.stats().items() if it[count]}


def growth(tasks, count, function, *arguments):
    """How much a count of the first task grows while it calls a function, by transport."""
    before = tasks[0].call(counts, count)
    tasks[0].call(function, *arguments)
    grown = {name: it - before.get(name, 0) for name, it in tasks[0].call(counts, count).items()}
    return {name: it for name, it in grown.items() if it}


@pytest.fixture(scope="module", params=CLUSTERS)
def sessions(request):
    with cluster(CLUSTERS[request.param], worker=1, ps=1) as tasks:
        on_all(tasks, serve)
        yield request.param, tasks


def feed_and_fetch(steps):
    values = [
        np.float32(3),
        np.zeros((0, 4)),
        np.arange(300_000),
        np.array([b"a", b"", b"\0" * 50_000], object),
    ]
    with session() as s, tf.device(PS):
        feeds = [tf.compat.v1.placeholder(tf.as_dtype(it.dtype)) for it in values]
        fetches = [tf.identity(it) for it in feeds]
        for _ in range(steps):
            for got, value in zip(s.run(fetches, dict(zip(feeds, values, strict=True))), values, strict=True):
                np.testing.assert_array_equal(got, value, strict=True)
        np.testing.assert_array_equal(s.make_callable(fetches[2], [feeds[2]])(values[2]), values[2])


def test_feeds_and_fetches_travel_with_their_calls(sessions):
    transport, tasks = sessions
    # A step's CleanupGraph ends after the step, but before its session.
    assert growth(tasks, "calls", feed_and_fetch, 5) == {transport: 12}
    if transport != "grpc":
        for count in ("bytes_sent", "bytes_received"):
            assert growth(tasks, count, feed_and_fetch, 1) == {transport: 2 * 2_400_000 + 4 + 50_006}


def run_in_parts():
    with session() as s, tf.device(PS):
        first, second = (tf.compat.v1.placeholder(tf.int32) for _ in range(2))
        doubled = first * 2
        total = doubled + second
        handle = s.partial_run_setup([doubled, total], [first, second])
        return s.partial_run(handle, doubled, {first: 4}), s.partial_run(handle, total, {second: 1})


def trace_a_step():
    options = tf.compat.v1.RunOptions(trace_level="FULL_TRACE", output_partition_graphs=True)
    with session() as s:
        metadata = tf.compat.v1.RunMetadata()
        s.run(across(lambda: tf.range(3)), options=options, run_metadata=metadata)
    graphs = {node.device for graph in metadata.partition_graphs for node in graph.node}
    return graphs & {it.device for it in metadata.step_stats.dev_stats if it.node_stats}


def fail_a_step():
    with session() as s, tf.device(PS):
        return error_of(s.run, tf.debugging.check_numerics(tf.constant(np.nan), "no number").op)


def outlast_a_deadline():
    with session() as s, tf.device(PS):
        queue = tf.queue.FIFOQueue(1, tf.int32, [])
        take = queue.dequeue()
        error = error_of(functools.partial(s.run, take, options=tf.compat.v1.RunOptions(timeout_in_ms=1000)))
        # The step has been cancelled at the server too, or it would take this element.
        time.sleep(2)
        s.run(queue.enqueue(7))
        return error[0], s.run(queue.size())


def test_partial_runs_traces_errors_and_deadlines(sessions):
    _, (worker, _) = sessions
    assert worker.call(run_in_parts) == (8, 9)
    assert worker.call(trace_a_step) == {f"{task}/device:CPU:0" for task in (PS, WORKER)}
    kind, message = worker.call(fail_a_step)
    assert kind == "InvalidArgumentError" and f"From {PS}:\nno number" in message
    assert worker.call(outlast_a_deadline) == ("DeadlineExceededError", 1)


def profile_a_step(folder):
    with session() as s:
        step = across(lambda: tf.range(1000))
        return profiled(folder, lambda: s.run(step))


def test_the_profiler_and_the_statistics_name_peer_size_and_transport(sessions, tmp_path):
    from prometheus_client.parser import text_string_to_metric_families

    transport, (worker, _) = sessions
    events = [it for it in worker.call(profile_a_step, tmp_path) if it["event"].startswith("tfwire")]
    stats = worker.call(tfwire.stats)[transport]
    assert stats["peers"][PS]["bytes_received"] == stats["bytes_received"] >= 4000
    times = stats["call_seconds"]
    assert times["count"] == stats["calls"] and 0 < times["p50"] <= times["p90"] <= times["p99"] < 600

    families = text_string_to_metric_families(worker.call(tfwire.prometheus))
    samples = {(it.name, *sorted(it.labels.values())): it.value for each in families for it in each.samples}
    assert samples["tfwire_bytes_received_total", PS, transport] == stats["bytes_received"]
    assert samples["tfwire_call_seconds", "0.99", transport] == times["p99"]
    if transport != "grpc":
        seen = {(it["event"], it.get("method"), it["peer"], it["bytes"], it["transport"]) for it in events}
        assert {
            ("tfwire fetch", None, PS, 4000, transport),
            ("tfwire call", "RunGraph", PS, 0, transport),
        } <= seen


def connect():
    task = resolver()
    spec = tf.train.ClusterSpec({"ps": task.cluster_spec().job_tasks("ps")})
    tf.config.experimental_connect_to_cluster(spec, job_name="worker", protocol=task.rpc_layer)


@pytest.fixture(scope="module", params=CLUSTERS)
def eager(request):
    with cluster(CLUSTERS[request.param], worker=1, ps=1) as tasks:
        tasks[1].call(serve)
        tasks[0].call(connect)
        yield request.param, tasks


def keep_the_order():
    from tensorflow.python.eager import context, executor

    with tf.device(PS):
        number = tf.Variable(0, dtype=tf.int64)
    expected = 0
    with context.executor_scope(executor.new_executor(enable_async=True)):
        for step in range(150):
            # The large ones would be overtaken.
            addend = tf.constant(np.full(2_000_000 if step % 50 == 0 else 1, step))
            with tf.device(PS):
                number.assign((number * 31 + addend[0]) % 1_000_003, read_value=False)
            expected = (expected * 31 + step) % 1_000_003
        context.async_wait()
    assert int(number) == expected


def test_streamed_ops_keep_their_order(eager):
    transport, tasks = eager
    calls = growth(tasks, "calls", keep_the_order)
    assert list(calls) == [transport] and calls[transport] > 600


def send_an_initial_value():
    with tf.device(PS):
        assert int(tf.reduce_sum(tf.Variable(np.arange(100_000)))) == 4_999_950_000


def fail_and_go_on():
    from tensorflow.python.eager import context

    def divide():
        with tf.device(PS):
            return (tf.constant(1) // tf.constant(0)).numpy()

    error = error_of(divide)
    context.async_clear_error()
    with tf.device(PS):
        return *error, (tf.constant(6) // 3).numpy()


def cancel_a_function():
    import threading

    from tensorflow.python.eager import cancellation

    with tf.device(PS):
        queue = tf.queue.FIFOQueue(1, tf.int32, [])

    @tf.function
    def take():
        with tf.device(PS):
            element = queue.dequeue()
        with tf.device(WORKER):
            return element + 1

    manager = cancellation.CancellationManager()
    threading.Timer(2, manager.start_cancel).start()
    kind, _ = error_of(manager.get_cancelable_function(take.get_concrete_function()))
    time.sleep(2)
    with tf.device(PS):
        queue.enqueue(7)
        return kind, int(queue.size())


def test_eager_values_errors_and_cancellation(eager):
    transport, tasks = eager
    sent = growth(tasks, "bytes_sent", send_an_initial_value)
    assert transport == "grpc" or sent == {transport: 800_000}
    kind, message, later = tasks[0].call(fail_and_go_on)
    assert (kind, later) == ("InvalidArgumentError", 2) and "division by zero" in message
    # gRPC's eager service never hears of a cancellation, so there the dequeue goes on and takes the element.
    assert tasks[0].call(cancel_a_function) == ("CancelledError", 0 if transport == "grpc" else 1)


def feed_and_fetch_past_the_limit():
    value = np.resize(np.arange(251, dtype="uint8"), BIG)
    with session() as s, tf.device(PS):
        feed = tf.compat.v1.placeholder(tf.uint8)
        assert np.array_equal(s.run(tf.identity(feed), {feed: value}), value)


def initialize_past_the_limit():
    value = tf.pad(tf.ones([5], tf.uint8), [[BIG - 5, 0]])
    with tf.device(PS):
        assert tf.Variable(value)[-7:].numpy().tolist() == [0, 0, 1, 1, 1, 1, 1]


@pytest.mark.slow
def test_tensors_inside_calls_pass_2_gb():
    with cluster("grpc+wire", worker=1, ps=1) as tasks:
        on_all(tasks, serve)
        assert growth(tasks, "bytes_received", feed_and_fetch_past_the_limit) == {"shm": BIG}
    with cluster("grpc+wire", worker=1, ps=1) as tasks:
        tasks[1].call(serve)
        tasks[0].call(connect)
        assert growth(tasks, "bytes_sent", initialize_past_the_limit) == {"shm": BIG}


def step_on_a_frozen_server(victim):
    """The errors of a step that is known, of the same after the loss, and of one that is new."""
    errors = []
    for is_new in (False, True):
        with session(server().target) as s, tf.device(PS):
            known, new = tf.identity(tf.range(3)), tf.identity(tf.range(4))
            s.run(known)
            freeze(victim)
            errors += [error_of(s.run, it) for it in ([new] if is_new else [known, known])]
            thaw(victim)
            assert s.run(known).tolist() == [0, 1, 2]
    return errors


def op_on_a_frozen_server(victim):
    def run():
        with tf.device(PS):
            return tf.range(3).numpy()

    run()
    freeze(victim)
    error = error_of(run)
    thaw(victim)
    return [error]


def test_no_call_waits_for_ever_on_a_frozen_task():
    with cluster("grpc+wire", {"TFWIRE_PEER_TIMEOUT": "4s"}, worker=1, client=1, ps=1) as tasks:
        worker, client, ps = tasks
        on_all(tasks, serve)
        client.call(connect)
        errors = client.call(op_on_a_frozen_server, ps.pid) + worker.call(step_on_a_frozen_server, ps.pid)
    for kind, message in errors:
        assert kind == "UnavailableError" and PS in message and "TFWIRE_PEER_TIMEOUT" in message, message
