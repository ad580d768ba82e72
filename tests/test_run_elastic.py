"""Elastic jobs under `tfwire run`, mostly with tasks that only speak the launcher's protocol."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import hosts as rig
import tfwire
from elastic_jobs import RUN, list_hosts, start, watching, write
from manual import blocks
from test_run import is_running
from tfwire._launch import generations, hosts
from tfwire._launch.generations import Generation, Proposal, Record
from tfwire._launch.hosts import Host
from tfwire._launch.slots import Slots

slow = pytest.mark.slow
SCRIPT = ["--host-discovery-script", "hosts.sh"]
# It prints each generation, leaves on SIGTERM, and runs the statements that a test puts in a file for it.
TASK = """
import json, os, select, signal, socket, sys, time
number = int(os.environ["TFWIRE_ELASTIC_TASK"])
latest, is_leaving = None, False

def send(**message):
    link.sendall(json.dumps(message).encode() + b"\\n")

def propose(members, voters=None):
    names = lambda numbers: [f"token-{n}" for n in numbers]
    generation = {"number": latest["number"] + 1, "members": names(members), "step": 7}
    send(propose={"generation": generation, "voters": names(members if voters is None else voters)})

def leave(*_):
    global is_leaving
    if latest is None or number not in members:
        sys.exit(143)
    is_leaving = True

signal.signal(signal.SIGTERM, leave)
link = socket.socket(socket.AF_UNIX)
link.connect("\\0" + os.environ["TFWIRE_ELASTIC_SOCKET"])
send(hello={"member": f"token-{number}"})
(address,) = json.loads(os.environ["TF_CONFIG"])["cluster"]["worker"].values()
print("pid", os.getpid(), "on", socket.gethostname(), "at", address)
unread = b""
while True:
    if select.select([link], [], [], 0.02)[0]:
        *lines, unread = (unread + link.recv(1 << 16)).split(b"\\n")
        for line in lines:
            latest = json.loads(line)["generation"]
            members = [int(it[6:]) for it in latest["members"]]
            print("sees", latest["number"], members)
    if is_leaving:
        if number not in members:
            sys.exit(143)
        propose([it for it in members if it != number], members)
    if os.path.exists(f"order{number}"):
        order = open(f"order{number}").read()
        os.remove(f"order{number}")
        exec(order)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    return tmp_path


def launch(folder, *options):
    return start(folder, *options, sys.executable, "-S", "task.py")


def order(job, statement, *workers):
    for worker in workers:
        write(job.folder / f"order{worker}", statement)


def sees(job, number, members, *others):
    for worker in [*members, *others]:
        job.expect(re.escape(f"[worker {worker}] sees {number} {members}"))


def pid(job, worker):
    return int(job.expect(rf"\[worker {worker}\] pid (\d+)")[1])


def ends_soon(process):
    deadline = time.monotonic() + 10
    while is_running(process) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not is_running(process)


def proposal(number, members, voters=None):
    return Proposal(Generation(number, list(members), 0), frozenset(voters or members))


def record_of(members):
    record = Record()
    for member in members:
        record.add(member)
    record.begin(list(members))
    return record


def test_of_two_halves_only_the_first_goes_on():
    record = record_of("abcd")
    assert not record.propose("e", proposal(1, "abcde"), 0) and not record.propose("a", proposal(2, "ab"), 0)
    assert record.propose("c", proposal(1, "cd"), 0) and record.decide(0) == proposal(1, "cd")
    assert not record.propose("a", proposal(1, "ab"), 0) and not record.propose("a", proposal(2, "ab"), 0)
    assert record.decide(99) is None and record.latest.members == ["c", "d"]


def test_a_minority_waits_for_the_majority_or_for_its_end():
    for event, time_, winner in [("majority", 4, "bcd"), ("exits", 4, "a"), ("nothing", 5, "a")]:
        record = record_of("abcd")
        for now in (0, 3):
            assert record.propose("a", proposal(1, "a"), now) and record.decide(now) is None
        if event == "majority":
            record.propose("b", proposal(1, "bcd"), 4)
        for member in "bc" * (event == "exits"):
            record.remove(member)
        assert record.decide(time_) == proposal(1, winner)

    record = record_of("abcd")
    record.propose("a", proposal(1, "a"), 0)
    record.remove("a")
    assert record.decide(99) is None


