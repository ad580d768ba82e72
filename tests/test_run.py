"""`tfwire run`."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import tfwire

RUN = [sys.executable, "-m", "tfwire", "run"]
PRELUDE = """
import json, os, signal, subprocess, sys, time
config = json.loads(os.environ["TF_CONFIG"])
role, index = config["task"]["type"], config["task"]["index"]
"""


@pytest.fixture
def script(tmp_path):
    def write(body):
        (tmp_path / "job.py").write_text(PRELUDE + textwrap.dedent(body))
        return tmp_path / "job.py"

    return write


def run(*arguments):
    return subprocess.run([*RUN, *arguments], capture_output=True, text=True)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_an_unchanged_script_trains_over_tfwire(script, tmp_path):
    (tmp_path / "neighbour.py").write_text("SIZE = 100_000")
    path = script("""
        assert "tensorflow" not in sys.modules and __name__ == "__main__"
        import neighbour, tensorflow as tf
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        total = strategy.reduce("sum", strategy.run(lambda: tf.ones([neighbour.SIZE])), axis=None)
        carriers = [name for name, it in sys.modules["tfwire"].stats().items() if it["bytes_received"]]
        print(int(total[-1]), *carriers, *sys.argv[1:])
    """)
    job = run("-n", "2", "--transport", "tcp", path, "-n", "5")
    assert (job.returncode, sorted(job.stdout.splitlines())) == (
        0,
        [f"[worker {i}] 2 tcp -n 5" for i in (0, 1)],
    ), job.stderr


SELF_PORTRAIT = """
import sys
early = sorted({"random", "subprocess", "tfwire"} & set(sys.modules))
import atexit, multiprocessing, pickle, traceback

class Point:
    pass

if __name__ == "__main__":
    atexit.register(lambda: print("at exit", type(pickle.loads(pickle.dumps(Point())))))
    print(early, sys.argv, sys.orig_argv, sys.path, sys.flags, sys.warnoptions, sys._xoptions, __file__)
    print(__spec__ and __spec__.name, __package__, type(__loader__), len(traceback.extract_stack()))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(Point).__class__)
    sys.exit("the end")
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ["self.py", "-m", "x"],
        ["-OO", "-Wdefault", "-X", "utf8", "-uI", "self.py"],
        ["-Bm", "self", "--", "-n"],
    ],
    ids=" ".join,
)
def test_a_script_runs_as_under_python(tmp_path, arguments):
    (tmp_path / "self.py").write_text(SELF_PORTRAIT)
    command = [sys.executable, *arguments]
    plain, ours = (
        subprocess.run(it, cwd=tmp_path, capture_output=True, text=True)
        for it in (command, [*RUN, "-n", "1", *command])
    )
    assert "at exit <class '__main__.Point'>" in plain.stdout
    assert (ours.returncode, ours.stdout.replace("[worker 0] ", "")) == (1, plain.stdout)
    assert ours.stderr == "[worker 0] the end\ntfwire: worker 0 exited with 1\n"


@pytest.mark.parametrize(
    "command",
    [[sys.executable, "-I", "job.py"], ["-m", "job"], ["sh", "-c", f"PYTHONPATH= {sys.executable} job.py"]],
    ids=["isolated", "a module", "through a shell"],
)
def test_tfwire_is_registered_however_python_is_started(tmp_path, command):
    (tmp_path / "tensorflow.py").write_text("")
    (tmp_path / "job.py").write_text("""
import sys, tfwire
sys.path.insert(0, ".")
tfwire.register = lambda: print("registered")
import tensorflow
""")
    job = subprocess.run([*RUN, "-n", "1", *command], cwd=tmp_path, capture_output=True, text=True)
    assert job.stdout == "[worker 0] registered\n", job.stderr


def test_it_is_also_where_python_reads_no_pth_file_and_the_users_sitecustomize_still_runs(tmp_path):
    installed = Path(tfwire.__file__).parents[1]
    for path in [
        *installed.glob("tfwire"),
        *installed.glob("tfwire-*"),
        *installed.glob("_tfwire_startup.py"),
    ]:
        shutil.copytree(
            path, tmp_path / path.name, copy_function=os.symlink
        ) if path.is_dir() else shutil.copy(path, tmp_path)
    (tmp_path / "sitecustomize.py").write_text("OWNER = 'the user'")
    program = (
        "import sys, sitecustomize as it; print(it.OWNER, '_tfwire_startup' in sys.modules, sys.path[1])"
    )
    command = [sys._base_executable, *RUN[1:], "-n", "1", sys._base_executable, "-c", program]
    assert (
        subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, text=True)
        == f"[worker 0] the user True {tmp_path}\n"
    )


