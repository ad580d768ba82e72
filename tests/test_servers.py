"""Making servers: protocols, settings, stock peers, and calls in any order."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tensorflow as tf

import forks
import tfwire
from clusters import PS, WORKER, across, cluster, error_of, on_all, received, serve, session
from tfwire import _tasks

LENGTH = 50_000


@pytest.fixture(scope="module")
def task():
    with forks.launch([{}]) as (task,):
        task.call(register_late_and_often)
        yield task


def register_late_and_often():
    assert int(tf.constant(1) + 1) == 2
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: tfwire.register(), range(8)))


def pull_between(ps_protocol, worker_protocol, host="127.0.0.1"):
    """Pulls in both directions between two more servers in this process, and says what carried it."""
    spec = {
        job: [it[0].replace("127.0.0.1", host)] for job, it in _tasks.local_cluster(ps=1, worker=1).items()
    }
    tf.distribute.Server(spec, "ps", protocol=ps_protocol)
    before = tfwire.stats()
    with session(tf.distribute.Server(spec, "worker", protocol=worker_protocol).target) as s:
        there_and_back = across(lambda: across(lambda: tf.range(LENGTH), WORKER, PS))
        assert s.run(there_and_back).tolist() == list(range(LENGTH))
    moved = {
        name: [now[key] - before[name][key] for key in ("bytes_sent", "bytes_received")]
        for name, now in tfwire.stats().items()
    }
    return {
        name: [count // (4 * LENGTH) for count in counts] for name, counts in moved.items() if any(counts)
    }


@pytest.mark.parametrize(
    ("ps", "worker", "sent_and_received"),
    [
        ("grpc+wire", "grpc+wire", {"shm": [2, 2]}),
        ("grpc+shm", "grpc+shm", {"shm": [2, 2]}),
        ("grpc+tcp", "grpc+wire", {"tcp": [2, 2]}),
        ("grpc+seastar", "grpc+tcp", {"tcp": [2, 2]}),
        ("grpc", "grpc+wire", {"grpc": [1, 1]}),
        ("grpc+wire", "grpc", {"grpc": [1, 1]}),
    ],
)
def test_several_servers_in_one_process(task, ps, worker, sent_and_received):
    assert task.call(pull_between, ps, worker) == sent_and_received


@pytest.mark.parametrize("host", ["localhost", "[::1]"])
def test_names_and_ipv6_in_the_cluster_spec(task, host):
    assert task.call(pull_between, "grpc+tcp", "grpc+tcp", host) == {"tcp": [2, 2]}


def test_the_log_says_which_transport_won_and_why_the_better_ones_lost(task):
    task.call(pull_between, "grpc+tcp", "grpc+wire")
    won = f"tfwire INFO: {WORKER} reaches {PS} over tcp (not shm: at the peer, it is not among the transports"
    assert any(won in line and "; not verbs: " in line for line in task.output().splitlines())


@pytest.mark.parametrize(
    ("ps", "worker", "kind", "reason"),
    [
        (
            "grpc",
            "grpc+shm",
            "FailedPreconditionError",
            f"{PS}: the peer runs without tfwire",
        ),
        ("grpc+tcp", "grpc+shm", "FailedPreconditionError", "it is not among the transports in use"),
        ("grpc+pigeon", "grpc", "InvalidArgumentError", 'no transport is named "pigeon"; there are shm, tcp'),
        ("grpc+", "grpc", "InvalidArgumentError", 'no transport is named ""'),
        ("grpc+mpi", "grpc", "FailedPreconditionError", "mpi cannot be used: this process is not a rank"),
    ],
)
def test_a_named_transport_never_falls_back(task, ps, worker, kind, reason):
    found, message = task.call(error_of, pull_between, ps, worker)
    assert found == kind and reason in message, message


def misuse():
    threads = len(os.listdir("/proc/self/task"))  # noqa: PTH208
    spec = _tasks.local_cluster(worker=1)
    for job, index, tasks in [
        ("chief", 0, spec),
        ("worker", 3, spec),
        ("worker", 0, {"worker": ["nonsense"]}),
    ]:
        error_of(tf.distribute.Server, tasks, job, index, "grpc+wire")
    tf.distribute.Server(_tasks.local_cluster(worker=1), protocol="grpc+wire", start=False)
    started = tf.distribute.Server(spec, protocol="grpc+wire")
    started.start()
    assert "Could not start gRPC server" in error_of(tf.distribute.Server, spec, "worker", 0, "grpc+wire")[1]
    target = started.target.decode() if isinstance(started.target, bytes) else started.target
    del started
    gc.collect()
    tf.compat.v1.Session.reset(target.replace("grpc", "grpc+wire"))
    with session(target) as s:
        return s.run(tf.constant(threads)) == threads


def test_bad_definitions_and_odd_call_orders_abort_nothing(task):
    assert task.call(misuse)


def listening():
    """The addresses of this process's listening sockets on IPv4, which gRPC's is not among."""
    sockets = {os.readlink(it) for it in Path("/proc/self/fd").iterdir() if it.exists()}  # noqa: PTH115
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    ours = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    return [
        (".".join(map(str, bytes.fromhex(host)[::-1])), int(port, 16)) for host, port in ours if int(host, 16)
    ]


def pull():
    with session() as s:
        return len(s.run(across(lambda: tf.range(LENGTH))))


def test_the_data_port_is_on_the_tasks_address_unless_settings_move_it():
    port = _tasks.local_cluster(spare=1)["spare"][0].split(":")[1]
    with cluster(
        "grpc+tcp", [{}, {"TFWIRE_ADDRESS": "127.0.0.9", "TFWIRE_PORT": port}], worker=1, ps=1
    ) as tasks:
        on_all(tasks, serve)
        ((own_host, _),), moved = on_all(tasks, listening)
        assert (own_host, moved) == ("127.0.0.1", [("127.0.0.9", int(port))])
        assert (tasks[0].call(pull), tasks[0].call(received)) == (LENGTH, {"tcp": 4 * LENGTH})


def test_a_data_port_out_of_reach_leaves_grpc_wire_on_grpc_with_one_warning():
    closed = _tasks.local_cluster(spare=1)["spare"][0]
    with cluster("grpc+wire", [{}, {"TFWIRE_PUBLIC_ADDRESS": closed}], worker=1, ps=1) as (worker, ps):
        on_all([worker, ps], serve)
        assert [worker.call(pull) for _ in range(2)] == [LENGTH] * 2
        assert worker.call(received) == {"grpc": 8 * LENGTH}
        assert (
            worker.output().count(
                f"cannot carry tensors from {PS}, so TensorFlow will use gRPC for them: "
                f"cannot connect to its data port {closed}"
            )
            == 1
        )


def test_disable_puts_every_protocol_on_grpc():
    with forks.launch([{"TFWIRE_DISABLE": "1"}]) as (task,):
        task.call(tfwire.register)
        for protocol in ("grpc+wire", "grpc+shm", "grpc+verbs", "grpc+gdr", "grpc+mpi"):
            assert task.call(pull_between, protocol, protocol) == {"grpc": [2, 2]}
        assert task.call(listening) == []


def test_only_register_imports_tensorflow_and_a_bad_setting_can_be_mended():
    program = """