@pytest.mark.parametrize(
    "line",
    ["", "[]", '{"hello": {"member": 1}}', '{"propose": {}}', "[" * 100_000,
     '{"propose": {"generation": {"number": 1, "members": "ab", "step": 0}, "voters": []}}'],
    ids=range(6),
)  # fmt: skip
def test_a_malformed_message_is_refused(line):
    with pytest.raises(ValueError):
        generations.parse(line)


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
    ("options", "complaint"),
    [
        ("--min-np 3 --max-np 2", "--min-np 3 is above --max-np 2"),
        ("-n 2 --min-np 3", "--min-np 3 is above -n 2"),
        ("-n 3 --max-np 2", "-n 3 is above --max-np 2"),
        ("-n 2 --min-np 1 --ps 1", "--ps cannot be used in an elastic job"),
        ("-n 2 --reset-limit 0", "--reset-limit is for an elastic job"),
        ("-n 2 --min-np 1 --slots-per-host 2", "--slots-per-host is for the hosts of a --host-discovery"),
        ("-n 2 --min-np 1 --blacklist-cooldown-range 9 1", "but 9 is above 1"),
        ("-n 2 --min-np 1 --elastic-timeout nan", "'nan' is not a number of seconds"),
        ("--min-np 1", "on how many workers?"),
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
def test_a_job_that_cannot_start_says_why(options, complaint):
    job = subprocess.run([*RUN, *options.split(), "echo", "started"], capture_output=True, text=True)
    assert job.returncode in (1, 2) and job.stdout == "" and "Traceback" not in job.stderr
    assert complaint in job.stderr


def test_each_task_is_told_only_of_itself(tmp_path):
    program = "import json, os; print(json.dumps({k: v for k, v in os.environ.items() if k[:2] == 'TF'}))"
    options = ["-n", "2", "--min-np", "1", "--elastic-timeout", "90", "-x", "TFWIRE_COORDINATOR=old:1"]
    with start(tmp_path, *options, "--output-filename", "logs", sys.executable, "-c", program) as job:
        assert job.wait() == 0
    seen = [json.loads((tmp_path / f"logs/rank.{n}/stdout").read_text()) for n in (0, 1)]
    names = ["TFWIRE_ELASTIC_TASK", "TFWIRE_MIN_RANKS", "TFWIRE_ELASTIC_TIMEOUT", "TFWIRE_COORDINATOR"]
    assert [seen[1].get(name) for name in names] == ["1", "1", "90", None]
    assert json.loads(re.sub(r"127.0.0.1:\d+", "here", seen[1]["TF_CONFIG"])) == {
        "cluster": {"worker": {"1": "here"}},
        "task": {"type": "worker", "index": 1},
        "rpc_layer": "grpc+wire",
    }
    assert seen[0]["TFWIRE_SECRET"] == seen[1]["TFWIRE_SECRET"]
    assert seen[0]["TFWIRE_ELASTIC_SOCKET"] != seen[1]["TFWIRE_ELASTIC_SOCKET"]


def test_the_job_outlives_a_killed_a_frozen_and_a_leaving_worker(folder):
    with launch(folder, "-n", 5, "--min-np", 2) as job:
        sees(job, 0, [0, 1, 2, 3, 4])
        order(job, "import subprocess; print('child', subprocess.Popen(['sleep', '600']).pid)", 0)
        child = int(job.expect(r"child (\d+)")[1])
        os.kill(pid(job, 0), signal.SIGKILL)
        job.expect("tfwire: worker 0 was ended by signal 9")
        assert ends_soon(child)

        os.kill(pid(job, 1), signal.SIGSTOP)
        order(job, "propose([2, 3, 4])", 2)
        sees(job, 1, [2, 3, 4])
        job.expect("tfwire: killing worker 1: the other workers have lost it")
        assert ends_soon(pid(job, 1))

        os.kill(pid(job, 2), signal.SIGTERM)
        sees(job, 2, [3, 4])
        assert ends_soon(pid(job, 2))
        order(job, "sys.exit()", 3, 4)
        assert job.wait() == 0
    assert (
        "tfwire: worker 2 has left" in job.output and "generation 2 has 2 workers, from step 7" in job.output
    )
    assert not re.search("worker 5|token|with 143", job.output)


def test_a_worker_that_is_cut_off_does_not_evict_the_others(folder):
    with launch(folder, "-n", 3, "--min-np", 1) as job:
        sees(job, 0, [0, 1, 2])
        order(job, "propose([0]); print('proposed')", 0)
        job.expect("proposed")
        order(job, "time.sleep(0.2); propose([1, 2])", 1)
        sees(job, 1, [1, 2])
        # A proposal that comes too late is answered with the latest generation.
        order(job, "latest['number'] = 0; propose([2])", 2)
        job.expect(r"(?s)(\[worker 2\] sees 1 \[1, 2\].*){2}")
        order(job, "sys.exit()", 1, 2)
        assert job.wait() == 0 and "killing worker 0" in job.output


@slow
def test_a_spare_slot_and_then_a_cooled_one_replace_failed_workers(folder):
    options = ["-n", 2, "--min-np", 1, "-H", "localhost:3", "--blacklist-cooldown-range", 1, 1]
    with launch(folder, *options, "--reset-limit", 1) as job:
        sees(job, 0, [0, 1])
        failed_at = time.monotonic()
        order(job, "sys.exit(3)", 1)
        job.expect(re.escape("[worker 2] sees 0 [0, 1]"))
        order(job, "sys.exit(4)", 2)
        job.expect(re.escape("[worker 3] sees 0 [0, 1]"))
        assert time.monotonic() - failed_at >= 1
        order(job, "propose([0, 3], [0])", 0)
        sees(job, 1, [0, 3])
        order(job, "propose([0, 3])", 3)
        assert job.wait() == 1 and "changed more than --reset-limit 1 allows" in job.output


def test_workers_follow_the_scripts_list(folder):
    list_hosts(folder, "localhost")
    with launch(folder, "--min-np", 2, "--max-np", 3, *SCRIPT, "--slots-per-host", 2) as job:
        sees(job, 0, [0, 1])
        write(folder / "hosts.sh", "echo run >> runs; echo localhost:1; echo no cloud >&2; exit 7")
        job.expect("the hosts stay as they are: it exited with 7: no cloud")
        while (folder / "runs").read_text().count("run") < 2:
            time.sleep(0.05)
        list_hosts(folder, "localhost:1", "127.0.0.1:9")
        sees(job, 1, [0], 2, 3)
        order(job, "propose([0, 2], [0])", 0)
        sees(job, 2, [0, 2], 3)
        order(job, "sys.exit()", 0, 2)
        assert job.wait() == 0 and ends_soon(pid(job, 3))
    assert job.output.count("no cloud") == 1 and "worker 4" not in job.output
    assert "asking worker 1 to leave, since its slot is no longer listed" in job.output


@slow
def test_a_worker_that_does_not_leave_is_killed_and_an_empty_list_changes_nothing(folder):
    list_hosts(folder, "localhost:2")
    with launch(folder, "--min-np", 1, *SCRIPT, "--elastic-timeout", 1, "--start-timeout", 2) as job:
        sees(job, 0, [0, 1])
        order(job, "signal.signal(signal.SIGTERM, signal.SIG_IGN)", 1)
        list_hosts(folder)
        job.expect("stay as they are: it has listed no host")
        list_hosts(folder, "localhost:1")
        job.expect(r"killing worker 1: it has not ended in time \(--elastic-timeout\)")
        write(folder / "hosts.sh", "sleep 600 & echo $! > sleeper; wait")
        job.expect("stay as they are: it has not ended after 2 s")
        order(job, "propose([0])", 0)
        sees(job, 1, [0])
        order(job, "sys.exit()", 0)
        assert job.wait() == 0 and ends_soon(int((folder / "sleeper").read_text()))


@slow
def test_below_the_minimum_the_job_waits_and_then_fails(folder):
    with launch(folder, "-n", 2, "--min-np", 2, "--elastic-timeout", 1) as job:
        sees(job, 0, [0, 1])
        order(job, "sys.exit(3)", 1)
        job.expect("waiting up to 1 s for more workers: the job has 1 worker, and --min-np is 2")
        assert job.wait() == 1 and "ending the job: after 1 s (--elastic-timeout)" in job.output


@pytest.mark.parametrize(
    ("first", "options", "code", "news"),
    [
        ("sys.exit(6)", ["--min-np", 2], 6, "cannot start: it has 1 worker, and --min-np is 2"),
        ("time.sleep(600)", ["--min-np", 1, "--elastic-timeout", 0.2], 1, "worker 0 did not call init()"),
    ],
)
@slow
def test_a_start_that_cannot_succeed_is_ended(folder, first, options, code, news):
    (folder / "task.py").write_text(
        TASK.replace("latest, is_leaving =", f"number or {first}\nlatest, is_leaving =")
    )
    with launch(folder, "-n", 2, *options) as job:
        assert job.wait() == code and news in job.output and "sees" not in job.output


def test_a_program_that_fails_everywhere_ends_with_its_error(folder):
    options = ["-n", 2, "--min-np", 1, "-H", "localhost:50", "--blacklist-cooldown-range", 0.1, 0.1]
    with start(folder, *options, "--max-restarts", 1, "sh", "-c", "exit 9") as job:
        assert job.wait() == 9 and job.output.count("starting all tasks again") == 1
    with launch(folder, *options) as job:
        sees(job, 0, [0, 1])
        order(job, "sys.exit(5)", 1)
        newcomer = pid(job, 2)
        order(job, "sys.exit(6)", 0)
        assert job.wait() == 5 and ends_soon(newcomer)


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("link.sendall(b'token\\n')", "it has sent the launcher a malformed"),
        ("send(hello={'member': 'x'})", "it has opened a second"),
    ],
)
def test_a_task_that_breaks_the_protocol_is_killed(folder, statement, reason):
    with launch(folder, "--max-np", 1) as job:
        sees(job, 0, [0])
        order(job, statement, 0)
        assert job.wait() == 137 and f"killing worker 0: {reason}" in job.output and "token" not in job.output


