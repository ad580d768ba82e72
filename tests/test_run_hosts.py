"""Jobs on three hosts that are namespaces, over a real ssh."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

import hosts as rig
import tfwire
from manual import CACHE, blocks

TFWIRE = [sys.executable, "-m", "tfwire"]
RUN = [*TFWIRE, "run"]
ALL = ["-H", "node1,node2,node3"]
SUM = """
import socket, sys, tfwire
total = int(tfwire.Group().all_reduce(1))
carriers = sorted(name for name, it in tfwire.stats().items() if it["bytes_received"])
sys.stdout.write(f"<{socket.gethostname()} {total} {'+'.join(carriers)}>\\n")
"""


@pytest.fixture(scope="module")
def hosts():
    with rig.started() as started:
        yield started


def ranks(job):
    assert job.returncode == 0, job.stderr
    return sorted(re.findall("<(.*?)>", job.stdout))


KERAS = """
import hashlib, socket, time
import keras, numpy as np, tfwire
import horovod.tensorflow.keras as hvd

hvd.init()
x = np.random.default_rng(hvd.rank()).random((96, 4), "float32")
model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1, name="head")])
model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.2)), "mse")
sleep = lambda batch, logs: time.sleep(0.3 * (hvd.rank() == 2))
late = keras.callbacks.LambdaCallback(on_train_batch_begin=sleep)
callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), late]
losses = model.fit(x, x.sum(1), batch_size=8, epochs=2, callbacks=callbacks, verbose=0).history["loss"]
weights = hashlib.sha256(model.get_weights()[0]).hexdigest()
carriers = [name for name, it in tfwire.stats().items() if it["bytes_received"]]
print(f"<{socket.gethostname()} {hvd.cross_size()} {losses[1] < losses[0]} {carriers} {weights}>")
"""


def test_keras_trains_across_them_and_a_straggler_is_named_and_traced(hosts, tmp_path):
    (tmp_path / "train.py").write_text(KERAS)
    job = hosts.run(*RUN, *ALL, "--timeline", "trace.json", "train.py", cwd=tmp_path)
    weights = ranks(job)[0].split()[-1]
    assert ranks(job) == [f"node{n} 3 True ['tcp'] {weights}" for n in (1, 2, 3)]
    (share,) = re.findall(
        r"WARN: rank 2 on node3 keeps the others waiting: rank 0 has lost (\d+)%", job.stderr
    )
    assert int(share) >= 20

    events = json.loads((tmp_path / "trace.json").read_text())
    titles = {it["pid"]: it["args"]["name"] for it in events if it["name"] == "process_name"}
    assert titles == {rank: f"rank {rank} on node{rank + 1}" for rank in range(3)}
    long_waits = [it["pid"] for it in events if it["name"] == "waiting for rank 2" and it["dur"] > 100_000]
    assert long_waits.count(0) >= 15 and long_waits.count(1) >= 15 and 2 not in long_waits
    assert any("head/kernel" in it["name"] for it in events)
    hosts.assert_nothing_is_left()


def test_the_manuals_commands(hosts, tmp_path):
    commands, host_file = blocks("run.md", "On several machines")
    (tmp_path / "hosts.txt").write_text(host_file)
    (tmp_path / "train.py").write_text(SUM)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    job = hosts.run("sh", "-ec", commands, cwd=tmp_path, PATH=path)
    first, second = ["node1 4", "node2 4"] * 2, ["node1 5", "node2 5"] * 2 + ["node3 5"]
    assert [it.rsplit(" ", 1)[0] for it in ranks(job)] == sorted(first + second)
    assert ranks(job)[0] == "node1 4 shm+tcp"


def test_arguments_and_variables_arrive_as_typed_and_the_secret_is_on_no_command_line(hosts, tmp_path):
    folder = tmp_path / "a b'$(c)"
    folder.mkdir()
    (folder / "my job.py").write_text("""
