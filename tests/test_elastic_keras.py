"""Keras goes on training through kills, freezes, notices and newcomers, and ends as a replay does."""

import os
import random
import select
import signal
import time

import pytest

import elastic
import forks
import tfwire
from elastic_training import exit_code, progress, replay, stop, train
from freezing import freeze, thaw

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("package", "jit"),
    [
        ("keras", True),
        ("tf_keras", False),
        pytest.param("keras", False, marks=slow),
        pytest.param("tf_keras", True, marks=slow),
    ],
)
def test_a_kill_a_newcomer_and_a_notice(package, jit, tmp_path):
    program = (package, jit, tmp_path)
    with elastic.job(3, forks.launch) as job:
        killed, leaving, staying = job.tasks.pop(0), job.tasks.pop(1), job.tasks[2]
        killed.start(train, *program, (20, signal.SIGKILL))
        leaving.start(exit_code, *program)
        staying.start(train, *program)
        elastic.wait_until(lambda: progress(tmp_path, staying)[1] == 2, [staying])
        job.restart(0).start(train, *program)
        elastic.wait_until(lambda: progress(tmp_path, job.tasks[0])[1] == 3, job.tasks.values())
        os.kill(leaving.pid, signal.SIGTERM)
        assert leaving.result() == 143
        elastic.wait_until(lambda: progress(tmp_path, staying)[1] == 2, [staying])
        of_staying, of_newcomer = stop(job, tmp_path)
    sizes = of_staying["sizes"]
    assert sizes[:21] == [3] * 20 + [2] and sizes == of_newcomer["sizes"]
    # The kill came before a step had ended anywhere, and the planned changes cost none.
    assert of_staying["steps"] == len(sizes)
    assert of_staying["weights"] == of_newcomer["weights"] == replay(package, jit, sizes)


class Chaos:
    """Injects faults at random, during recoveries too. It only sees to it that some rank keeps the state."""

    def __init__(self, job, folder, seed):
        self.job, self.folder, self.random = job, folder, random.Random(seed)
        self.counts = dict.fromkeys(["kill", "freeze", "notice", "join"], 0)
        job.start(train_or_end, "keras", False, folder)

    def next_fault(self):
        self.settle(self.random.random() < 0.7)
        missing = [it for it in range(4) if it not in self.job.tasks]
        if missing and (len(missing) > 1 or self.random.random() < 0.6):
            self.join(self.random.choice(missing))
            return
        kind = self.random.choice(["kill", "kill", "freeze", "freeze", "notice"])
        holders = [index for index, task in self.job.tasks.items() if progress(self.folder, task)[0]]
        index = self.random.choice(
            [it for it in self.job.tasks if len(holders) > 2 or it not in holders] or [None]
        )
        if index is None:
            self.settle(True)
            return
        self.counts[kind] += 1
        if kind == "kill":
            self.job.kill(index)
        elif kind == "notice" and index in holders:
            self.job.signal(index, signal.SIGTERM)
            elastic.wait_until(lambda: self.has_ended(index))
        else:
            freeze(self.job.tasks[index].pid)
            time.sleep(self.random.choice([0.3, 2, 3]))
            thaw(self.job.tasks[index].pid)

    def join(self, index):
        self.counts["join"] += 1
        self.job.restart(index).start(train_or_end, "keras", False, self.folder)

    def has_ended(self, index):
        return bool(select.select([self.job.tasks[index]], [], [], 0)[0])

    def settle(self, waits):
        """Waits until all tasks that run have taken a step together, or else for a random moment."""
        time.sleep(self.random.uniform(0, 0.3))
        start, since = max(progress(self.folder, it)[0] for it in self.job.tasks.values()), time.monotonic()

        def is_settled():
            for index in [it for it in self.job.tasks if self.has_ended(it)]:
                assert self.job.tasks[index].result() in ("removed", "left")
                self.job.kill(index)
            # A minority waits for the missing tasks.
            if time.monotonic() - since > 8:
                for index in set(range(4)) - set(self.job.tasks):
                    self.join(index)
            found = [progress(self.folder, it) for it in self.job.tasks.values()]
            return not waits or all(step > start + 1 and size == len(found) for step, size in found)

        elastic.wait_until(is_settled)


def train_or_end(*program):
    try:
        return train(*program)
    except SystemExit:
        return "left"
    except tfwire.Error as error:
        assert "has gone on without this process" in str(error)
        return "removed"


@slow
@pytest.mark.parametrize("seed", [int(os.environ.get("SEED", "1"))])
def test_200_random_faults(seed, tmp_path):
    with elastic.job(4, forks.launch, TFWIRE_PEER_TIMEOUT="1.5s") as job:
        chaos = Chaos(job, tmp_path, seed)
        chaos.settle(True)
        while sum(chaos.counts.values()) - chaos.counts["notice"] < 200:
            chaos.next_fault()
        chaos.settle(True)
        results = stop(job, tmp_path)
    sizes = results[0]["sizes"]
    print(f"{chaos.counts} in {len(sizes)} steps")
    assert {it["weights"] for it in results} == {replay("keras", False, sizes)}
