"""Workers that run a real `tfwire.Group`."""

import os
import re
import signal

import pytest

from elastic_jobs import RUN, list_hosts, start, watching
from freezing import freeze
from run_elastic.stand_in import SCRIPT, pid

# Each step sums a one from every rank. It ends after the step in which any rank has seen a file "stop".
GROUP = """
import os, signal, socket, sys, time
import numpy as np, tfwire

notices = []
signal.signal(signal.SIGTERM, lambda *_: notices.append(1))
group, said = tfwire.Group(), None
step = group.step
print("pid", os.getpid())
while True:
    try:
        size, is_over, is_leaving = group.all_reduce(np.array([1, os.path.exists("stop"), len(notices)]))
        step += 1
        if size != said:
            print(f"on {socket.gethostname()} among {size}")
            said = size
        if is_over:
            break
        if group.has_newcomers() or is_leaving:
            if notices:
                group.retire(step)
                sys.exit(143)
            step = group.reform(step)
    except tfwire.Error:
        step = group.reform(step)
    time.sleep(0.01)
print("ends at", step)
"""


def among(job, size, *workers):
    """Waits until that is the last size that each has printed."""
    for worker in workers:
        label = rf"\[worker {worker}\]"
        job.expect(rf"(?s){label} on \S+ among {size}\n(?!.*{label} on)")


def assert_ends_in_step(job, ranks):
    (job.folder / "stop").touch()
    assert job.wait() == 0, job.output
    steps = re.findall(r"ends at (\d+)", job.output)
    assert steps == steps[:1] * ranks, job.output


@pytest.mark.slow
def test_a_group_goes_on_through_a_kill_a_freeze_and_a_replacement(tmp_path):
    (tmp_path / "group.py").write_text(GROUP)
    options = ["-n", 3, "--min-np", 2, "-H", "localhost:4", "-x", "TFWIRE_PEER_TIMEOUT=2"]
    with start(tmp_path, *options, "group.py") as job:
        among(job, 3, 0, 1, 2)
        os.kill(pid(job, 0), signal.SIGKILL)
        among(job, 3, 3)
        freeze(pid(job, 1))
        job.expect("killing worker 1: the other workers have lost it")
        among(job, 2, 2, 3)
        assert_ends_in_step(job, 2)


@pytest.mark.slow
def test_a_group_below_its_minimum_waits_for_a_cooled_slot_or_fails(tmp_path):
    (tmp_path / "group.py").write_text(GROUP)
    with start(tmp_path, "-n", 2, "--min-np", 2, "--elastic-timeout", 3, "group.py") as job:
        among(job, 2, 0, 1)
        os.kill(pid(job, 0), signal.SIGKILL)
        assert job.wait() != 0 and "waiting up to 3 s for more workers" in job.output
    with start(tmp_path, "-n", 2, "--min-np", 2, "--blacklist-cooldown-range", 1, 1, "group.py") as job:
        among(job, 2, 0, 1)
        os.kill(pid(job, 0), signal.SIGKILL)
        among(job, 2, 2)
        assert_ends_in_step(job, 2)
    assert "among 1" not in job.output


@pytest.mark.slow
def test_a_group_follows_hosts_that_come_and_go_over_ssh(machines, tmp_path):
    (tmp_path / "group.py").write_text(GROUP)
    list_hosts(tmp_path, "node1")
    with watching(machines.start(*RUN, "--min-np", 1, *SCRIPT, "group.py", cwd=tmp_path), tmp_path) as job:
        among(job, 1, 0)
        list_hosts(tmp_path, "node1", "node2:2", "node3")
        among(job, 4, 0, 1, 2, 3)
        list_hosts(tmp_path, "node2:2", "node3")
        job.expect("worker 0 on node1 has left")
        among(job, 3, 1, 2, 3)
        assert_ends_in_step(job, 3)
    machines.assert_nothing_is_left()


@pytest.mark.slow
def test_a_group_goes_on_without_a_host_that_is_cut_off(machines, tmp_path):
    (tmp_path / "group.py").write_text(GROUP)
    command = [*RUN, "--min-np", 1, "-H", "node3,node1,node2", "-x", "TFWIRE_PEER_TIMEOUT=2", "group.py"]
    link = "nsenter --target $(cat /run/hosts/node3.pid) --net /sbin/ip link set eth0"
    with watching(machines.start(*command, cwd=tmp_path), tmp_path) as job:
        among(job, 3, 0, 1, 2)
        machines.shell(f"{link} down")
        try:
            job.expect("killing worker 0 on node3: the other workers have lost it")
            among(job, 2, 1, 2)
        finally:
            machines.shell(f"{link} up")
        job.expect("worker 0 on node3 (was ended by signal 9|exited with)")
        assert_ends_in_step(job, 2)
    assert "among 1" not in job.output
    machines.assert_nothing_is_left()