def test_output_is_labelled_in_whole_lines(script):
    path = script("""
        print("one", end="")
        time.sleep(0.2)
        print(" line\\nand no end", end="")
        print("complaint", file=sys.stderr)
    """)
    job = run("-n", "2", sys.executable, path)
    assert sorted(job.stdout.splitlines()) == [
        f"[worker {i}] {it}" for i in (0, 1) for it in ("and no end", "one line")
    ]
    assert sorted(job.stderr.splitlines()) == ["[worker 0] complaint", "[worker 1] complaint"]


def test_any_command_gets_tf_config_and_the_chiefs_end_is_the_jobs():
    program = 'case "$TF_CONFIG" in *\'"type": "chief"\'*) echo "$TF_CONFIG";; *) sleep 600;; esac'
    job = run("-n", "2", "--ps", "3", "--", "sh", "-c", program)
    config = json.loads(job.stdout.removeprefix("[chief 0] "))
    assert (job.returncode, config["rpc_layer"]) == (0, "grpc+wire")
    assert {role: len(set(tasks)) for role, tasks in config["cluster"].items()} == {
        "chief": 1,
        "worker": 2,
        "ps": 3,
    }


@pytest.mark.parametrize(("failure", "code"), [("sys.exit(7)", 7), ("os.kill(os.getpid(), 9)", 137)])
def test_the_first_failure_ends_the_job_with_its_code(script, failure, code):
    job = run("-n", "3", script(f"{failure} if index == 1 else time.sleep(600)"))
    assert job.returncode == code and job.stderr.startswith("tfwire: worker 1 ")


@pytest.mark.parametrize(("restarts", "code"), [("1", 3), ("2", 0)])
def test_all_tasks_are_restarted_as_often_as_allowed(script, tmp_path, restarts, code):
    path = script(f"""
        from pathlib import Path
        lives = [Path({str(tmp_path)!r}, str(i)) for i in (0, 1)]
        with lives[index].open("a") as mine:
            mine.write("x")
        while not lives[0].exists() or len(lives[0].read_text()) < len(lives[index].read_text()):
            time.sleep(0.01)
        sys.exit(3 if index == 1 and len(lives[1].read_text()) < 3 else 0)
    """)
    assert run("-n", "2", "--max-restarts", restarts, path).returncode == code
    assert [(tmp_path / name).read_text() for name in "01"] == ["x" * (int(restarts) + 1)] * 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_is_passed_on_and_leaves_no_process(script, number):
    path = script("""
        for stubborn in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stubborn, lambda number, _: print("ignoring", number))
        print(os.getpid(), subprocess.Popen(['sleep', '600']).pid)
        time.sleep(600)
    """)
    command = [*RUN, "-n", "2", "--grace", "1", "--max-restarts", "5", path]
    heed_ctrl_c = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c) as job:
        pids = [pid for _ in range(2) for pid in job.stdout.readline().split()[2:]]
        os.kill(job.pid, number)
        rest = job.stdout.read()
    if number != signal.SIGKILL:
        assert (job.returncode, rest.count(f"ignoring {number.value}")) == (128 + number, 2)
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert len(pids) == 4 and not any(map(is_running, pids))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "there is no command to run"),
        (["missing.py"], "cannot run missing.py: there is no such file"),
        (["no-such-program"], "cannot run no-such-program: No such file"),
        (["python3", "-uW", "error", "missing.py"], "cannot run missing.py: there is no such file"),
        (["-H", "localhost", "true"], "there are 2 workers, but the hosts have only 1 slots"),
        (["-H", "localhost", "-H", "127.0.0.1", "-n", "3", "true"], "the hosts have only 2 slots"),
        (["--hostfile", "missing", "true"], "cannot read the host file missing: No such file"),
        (["-x", "NOT_SET_ANYWHERE", "true"], "that variable is not set here"),
        (["--output-filename", "/dev/null", "true"], "cannot write /dev/null/rank.0/stdout"),
        (["--transport", "mpi", "true"], "must be started by mpirun"),
    ],
)
def test_a_job_that_cannot_start_says_why(arguments, message):
    job = run("-n", "2", *arguments)
    assert job.returncode == 1 and message in job.stderr


def test_each_job_has_a_secret_of_its_own_unless_it_is_given_one(monkeypatch):
    def secrets():
        return {
            line.split("] ")[1] for line in run("-n", "2", "printenv", "TFWIRE_SECRET").stdout.splitlines()
        }

    monkeypatch.delenv("TFWIRE_SECRET", raising=False)
    (first,), (second,) = secrets(), secrets()
    assert first != second and len(first) == 64
    monkeypatch.setenv("TFWIRE_SECRET", "open sesame")
    assert secrets() == {"open sesame"}
    shown = subprocess.check_output([*RUN[:-1], "info"], text=True)
    assert "TFWIRE_SECRET=(hidden)" in shown and "sesame" not in shown
