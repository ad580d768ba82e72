"""The manual's examples run, its links lead somewhere, and the errors that it quotes exist.

The pages on installing, Bazel and containers have tests of their own.
"""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from cards import Card
from manual import ROOT, blocks, checkout, run
from tfwire._bench import pulls

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
slow = pytest.mark.slow


def without_blocks(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def test_every_example_belongs_to_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    untested = []
    for page in PAGES:
        for language, title in re.findall(r"(?ms)^```(\w*)\n.*?^```$|^#+ ([^\n]*)", page.read_text()):
            if title:
                call = f'blocks("{os.path.relpath(page, DOCS)}", "{title}")'
            elif language != "text" and call not in tests:
                untested.append(call)
    assert untested == []


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"(?m)^#+ (.*)", without_blocks(page))
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken, linked = [], {ROOT / "README.md"}
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", without_blocks(page)):
            target = (page.parent / file).resolve() if file else page
            linked.add(target)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == [] and set(PAGES) <= linked


def test_the_errors_that_are_quoted_exist():
    source = run("git ls-files '*.rs' '*.py' '*.cc' ':!*tests/*' | xargs cat", ROOT)
    quoted = re.findall(r"(?m)^\| `([^`]* [^`]*)`", (DOCS / "troubleshooting.md").read_text())
    tensorflows_own, put_together = "No server factory registered", "over tcp (not shm:"
    missing = [it for it in quoted if it not in source and not it.startswith((tensorflows_own, put_together))]
    assert len(quoted) > 10 and missing == []


def test_what_is_quoted_from_the_source_is_there():
    (suite,), (export,) = (
        blocks("writing-a-transport.md", "The suite"),
        blocks("writing-a-transport.md", "The plug-in table"),
    )
    assert suite in (ROOT / "examples/unix-transport/tests/conformance.rs").read_text()
    assert export in (ROOT / "examples/unix-transport/src/lib.rs").read_text()
    (tunables,) = blocks("performance.md", "Pulling tensors")
    assert tunables.split() == [f"{name}={value}" for name, value in pulls.TUNED_MALLOC.items()]


def test_the_first_commands_are_those_of_ci_and_the_demo():
    (script,) = blocks("../README.md", "tfwire")
    planned = run(script.replace("make ", "make --dry-run "), ROOT)
    assert (
        "tfwire demo" in planned and "pytest" in planned and " lint test " in (ROOT / ".ci/run").read_text()
    )


@pytest.fixture
def reader(tmp_path):
    """Runs commands beside the programs that it is given, on hosts whose ports are all free."""

    def follow(script, *rig, variables=None, **programs):
        for name, text in programs.items():
            (tmp_path / f"{name}.py").write_text(text)
        (tmp_path / "script").write_text(script)
        path = f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"
        as_root = dict.fromkeys(["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"], 1)
        command = f"timeout 500 {ROOT}/tests/rigs/two-hosts.sh {' '.join(rig)} bash -e script"
        return run(command, tmp_path, PATH=path, **as_root, **variables or {})

    return follow


@slow
@pytest.mark.parametrize(
    ("example", "expected"),
    [
        (blocks("../README.md", "TensorFlow's own servers"), "\n4000000\n"),
        (blocks("input.md", "Prefetching to a device"), "[0, 1, 2, 3, 4]"),
        (blocks("input.md", "The tf.data service"), "[0, 1, 2, 3, 4]"),
        (blocks("migrating.md", "From tensorcom, nvda-zmq-op and zmq_ops"), "(32, 8)"),
        (blocks("formats.md", "Formats"), "(2, 3)"),
    ],
    ids=["README", "prefetching", "service", "tensorcom", "pyzmq"],
)
def test_a_program(reader, example, expected):
    assert expected in reader("python example.py", example="".join(example))


@slow
@pytest.mark.parametrize(
    ("example", "expected"),
    [
        (blocks("tensorflow.md", "Using tfwire with TensorFlow"), "workers: 2"),
        (blocks("../README.md", "Keras 3 on several ranks"), "slope 3.0"),
        (blocks("collectives.md", "Collectives"), "slope 3.0"),
        (blocks("keras.md", "With the collectives"), "slope 3.0"),
        (blocks("keras.md", "Under a strategy"), "slope 3.0"),
        (blocks("groups.md", "Collectives without TensorFlow"), "mean 0.5 of ranks [0 1]"),
        (blocks("migrating.md", "From tensorflow/networking"), "total 3"),
    ],
    ids=["strategy", "README", "collectives", "Keras", "Keras under a strategy", "groups", "mpi_collectives"],
)
def test_a_program_on_two_ranks(reader, example, expected):
    assert reader("tfwire run -n 2 example.py", example="".join(example)).count(expected) == 2