import os, sys, tfwire
try:
    tfwire.register()
except tfwire.Error as error:
    print(error)
os.environ["TFWIRE_POOL_CAP"] = "2MiB"
print(tfwire.pool_stats()["cap"], tfwire.stats()["grpc"]["bytes_sent"], tfwire.transports()["tcp"]["usable"])
print("tensorflow" in sys.modules)
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | {"TFWIRE_POOL_CAP": "lots"}, text=True
    )
    assert printed.splitlines() == [
        "TFWIRE_POOL_CAP=lots: expected a size such as 65536, 64KiB or 2GiB",
        "2097152 0 True",
        "False",
    ]


def hold_a_large_tensor(is_late):
    if is_late:
        tf.ones([1])
    tfwire.register()
    before = tfwire.pool_stats()["tensors"]
    tensor = tf.range(4 << 20) + 1
    assert tensor[-1] == 4 << 20
    held = tfwire.pool_stats()["tensors"] - before
    del tensor
    return held, tfwire.pool_stats()["tensors"] - before


def test_the_allocator_puts_tensors_in_the_pool_or_declines():
    with cluster("grpc+wire", {"TFWIRE_ALLOCATOR": "1"}, worker=2) as (early, late):
        assert early.call(hold_a_large_tensor, False) == (16 << 20, 0)
        assert late.call(hold_a_large_tensor, True) == (0, 0)
        assert "TFWIRE_ALLOCATOR has no effect: call tfwire.register() before" in late.output()
