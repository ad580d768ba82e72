"""Slots, discovery scripts and the options of an elastic job."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import tfwire
from elastic_jobs import RUN, list_hosts
from manual import blocks
from tfwire._launch import hosts
from tfwire._launch.elastic.slots import Slots
from tfwire._launch.hosts import Host


def test_a_cooldown_doubles_and_a_ban_ends_with_the_listing():
    slots, now = Slots((10, 25)), 0
    slots.set_hosts([Host("A", 2)])
    for cooldown in (10, 20, 25, 25):
        slots.ban(("a", 0), now)
        now += cooldown
        assert (slots.usable(now - 1), slots.usable(now)) == ([("a", 1)], [("a", 0), ("a", 1)])

    slots = Slots(None)
    for listed, usable in [(1, 1), (1, 0), (0, 0), (1, 1)]:
        slots.set_hosts([Host("a", 1)] * listed)
        assert len(slots.usable(1e9)) == usable
        slots.ban(("a", 0), 0)


def test_a_scripts_lines_are_read_as_people_print_them():
    printed = "\ufeff# now\r\n a : 2 \r\n\r\nb\ra:2\nB\nc slots=1".encode()
    assert hosts.from_script(printed, 4) == [Host("a", 2), Host("b", 4), Host("c", 1)]
    assert hosts.from_script(printed, None)[1] == Host("b", 2) and hosts.from_script(b" \n", None) == []
    with pytest.raises(tfwire.Error, match="line 2: a is listed again"):
        hosts.from_script(b"a:2\na:3", None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--min-np 3 --max-np 2", "--min-np 3 is above --max-np 2"),
        ("-n 2 --min-np 3", "--min-np 3 is above -n 2"),
        ("-n 3 --max-np 2", "-n 3 is above --max-np 2"),
        ("-n 2 --min-np 1 --ps 1", "--ps cannot be used in an elastic job"),
        ("-n 2 --reset-limit 0", "--reset-limit is for an elastic job"),
        ("-n 2 --min-np 1 --slots-per-host 2", "--slots-per-host is for the hosts of a --host-discovery"),
        ("-n 2 --min-np 1 --blacklist-cooldown-range 9 1", "but 9 is above 1"),
        ("-n 2 --min-np 1 --elastic-timeout nan", "'nan' is not a number of seconds"),
        ("--min-np 1", "the number of workers is missing"),
        ("--min-np 3 -H localhost:2", "--min-np is 3, but the hosts have only 2 slots"),
        ("-n 1 -H localhost --host-discovery-script true", "--host-discovery-script and -H both give"),
        ("--host-discovery-script true", "needs -n or --min-np"),
        ("-n 1 --host-discovery-script nothing.sh", "nothing.sh: there is no such file"),
        ("-n 1 --host-discovery-script /etc/passwd", "it is not executable"),
        ("-n 1 --host-discovery-script false", "the host discovery script has failed: it exited with 1"),
        ("-n 1 --host-discovery-script yes", "it has printed more than 1 MiB"),
        ("-n 1 --host-discovery-script date", "its output, line 1"),
        ("-n 1 --host-discovery-script true --elastic-timeout .1", "it has 0 workers, and --min-np is 1"),
        ("-n 2 --min-np 1 nothing.py", "cannot run nothing.py: there is no such file"),
    ],
)
def test_a_job_that_cannot_start_says_why(options, message):
    job = subprocess.run([*RUN, *options.split(), "echo", "started"], capture_output=True, text=True)
    assert job.returncode in (1, 2) and job.stdout == "" and "Traceback" not in job.stderr
    assert message in job.stderr


def test_the_manuals_commands(tmp_path):
    (commands,) = blocks("run.md", "Elastic jobs")
    (tmp_path / "train.py").write_text("print('trained')")
    list_hosts(tmp_path, "localhost:3")
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = subprocess.check_output(["sh", "-ec", commands], cwd=tmp_path, env=variables, text=True)
    assert printed.count("trained") == 4 + 3