@slow
@pytest.mark.parametrize(
    ("example", "ending", "expected"),
    [
        (blocks("elastic.md", "Elastic training"), "print(state.epoch, 'epochs')", "3 epochs"),
        (blocks("elastic.md", "Every sample once"), "print(400 < mean.numpy() < 600)", "True"),
        (blocks("elastic.md", "Without TensorFlow"), "", "[100. 100. 100. 100.]"),
    ],
    ids=["Keras", "sampler", "Group"],
)
def test_an_elastic_program_outlives_its_first_rank(reader, example, ending, expected):
    # Rank 0 dies at its twentieth commit.
    fault = """
import os, tfwire._ranks as ranks
def ask(*arguments, calls=[], original=ranks.is_true_anywhere):
    calls.append(1)
    if len(calls) == 20 and os.environ["TFWIRE_ELASTIC_TASK"] == "0":
        os.kill(os.getpid(), 9)
    return original(*arguments)
ranks.is_true_anywhere = ask
"""
    printed = reader("tfwire run -n 4 --min-np 2 example.py", example="".join([fault, *example, ending]))
    assert printed.count(expected) == 3 and "gone: worker 0" in printed


@slow
def test_a_lost_rank_is_named(reader):
    (example,) = blocks("failures.md", "Failures and security")
    assert "lost [1]" in reader("tfwire run -n 2 example.py", example=example)


@slow
def test_a_table_resumes_on_other_ranks(reader):
    (example,) = blocks("embedding-saving.md", "Saving and serving embedding tables")
    printed = reader("tfwire run -n 2 example.py; tfwire run -n 3 example.py", example=example)
    assert re.findall(r"from step (\d+)", printed) == ["0"] * 2 + ["100"] * 3


@slow
def test_tables_train_and_resume(reader):
    (train,), (save,) = (
        blocks("embedding.md", "Embedding tables"),
        blocks("embedding-saving.md", "Checkpoints"),
    )
    printed = reader("tfwire run -n 2 example.py\n" * 2, example=f"{train}{save}print('from step', step)")
    assert re.findall(r"from step (\d)", printed) == ["0", "0", "1", "1"]


@slow
def test_tables_in_an_elastic_job_resume_on_other_ranks(reader):
    (example,) = blocks("embedding-saving.md", "In an elastic job")
    commands = "tfwire run -n 2 --min-np 1 example.py; tfwire run -n 3 --min-np 1 example.py"
    printed = reader(commands, example=f"{example}print('at step', state.step)")
    assert printed.count("at step 25") == 5 and "resuming from the save of commit 20 in saves" in printed


@slow
def test_tables_in_keras_resume_on_other_ranks(reader):
    (example,) = blocks("embedding-keras.md", "Embedding tables in Keras")
    printed = reader("tfwire run -n 2 example.py; tfwire run -n 3 example.py; ls served", example=example)
    assert "Epoch 4/4" in printed and "saved_model.pb" in printed


@slow
def test_a_stream(reader):
    producer, trainer = blocks("input.md", "Input")
    printed = reader("python producer.py & python trainer.py; wait $!", producer=producer, trainer=trainer)
    assert re.findall(r"label (\d)", printed) == list("0123456789")


@slow
def test_filling_in_place(reader):
    (producer,), (_, trainer) = blocks("input.md", "Filling arrays in place"), blocks("input.md", "Input")
    printed = reader("python producer.py & python trainer.py; wait $!", producer=producer, trainer=trainer)
    assert re.findall(r"label (\d)", printed) == list("0123456789")


@slow
def test_epochs(reader):
    producer, trainer = blocks("input.md", "Epochs")
    command = "python producer.py & python producer.py & python trainer.py; wait"
    printed = reader(command, producer=producer, trainer=trainer)
    assert re.findall(r"epoch of (.*)", printed) == [str([epoch] * 20) for epoch in range(3)]


@slow
def test_the_vector_engine(reader, tmp_path):
    (example,) = blocks("transports/ve.md", "Run")
    variables = " ".join(f"{name}={value}" for name, value in Card.build(tmp_path).variables.items())
    example += "print(on_card.backing_device, next(iter(dataset)).backing_device)"
    assert reader(f"{variables} python example.py", example=example).count("/device:VE:0") >= 2


TRAIN = """
import socket, sys, tensorflow as tf, tfwire, tfwire.collectives as hvd
hvd.init()
total = int(hvd.allreduce(tf.ones([1 << 16], tf.int32), op=hvd.Sum)[0])
carriers = [name for name, it in tfwire.stats().items() if it["bytes_received"]]
sys.stdout.write(f"<{socket.gethostname()} {total} {'+'.join(carriers)}>")
"""
OPEN_MPI, MPICH, SRUN = blocks("run.md", "With another launcher")[0].splitlines()