@pytest.mark.skipif(os.geteuid() != 0, reason="it changes its user")
def test_another_user_cannot_speak_for_a_task(folder):
    stranger = """if not os.fork():
    os.setuid(65534)
    other = socket.socket(socket.AF_UNIX)
    other.connect("\\0" + os.environ["TFWIRE_ELASTIC_SOCKET"])
    print("answer", other.recv(1))
    os._exit(0)"""
    with launch(folder, "--max-np", 1) as job:
        order(job, stranger, 0)
        assert job.expect("answer (.*)")[1] == "b''"


@slow
def test_a_task_that_does_not_read_holds_up_nobody(folder):
    with launch(folder, "-n", 2, "--min-np", 1) as job:
        sees(job, 0, [0, 1])
        os.kill(pid(job, 1), signal.SIGSTOP)
        order(
            job,
            "propose([0, 1, *range(100, 50_000)]); print = lambda *it: sys.stdout.write(f'{len(it[2])}\\n')",
            0,
        )
        job.expect(r"\[worker 0\] 49902$")
        os.kill(pid(job, 1), signal.SIGCONT)
        assert job.expect(r"\[worker 1\] sees 1 \[0, 1, 100")


@slow
def test_a_worker_under_a_shell_script_has_time_to_leave(folder):
    with start(folder, "-n", 2, "--min-np", 1, "sh", "-c", f"{sys.executable} task.py; true") as job:
        sees(job, 0, [0, 1])
        os.killpg(os.getpgid(pid(job, 0)), signal.SIGTERM)
        sees(job, 1, [1])
        order(job, "sys.exit()", 1)
        assert job.wait() == 0 and "worker 0 has left" in job.output and "signal" not in job.output


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, *(pytest.param(it, marks=slow) for it in (signal.SIGINT, signal.SIGTERM))]
)
def test_a_signal_to_the_launcher_leaves_nothing_behind(folder, number):
    hang = "sleep 600 & echo $! > pid; mv pid sleeper; wait"
    write(folder / "hosts.sh", f"if [ -e ran ]; then {hang}; fi; touch ran; echo localhost:2")
    with launch(folder, "-n", 2, *SCRIPT) as job:
        sees(job, 0, [0, 1])
        while not (folder / "sleeper").exists():
            time.sleep(0.02)
        job.process.send_signal(number)
        assert job.wait() == (-number if number == signal.SIGKILL else 128 + number)
    assert all(map(ends_soon, [pid(job, 0), pid(job, 1), int((folder / "sleeper").read_text())]))
    assert "killing" not in job.output


