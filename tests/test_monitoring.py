"""Seeing what the ranks do: statistics, the timeline, the profiler, and the report of a failure."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest
import tensorflow as tf

import tfwire
import tfwire.collectives as hvd
from clusters import cluster, on_all, profiled, resolver
from manual import blocks
from ranks import job, processes

RUN = [sys.executable, "-m", "tfwire", "run"]


@pytest.fixture(scope="module")
def tasks():
    with processes(5, TFWIRE_STALL_WARNING="1s") as started:
        yield started


def steps_with_a_late_rank(late, count):
    """The seconds that this rank has waited in them, by rank."""
    step = tf.function(lambda: [hvd.allreduce(tf.ones([size]), name=f"w{size}") for size in (1, 70_000)])
    step()
    before = tfwire.stats()["collectives"]["waited_for"]
    for _ in range(count):
        time.sleep(0.3 * (hvd.rank() == late))
        step()
    after = tfwire.stats()["collectives"]["waited_for"]
    return {rank: seconds - before.get(rank, 0) for rank, seconds in after.items()}


def test_all_ranks_blame_the_late_one_and_one_logs_it(tasks):
    from prometheus_client.parser import text_string_to_metric_families

    with job(tasks) as run:
        waits = run(steps_with_a_late_rank, 0, 10)
    assert [max(it, key=it.get) for it in waits[1:]] == ["rank 0"] * 4 and "rank 0" not in waits[0]
    assert all(it["rank 0"] > 1.5 for it in waits[1:])
    logged = [re.findall(r"(rank \d) on \S+ keeps the others waiting", task.output()) for task in tasks]
    assert logged == [[], ["rank 0"], [], [], []]

    stats = tasks[3].call(tfwire.stats)["collectives"]
    assert stats["seconds"] >= stats["wait_seconds"] == pytest.approx(sum(stats["waited_for"].values()))
    families = text_string_to_metric_families(tasks[3].call(tfwire.prometheus))
    samples = {(it.name, *it.labels.values()): it.value for each in families for it in each.samples}
    assert samples["tfwire_collective_wait_seconds_total", "rank 0"] == stats["waited_for"]["rank 0"]
    assert samples["tfwire_collectives_total",] == stats["count"] >= 22


ODD_NAME = 'a "name",\n#with=\\ all \u00e9'


def trace_twice(folder):
    pair = hvd.add_process_set([1, 2])
    for name in ("first", "second"):
        hvd.allreduce(0, name="before")
        hvd.start_timeline(folder / f"{name}.json", mark_cycles=True)
        hvd.barrier()
        if pair.included():
            hvd.allgather([1], name="pair", process_set=pair)
        time.sleep(0.2 * (hvd.rank() == 1))
        hvd.grouped_allreduce([tf.ones([300_000]), tf.ones([2])], name=name)
        tf.function(lambda: hvd.allreduce(1.0, name="compiled"), jit_compile=True)()
        hvd.broadcast(1, 0, name=ODD_NAME)
        hvd.stop_timeline()


def collectives_by_rank(path):
    """Checks that each row of the trace nests, as viewers need."""
    slices = [it for it in json.loads(path.read_text()) if it["ph"] == "X"]
    found, busy_until = {}, {}
    for it in slices:
        row, end = (it["pid"], it["tid"]), it["ts"] + it["dur"]
        if it["cat"] == "collective":
            assert it["ts"] >= busy_until.get(row, 0)
            busy_until[row] = end
            found.setdefault(it["pid"], {})[it["name"]] = it | {"parts": {}}
            whole = found[it["pid"]][it["name"]]
        else:
            assert whole["ts"] <= it["ts"] and end <= busy_until[row]
            whole["parts"][it["name"]] = it
    return found


def test_a_timeline_has_every_collective_of_every_rank_on_one_clock(tasks, tmp_path):
    with job(tasks[:3]) as run:
        run(trace_twice, tmp_path)
        with pytest.raises(tfwire.Error, match="cannot write the timeline to"):
            tasks[0].call(hvd.start_timeline, tmp_path / "missing/trace.json")
    for name in ("first", "second"):
        ranks = collectives_by_rank(tmp_path / f"{name}.json")
        for rank in range(3):
            assert {f"{name} [1 of 2]", f"{name} [2 of 2]", "compiled", ODD_NAME} <= set(ranks[rank])
            assert ("pair" in ranks[rank]) == (rank > 0)
        large = [ranks[rank][f"{name} [1 of 2]"] for rank in range(3)]
        assert large[0]["args"] == {
            "operation": "allreduce (average) of float32[300000]",
            "bytes": 1_200_000,
            "last_rank": "rank 1",
        }
        assert [list(it["parts"]) for it in large[:2]] == [
            ["waiting for rank 1", "moving bytes"],
            ["moving bytes"],
        ]
        assert large[0]["parts"]["moving bytes"]["ts"] == pytest.approx(large[1]["ts"], abs=1000)


def reduce_under_a_strategy():
    strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver())
    strategy.reduce("sum", strategy.run(lambda: tf.ones([12_345])), axis=None)


def test_a_strategys_collectives_are_traced_too(tmp_path):
    path = tmp_path / "trace.json"

    def traced():
        found = collectives_by_rank(path).items()
        return sorted(
            rank for rank, events in found for it in events.values() if it["args"]["bytes"] == 49_380
        )

    with cluster("grpc+wire", {"TFWIRE_TIMELINE": str(path)}, worker=2) as workers:
        on_all(workers, reduce_under_a_strategy)
        deadline = time.monotonic() + 20
        while traced() != [0, 1] and time.monotonic() < deadline:
            time.sleep(0.1)
    assert traced() == [0, 1]


def profile_collectives(folder):
    def step():
        hvd.allreduce(tf.ones([100]), name="eager")
        tf.function(lambda: hvd.allgather(tf.ones([3]), name="in a graph"))()

    return [it for it in profiled(folder / str(hvd.rank()), step) if it["event"].startswith("tfwire ")]


def test_collectives_appear_in_tensorflows_profiler(tasks, tmp_path):
    with job(tasks[:2]) as run:
        events, _ = run(profile_collectives, tmp_path)
    assert sorted((it["event"], it["tensor"], it["bytes"]) for it in events) == [
        ("tfwire allgather", "in a graph", 12),
        ("tfwire allreduce", "eager", 400),
    ]


def skip_a_collective_at_rank_1():
    hvd.allreduce(1, name="loss")
    time.sleep(2.5 * (hvd.rank() == 1))
    hvd.allreduce([1.0, 2.0], name="accuracy")


def test_a_stall_is_reported_once_with_each_ranks_last_collectives(tasks):
    before = [len(task.output()) for task in tasks]
    with job(tasks[:3]) as run:
        run(skip_a_collective_at_rank_1)
    logs = [task.output()[start:] for task, start in zip(tasks, before, strict=True)]
    (expected,) = blocks("monitoring.md", "When a job stalls or fails")
    assert expected in logs[0] and "".join(logs).count("The last collectives") == 1, logs[0]


def lose_rank_2():
    if hvd.rank() == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    errors = []
    for call in (hvd.barrier, tf.function(hvd.barrier), lambda: tfwire.Group().barrier()):
        with pytest.raises((tf.errors.UnavailableError, tfwire.Error)) as caught:
            call()
        errors.append(caught.value)
    now = hvd.lost_ranks()
    hvd.shutdown()
    return now, [hvd.lost_ranks(error) for error in errors], errors[-1].lost_ranks


def test_an_error_carries_the_lost_ranks():
    with processes(4) as tasks, job(tasks):
        for task in tasks:
            task.start(lose_rank_2)
        assert [tasks[rank].result() for rank in (0, 1, 3)] == [([2], [[2]] * 3, (2,))] * 3


@pytest.mark.parametrize("victim", [0, 1])
def test_a_timeline_is_readable_after_a_crash(tmp_path, victim):
    program = f"""
import os, time, tfwire
group = tfwire.Group()
for step in range(2000):
    group.all_reduce(1, name=str(step))
time.sleep(1)
os.kill(os.getpid(), 9) if group.rank == {victim} else group.barrier(name="never")
"""
    command = [*RUN, "-n", "3", "--timeline", tmp_path / "trace.json", sys.executable, "-c", program]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 137 and ended.stderr.count(f"the group has failed (lost rank {victim}") == 1
    ranks = collectives_by_rank(tmp_path / "trace.json")
    assert all({str(step) for step in range(2000)} <= set(ranks[rank]) for rank in range(3))
    if victim != 0:
        assert "lost rank 1" in ranks[0]["never"]["args"]["error"]
