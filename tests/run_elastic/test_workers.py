"""How the launcher starts, replaces and stops workers on one machine."""

import json
import os
import re
import signal
import sys
import time

import pytest

from elastic_jobs import list_hosts, start, write
from freezing import freeze, thaw
from run_elastic.stand_in import SCRIPT, TASK, ends_soon, launch, pid, sees, send_statement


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
        send_statement(job, "import subprocess; print('child', subprocess.Popen(['sleep', '600']).pid)", 0)
        child = int(job.expect(r"child (\d+)")[1])
        os.kill(pid(job, 0), signal.SIGKILL)
        job.expect("tfwire: worker 0 was ended by signal 9")
        assert ends_soon(child)

        freeze(pid(job, 1))
        send_statement(job, "propose([2, 3, 4])", 2)
        sees(job, 1, [2, 3, 4])
        job.expect("tfwire: killing worker 1: the other workers have lost it")
        assert ends_soon(pid(job, 1))

        os.kill(pid(job, 2), signal.SIGTERM)
        sees(job, 2, [3, 4])
        assert ends_soon(pid(job, 2))
        send_statement(job, "sys.exit()", 3, 4)
        assert job.wait() == 0
    assert (
        "tfwire: worker 2 has left" in job.output and "generation 2 has 2 workers, from step 7" in job.output
    )
    assert not re.search("worker 5|token|with 143", job.output)


def test_a_worker_that_is_cut_off_does_not_evict_the_others(folder):
    with launch(folder, "-n", 3, "--min-np", 1) as job:
        sees(job, 0, [0, 1, 2])
        send_statement(job, "propose([0]); print('proposed')", 0)
        job.expect("proposed")
        send_statement(job, "time.sleep(0.2); propose([1, 2])", 1)
        sees(job, 1, [1, 2])
        # A proposal that comes too late is answered with the latest generation.
        send_statement(job, "latest['number'] = 0; propose([2])", 2)
        job.expect(r"(?s)(\[worker 2\] sees 1 \[1, 2\].*){2}")
        send_statement(job, "sys.exit()", 1, 2)
        assert job.wait() == 0 and "killing worker 0" in job.output


@pytest.mark.slow
def test_a_spare_slot_and_then_a_cooled_one_replace_failed_workers(folder):
    options = ["-n", 2, "--min-np", 1, "-H", "localhost:3", "--blacklist-cooldown-range", 1, 1]
    with launch(folder, *options, "--reset-limit", 1) as job:
        sees(job, 0, [0, 1])
        failed_at = time.monotonic()
        send_statement(job, "sys.exit(3)", 1)
        job.expect(re.escape("[worker 2] sees 0 [0, 1]"))
        send_statement(job, "sys.exit(4)", 2)
        job.expect(re.escape("[worker 3] sees 0 [0, 1]"))
        assert time.monotonic() - failed_at >= 1
        send_statement(job, "propose([0, 3], [0])", 0)
        sees(job, 1, [0, 3])
        send_statement(job, "propose([0, 3])", 3)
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
        send_statement(job, "propose([0, 2], [0])", 0)
        sees(job, 2, [0, 2], 3)
        send_statement(job, "sys.exit()", 0, 2)
        assert job.wait() == 0 and ends_soon(pid(job, 3))
    assert job.output.count("no cloud") == 1 and "worker 4" not in job.output
    assert "asking worker 1 to leave, since its slot is no longer listed" in job.output