import json, os, subprocess, sys
secret = os.environb[b"TFWIRE_SECRET"]
shown = secret in subprocess.check_output(["ps", "-eww", "-o", "args"])
seen = [os.environ.get(it) for it in ("GIVEN", "PASSED", "TF_EXAMPLE", "PRIVATE")]
print(json.dumps([sys.argv[1:], seen, os.getcwd(), len(secret), shown]))
""")
    arguments = ["", "a b", "$HOME `id`; *", "'\"\\\n", "-H", "é", os.fsdecode(b"\xff")]
    options = ["-p", "2222", "-i", "/run/keys/other", "-x", "GIVEN=a=$b c", "-x", "PASSED"]
    job = hosts.run(
        *RUN, "-H", "node2, root@node3", *options, "--output-filename", "logs", "my job.py", *arguments,
        cwd=folder, PASSED="'", TF_EXAMPLE="1", PRIVATE="1",
    )  # fmt: skip
    expected = json.dumps([arguments, ["a=$b c", "'", "1", None], str(folder), 64, False]) + "\n"
    assert sorted(job.stdout.splitlines(True)) == [f"[worker {n}] {expected}" for n in (0, 1)], job.stderr
    assert (folder / "logs/rank.1/stdout").read_text() == expected


def test_every_unfit_host_is_named_before_any_task_starts(hosts, tmp_path):
    (tmp_path / "job.py").write_text(f"open('{tmp_path}/started', 'w')")
    (tmp_path / "tfwire.py").write_text("__version__ = '0.0.7'")
    hosts.shell(f"""
        cp {tmp_path}/job.py /run/local
        ssh node2 cp {tmp_path}/*.py /run/local
    """)
    for options, messages in [
        (["-H", "node1,nowhere,stranger"], ["nowhere: ssh: Could not resolve", "stranger: Host key verif"]),
        (["-H", "node1,node2", "-p", "2222"], ["node2: root@node2: Permission denied"]),
        (["-H", "node1,node2,node3"], ["node3: cannot run /run/local/job.py: there is no such file"]),
        (
            ["-H", "node1,node2", "-x", "PYTHONPATH=/run/local"],
            [f"node2: it has tfwire 0.0.7, and this machine {tfwire.__version__}"],
        ),
        (["-H", "node1,192.0.2.9", "--start-timeout", "1"], ["192.0.2.9: it is not ready after 1 s"]),
    ]:
        job = hosts.run(*RUN, *options, "/run/local/job.py")
        assert job.returncode == 1 and "Traceback" not in job.stderr
        assert all(f"tfwire: cannot start on {it}" in job.stderr for it in messages), job.stderr
    assert not (tmp_path / "started").exists()

    hosts.shell("ssh node3 'echo pass > /run/local/job.py'")
    job = hosts.run(*RUN, *ALL, "/run/local/job.py")
    assert (job.returncode, job.stderr) == (
        0,
        "tfwire: warning: /run/local/job.py on node3 differs from that on node1\n",
    )
    hosts.assert_nothing_is_left()


BUSY = """
import os, socket, subprocess, sys, tfwire
group = tfwire.Group()
subprocess.Popen(["sleep", "600"])
if socket.gethostname() != "node1":
    # Unlike `setsid --fork`, this returns only once the daemon has its name.
    daemon = "import subprocess; subprocess.Popen(['sleep', '601'], start_new_session=True)"
    subprocess.run([sys.executable, "-S", "-c", daemon])
group.barrier()
print(os.getpid(), os.getppid())
while True:
    group.all_reduce(1.0, name="step")
"""


@pytest.mark.parametrize("fate", ["Ctrl-C", "a killed rank", "a killed launcher", "a killed ssh"])
def test_nothing_is_left_behind(hosts, fate):
    with hosts.start(*RUN, *ALL, sys.executable, "-c", BUSY) as job:
        pids = {int(line[8]): line.split()[2] for line in (job.stdout.readline() for _ in range(3))}
        assert hosts.commands().count("sleep 601") == 2
        if fate == "a killed rank":
            hosts.shell(f"kill -9 {pids[1]}")
        elif fate == "a killed ssh":
            hosts.shell("kill -9 $(pgrep --full '^ssh .* node3 exec')")
        else:
            hosts.signal(job, signal.SIGINT if fate == "Ctrl-C" else signal.SIGKILL)
        errors = job.communicate()[1]
    hosts.assert_nothing_is_left()
    if fate == "Ctrl-C":
        assert job.returncode == 130 and "[worker 2] KeyboardInterrupt" in errors
    elif fate == "a killed rank":
        assert job.returncode == 137 and "tfwire: worker 1 on node2 was ended by signal 9" in errors
        assert "[worker 0] tfwire WARN: the group has failed (lost rank 1" in errors
    elif fate == "a killed ssh":
        assert job.returncode != 0 and re.search("lost (node3|rank 2)", errors)


def test_a_job_is_restarted_with_a_trace_for_each_life(hosts, tmp_path):
    program = f"""{SUM}
import os
if socket.gethostname() == "node3" and not os.path.exists("failed"):
    open("failed", "w")
    sys.exit(5)
"""
    options = ["--max-restarts", "1", "--timeline", "trace.json"]
    job = hosts.run(*RUN, "-H", "node2,node3", *options, sys.executable, "-c", program, cwd=tmp_path)
    assert ranks(job) == ["node2 2 tcp"] * 2 + ["node3 2 tcp"] * 2
    assert "worker 1 on node3 exited with 5" in job.stderr
    for name in ("trace.json", "trace.restart1.json"):
        events = json.loads((tmp_path / name).read_text())
        assert sorted(it["pid"] for it in events if it.get("cat") == "collective") == [0, 1]


def test_names_may_resolve_late_or_to_loopback(hosts, tmp_path):
    """Two names mean 127.0.1.1 on their own hosts, and two are unknown at first."""
    (tmp_path / "sum.py").write_text(SUM)
    places = {"pod-0": "node2", "node1": "node1", "pod-2": "node3", "node3": "node3"}
    for order in (list(places), list(reversed(places))):
        script = "for f in /run/hosts/node?; do sed /pod-/d $f > names; cat names > $f; done\n"
        for index, name in enumerate(order):
            cluster = {"worker": [f"{it}:700{n}" for n, it in enumerate(order)]}
            (tmp_path / name).write_text(
                json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            )
            script += (
                f"ssh {places[name]} 'cd {tmp_path}; TF_CONFIG=$(cat {name}) {sys.executable} sum.py' &\n"
            )
        script += "sleep 2; printf '192.0.2.2 pod-0\\n192.0.2.3 pod-2\\n' | tee -a /run/hosts/node?; wait"
        job = hosts.run("sh", "-c", script, cwd=tmp_path)
        assert [it.split()[:2] for it in ranks(job)] == [[f"node{n}", "4"] for n in (1, 2, 3, 3)], job.stderr


@pytest.mark.parametrize(
    "mpirun",
    ["mpirun.openmpi", pytest.param(CACHE / "openmpi5/bin/mpirun", marks=pytest.mark.slow)],
    ids=["4", "5"],
)
def test_open_mpi_with_no_rank_on_its_own_machine(hosts, mpirun):
    options = ["--allow-run-as-root", "--bind-to", "none", "-H", "node2:2,node3:1"]
    job = hosts.run(mpirun, *options, sys.executable, "-c", SUM)
    assert [it.split()[:2] for it in ranks(job)] == [["node2", "3"], ["node2", "3"], ["node3", "3"]]
    assert ranks(job)[-1] == "node3 3 tcp"


def test_the_benchmark_points_out_a_slow_host(hosts):
    throttle = "ssh node3 /sbin/tc qdisc {} dev eth0 root tbf rate 40mbit burst 32kb latency 50ms"
    hosts.shell(throttle.format("add"))
    try:
        job = hosts.run(*TFWIRE, "bench", *ALL, "--sizes", "4,64KiB", "--rounds", "3", "--json")
    finally:
        hosts.shell(throttle.format("del"))
    assert "tfwire: ranks 1 and 2 (3 of 3)" in job.stderr, job.stderr
    found = json.loads(job.stdout)
    assert [(it["bytes"], it["carried_by"]) for it in found["all_reduce"]] == [(4, ["tcp"]), (65536, ["tcp"])]
    assert [(it["hosts"], it["transport"], "bandwidth" in it["slow"]) for it in found["pairs"]] == [
        (["node1", "node2"], "tcp", False),
        (["node1", "node3"], "tcp", True),
        (["node2", "node3"], "tcp", True),
    ]


@pytest.mark.slow
def test_the_manuals_benchmark(hosts):
    command, _ = blocks("monitoring.md", "Measuring the network")
    job = hosts.run("sh", "-ec", command, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    assert re.search(r"(?s)\n64 MiB .*rank 1 \(node2\) and rank 2 \(node3\) +tcp", job.stdout), job.stderr