def test_the_manuals_commands(tmp_path):
    (commands,) = blocks("run.md", "Elastic jobs")
    (tmp_path / "train.py").write_text("print('trained')")
    list_hosts(tmp_path, "localhost:3")
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = subprocess.check_output(["sh", "-ec", commands], cwd=tmp_path, env=variables, text=True)
    assert printed.count("trained") == 4 + 3


@pytest.fixture(scope="module")
def machines():
    with rig.started() as started:
        yield started


@slow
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
        order(job, "propose([0, 1, 2], [0])", 0)
        sees(job, 1, [0, 1, 2])

        list_hosts(folder, "stranger", "node2", "node3")
        sees(job, 2, [1, 2])
        machines.shell("kill -9 $(pgrep --full '^ssh .* node3 exec')")
        job.expect("lost node3, with worker 2")
        order(job, "propose([1])", 1)
        sees(job, 3, [1])

        # The lost host is used again only after it has left the list.
        list_hosts(folder, "node1", "node2")
        job.expect(r"\[worker 3\] pid \d+ on node1 at 192.0.2.1:")
        list_hosts(folder, "node1", "node2", "node3")
        job.expect(r"\[worker 4\] pid \d+ on node3")
        order(job, "sys.exit()", 1)
        assert job.wait() == 0 and job.output.count("cannot start on stranger") == 1
    machines.assert_nothing_is_left()


@slow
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


@slow
def test_a_group_goes_on_through_a_kill_a_freeze_and_a_replacement(tmp_path):
    (tmp_path / "group.py").write_text(GROUP)
    options = ["-n", 3, "--min-np", 2, "-H", "localhost:4", "-x", "TFWIRE_PEER_TIMEOUT=2"]
    with start(tmp_path, *options, "group.py") as job:
        among(job, 3, 0, 1, 2)
        os.kill(pid(job, 0), signal.SIGKILL)
        among(job, 3, 3)
        os.kill(pid(job, 1), signal.SIGSTOP)
        job.expect("killing worker 1: the other workers have lost it")
        among(job, 2, 2, 3)
        assert_ends_in_step(job, 2)


@slow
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


@slow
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


@slow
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