@pytest.mark.slow
def test_a_worker_that_does_not_leave_is_killed_and_an_empty_list_changes_nothing(folder):
    list_hosts(folder, "localhost:2")
    with launch(folder, "--min-np", 1, *SCRIPT, "--elastic-timeout", 1, "--start-timeout", 2) as job:
        sees(job, 0, [0, 1])
        send_statement(job, "signal.signal(signal.SIGTERM, signal.SIG_IGN)", 1)
        list_hosts(folder)
        job.expect("stay as they are: it has listed no host")
        list_hosts(folder, "localhost:1")
        job.expect(r"killing worker 1: it has not ended in time \(--elastic-timeout\)")
        write(folder / "hosts.sh", "sleep 600 & echo $! > sleeper; wait")
        job.expect("stay as they are: it has not ended after 2 s")
        send_statement(job, "propose([0])", 0)
        sees(job, 1, [0])
        send_statement(job, "sys.exit()", 0)
        assert job.wait() == 0 and ends_soon(int((folder / "sleeper").read_text()))


@pytest.mark.slow
def test_below_the_minimum_the_job_waits_and_then_fails(folder):
    with launch(folder, "-n", 2, "--min-np", 2, "--elastic-timeout", 1) as job:
        sees(job, 0, [0, 1])
        send_statement(job, "sys.exit(3)", 1)
        job.expect("waiting up to 1 s for more workers: the job has 1 worker, and --min-np is 2")
        assert job.wait() == 1 and "ending the job: after 1 s (--elastic-timeout)" in job.output


@pytest.mark.parametrize(
    ("first", "options", "code", "logged"),
    [
        ("sys.exit(6)", ["--min-np", 2], 6, "cannot start: it has 1 worker, and --min-np is 2"),
        ("time.sleep(600)", ["--min-np", 1, "--elastic-timeout", 0.2], 1, "worker 0 did not call init()"),
    ],
)
@pytest.mark.slow
def test_a_start_that_cannot_succeed_is_ended(folder, first, options, code, logged):
    (folder / "task.py").write_text(
        TASK.replace("latest, is_leaving =", f"number or {first}\nlatest, is_leaving =")
    )
    with launch(folder, "-n", 2, *options) as job:
        assert job.wait() == code and logged in job.output and "sees" not in job.output


def test_a_program_that_fails_everywhere_ends_with_its_error(folder):
    options = ["-n", 2, "--min-np", 1, "-H", "localhost:50", "--blacklist-cooldown-range", 0.1, 0.1]
    with start(folder, *options, "--max-restarts", 1, "sh", "-c", "exit 9") as job:
        assert job.wait() == 9 and job.output.count("starting all tasks again") == 1
    with launch(folder, *options) as job:
        sees(job, 0, [0, 1])
        send_statement(job, "sys.exit(5)", 1)
        newcomer = pid(job, 2)
        send_statement(job, "sys.exit(6)", 0)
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
        send_statement(job, statement, 0)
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
        send_statement(job, stranger, 0)
        assert job.expect("answer (.*)")[1] == "b''"


@pytest.mark.slow
def test_a_task_that_does_not_read_holds_up_nobody(folder):
    with launch(folder, "-n", 2, "--min-np", 1) as job:
        sees(job, 0, [0, 1])
        freeze(pid(job, 1))
        send_statement(
            job,
            "propose([0, 1, *range(100, 50_000)]); print = lambda *it: sys.stdout.write(f'{len(it[2])}\\n')",
            0,
        )
        job.expect(r"\[worker 0\] 49902$")
        thaw(pid(job, 1))
        assert job.expect(r"\[worker 1\] sees 1 \[0, 1, 100")


@pytest.mark.slow
def test_a_worker_under_a_shell_script_has_time_to_leave(folder):
    with start(folder, "-n", 2, "--min-np", 1, "sh", "-c", f"{sys.executable} task.py; true") as job:
        sees(job, 0, [0, 1])
        os.killpg(os.getpgid(pid(job, 0)), signal.SIGTERM)
        sees(job, 1, [1])
        send_statement(job, "sys.exit()", 1)
        assert job.wait() == 0 and "worker 0 has left" in job.output and "signal" not in job.output


@pytest.mark.parametrize(
    "number",
    [signal.SIGKILL, *(pytest.param(it, marks=pytest.mark.slow) for it in (signal.SIGINT, signal.SIGTERM))],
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
