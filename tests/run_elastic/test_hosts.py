"""Hosts that are added and lost, over ssh."""

import signal
import sys

import pytest

from elastic_jobs import RUN, list_hosts, watching
from run_elastic.stand_in import SCRIPT, sees, send_statement


@pytest.mark.slow
def test_hosts_come_go_and_are_lost_over_ssh(machines, folder):
    list_hosts(folder, "node1")
    command = [*RUN, "--min-np", 1, *SCRIPT, sys.executable, "task.py"]
    with watching(machines.start(*command, cwd=folder), folder) as job:
        job.expect(r"\[worker 0\] pid \d+ on node1 at 192.0.2.1:")
        list_hosts(folder, "node1", "stranger", "node2")
        job.expect("cannot start on stranger: Host key verification failed")
        job.expect(r"\[worker 1\] pid \d+ on node2 at 192.0.2.2:")
        list_hosts(folder, "node1", "stranger", "node2", "node3")
        sees(job, 0, [0], 1, 2)
        send_statement(job, "propose([0, 1, 2], [0])", 0)
        sees(job, 1, [0, 1, 2])

        list_hosts(folder, "stranger", "node2", "node3")
        sees(job, 2, [1, 2])
        machines.shell("kill -9 $(pgrep --full '^ssh .* node3 exec')")
        job.expect("lost node3, with worker 2")
        send_statement(job, "propose([1])", 1)
        sees(job, 3, [1])

        # The lost host is used again only after it has left the list.
        list_hosts(folder, "node1", "node2")
        job.expect(r"\[worker 3\] pid \d+ on node1 at 192.0.2.1:")
        list_hosts(folder, "node1", "node2", "node3")
        job.expect(r"\[worker 4\] pid \d+ on node3")
        send_statement(job, "sys.exit()", 1)
        assert job.wait() == 0 and job.output.count("cannot start on stranger") == 1
    machines.assert_nothing_is_left()


@pytest.mark.slow
def test_a_remote_host_is_not_added_to_tasks_on_loopback(machines, folder):
    list_hosts(folder, "localhost")
    command = [*RUN, "--min-np", 1, *SCRIPT, sys.executable, "task.py"]
    with watching(machines.start(*command, cwd=folder), folder) as job:
        job.expect(r"\[worker 0\] pid \d+ on node1 at 127.0.0.1:")
        list_hosts(folder, "localhost", "node2")
        job.expect("cannot start on node2: it could not reach this machine's tasks, which listen on loopback")
        machines.signal(job.process, signal.SIGKILL)
        job.wait()
    machines.assert_nothing_is_left()