def ranks(printed):
    return sorted(re.findall(r"<(node.*?)>", printed))


@slow
def test_tfwire_run(reader):
    (script,) = blocks("run.md", "On one machine")
    assert ranks(reader(script, train=TRAIN)) == ["node1 4 shm"] * 4


@slow
@pytest.mark.parametrize(
    ("script", "mpi", "rig"),
    [(OPEN_MPI, "openmpi", []), (MPICH, "mpich", []), (SRUN, "openmpi", ["--slurm"])],
    ids=["Open MPI", "MPICH", "Slurm"],
)
def test_a_launcher_starts_ranks_on_two_hosts(reader, tmp_path, script, mpi, rig):
    (tmp_path / "mpirun").write_text(f'#!/bin/sh\nexec mpirun.{mpi} "$@"')
    (tmp_path / "mpirun").chmod(0o755)
    assert ranks(reader(script, *rig, train=TRAIN)) == [f"node{n} 4 shm+tcp" for n in (1, 1, 2, 2)]


@slow
def test_the_pods_of_an_indexed_job(reader, tmp_path):
    (tmp_path / "pod").write_text(blocks("run.md", "With another launcher")[1])
    script = "ssh node2 JOB_COMPLETION_INDEX=1 bash pod & JOB_COMPLETION_INDEX=0 bash pod; wait $!"
    assert ranks(reader(script, train=TRAIN)) == ["node1 2 tcp", "node2 2 tcp"]


@slow
@pytest.mark.parametrize(
    ("example", "transport"),
    [
        (blocks("transports.md", "Transports"), "tcp"),
        (blocks("transports/ucx.md", "UCX (`grpc+ucx`)"), "ucx"),
        (blocks("transports/zmq.md", "ZeroMQ (`grpc+zmq`)"), "zmq"),
    ],
    ids=["tcp", "ucx", "zmq"],
)
def test_a_named_transport_carries_a_job(reader, example, transport):
    assert ranks(reader("".join(example), train=TRAIN)) == [f"node1 2 {transport}"] * 2


@slow
def test_settings_are_shown(reader):
    (script,) = blocks("settings.md", "Settings")
    assert re.search(r"TFWIRE_POOL_CAP\W+4 ?GiB", reader(script))


@slow
def test_mpi_carries_a_job(reader):
    (script,) = blocks("transports/mpi.md", "Run")
    variables = {"TFWIRE_TRANSPORTS": "mpi", "OMPI_MCA_rmaps_base_oversubscribe": 1}
    assert ranks(reader(script, variables=variables, train=TRAIN)) == ["node1 4 mpi"] * 4


@slow
def test_a_job_is_traced_and_benchmarked(reader, tmp_path):
    (script,) = blocks("monitoring.md", "The timeline")
    assert (
        len(ranks(reader(script, train=TRAIN))) == 4
        and "moving bytes" in (tmp_path / "trace.json").read_text()
    )
    (example,) = blocks("monitoring.md", "Statistics")
    assert "mostly for rank 1" in reader("tfwire run -n 2 example.py", example=example)


@slow
def test_a_secret_and_tls(reader):
    (script,) = blocks("failures.md", "Security")
    printed = reader(f"{script}tfwire run -n 2 --transport tcp train.py", train=TRAIN)
    assert ranks(printed) == ["node1 2 tcp"] * 2


@slow
def test_the_first_steps_of_troubleshooting(reader):
    (script,) = blocks("troubleshooting.md", "Troubleshooting")
    assert re.search(r"(?s)shm +usable.*grpc\+tcp.*\n1 MiB ", reader(script))


@slow
def test_a_plug_in_is_built_and_used(tmp_path):
    (script,) = blocks("writing-a-transport.md", "Writing a transport")
    target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
    (checkout(tmp_path) / "target").symlink_to(target)
    script = script.replace("--transports unix", "--transports unix --sizes 1MiB")
    assert "grpc+unix" in run(script, tmp_path, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")


@slow
@pytest.mark.parametrize(
    ("example", "library", "needed"),
    [
        (blocks("transports/mpi.md", "Needs"), "mpich/release/libtfwire_mpi.so", ["libmpich"]),
        (blocks("transports.md", "Plug-ins"), "release/libtfwire.so", ["libibverbs", "libucp", "libmpi."]),
    ],
    ids=["MPICH", "linked in"],
)
@pytest.mark.timeout(1800)
def test_another_build(tmp_path, example, library, needed):
    run("".join(example), checkout(tmp_path), CARGO_TARGET_DIR=tmp_path / "target")
    linked = run(f"readelf --dynamic target/{library}", tmp_path)
    shutil.rmtree(tmp_path / "target")
    assert all(name in linked for name in needed)
