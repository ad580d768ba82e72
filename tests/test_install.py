"""docs/install.md: the wheel, the sdist and a git URL, in clean environments outside the checkout."""

import json
import os
import shutil
import sys
import venv
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from manual import ROOT, attempt, blocks, checkout, refusal, run
from tfwire import _shim, _tasks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
FROM_SOURCE, AHEAD_OF_TIME = blocks("install.md", "From source")
MAKE_DIST, FROM_WHEEL = blocks("install.md", "The wheel")
# Both builds of TensorFlow, since one shim serves `tensorflow` and `tensorflow-cpu`.
OLDER, NEWER, UNTESTED = "tensorflow-cpu==2.21.*", "tensorflow==2.22.*", "tensorflow-cpu==2.20.*"
ACROSS = """
import sys, tensorflow as tf, tfwire, tfwire.collectives as hvd
hvd.init()
print("sum", hvd.allreduce(tf.ones(1 << 18) * (hvd.rank() + 1), op=hvd.Sum).numpy().mean())
server = tf.distribute.Server({"worker": sys.argv[1:]}, "worker", hvd.rank(), protocol="grpc+shm")
with tf.Graph().as_default(), tf.compat.v1.Session(server.target) as session:
    with tf.device(f"/job:worker/task:{1 - hvd.rank()}"):
        there = tf.Variable(tf.fill([1 << 18], 7.0))
    with tf.device(f"/job:worker/task:{hvd.rank()}"):
        here = tf.reduce_mean(there)
    session.run(there.initializer)
    print("pulled", session.run(here))
hvd.barrier()
print("on gRPC", tfwire.stats()["grpc"]["bytes_received"])
"""


@dataclass
class Environment:
    folder: Path
    tensorflow: set[str]
    """What was installed before tfwire."""

    def bare(self):
        """The variables of a machine with no Rust, no compiler and no folder to cache in."""
        return {"PATH": f"{self.folder}/bin:{self.folder}/tools", "TFWIRE_CACHE_DIR": "/dev/null/cache"}

    def with_compilers(self):
        path = f"{self.folder}/bin:{os.environ['PATH']}"
        return {"PATH": path, "TFWIRE_CACHE_DIR": self.folder / "cache"}

    def packages(self):
        return set(run(f"{self.folder}/bin/pip list --format freeze 2> /dev/null").split())

    def clean(self):
        assert self.tensorflow <= self.packages(), "installing tfwire changed a package"
        if names := [it.partition("==")[0] for it in self.packages() - self.tensorflow]:
            run(f"{self.folder}/bin/pip uninstall -qy {' '.join(names)}")
        # pip leaves what `tfwire build --in-package` wrote.
        for rest in self.folder.glob("lib/*/site-packages/tfwire"):
            shutil.rmtree(rest)


@pytest.fixture(scope="module")
def environments(tmp_path_factory):
    """Each TensorFlow is installed once, and removed at the end: it takes 2 GB."""
    made = {}
    yield made, tmp_path_factory
    for environment in made.values():
        shutil.rmtree(environment.folder)


@pytest.fixture
def beside(environments):
    """Gives an environment that holds a TensorFlow and nothing else."""
    made, folders = environments

    def give(requirement):
        if requirement not in made:
            folder = folders.mktemp("env")
            venv.create(folder, with_pip=True)
            run(f"bin/pip install -q --no-compile '{requirement}'", folder)
            (folder / "tools").mkdir()
            for tool in ("bash", "env"):
                (folder / "tools" / tool).symlink_to(shutil.which(tool))
            made[requirement] = Environment(folder, Environment(folder, set()).packages())
        return made[requirement]

    yield give
    for environment in made.values():
        environment.clean()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A checkout with its distributions built."""
    folder = checkout(tmp_path_factory.mktemp("checkout"))
    run(MAKE_DIST, folder)
    return folder


def briefly(script):
    return script.replace("tfwire demo", "cd /\ntfwire demo --steps 10")


def trained(printed):
    return "shm (" in printed and "the same weights" in printed


def test_the_wheel_holds_the_plugins_a_shim_for_each_version_and_nothing_for_tests(root):
    (wheel,) = root.glob("dist/tfwire-*-cp310-abi3-manylinux_2_*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    libraries = [Path(name).name for name in names if ".so" in Path(name).suffixes]
    shims = [name.split("-")[1] for name in libraries if name.startswith("shim-")]
    assert shims == [f"tf{version}" for version in _shim.SUPPORTED] and "tfwire/py.typed" in names
    assert {name for name in libraries if not name.startswith("shim-")} == {
        "_extension.abi3.so",
        "libtfwire.so",
        "libtfwire.so.0",
        *(f"libtfwire_{name}.so" for name in ("mpi", "ucx", "verbs", "zmq")),
    }


@pytest.mark.parametrize("tensorflow", [OLDER, NEWER])
def test_the_wheel_trains_with_no_compiler_and_nowhere_to_write(tensorflow, root, beside):
    printed = run(briefly(FROM_WHEEL), root, **beside(tensorflow).bare())
    assert trained(printed) and "compiling" not in printed


def test_a_type_checker_reads_the_installed_package(root, beside, tmp_path):
    environment = beside(NEWER)
    run(FROM_WHEEL.splitlines()[0], root, **environment.bare())
    (tmp_path / "user.py").write_text('import tfwire\ntfwire.stats()["shm"]["bytes_snet"]\n')
    mypy = f"{sys.executable} -m mypy --python-executable {environment.folder}/bin/python user.py"
    assert 'has no key "bytes_snet"' in refusal(mypy, tmp_path)


def test_the_two_versions_of_tensorflow_share_a_cluster(root, beside, tmp_path):
    (tmp_path / "across.py").write_text(ACROSS)
    ranks, servers = _tasks.local_cluster(worker=2), " ".join(_tasks.local_cluster(worker=2)["worker"])
    commands = []
    for index, environment in enumerate(map(beside, (OLDER, NEWER))):
        run(FROM_WHEEL.splitlines()[0], root, **environment.bare())
        config = json.dumps({"cluster": ranks, "task": {"type": "worker", "index": index}})
        commands.append(
            f"TF_CONFIG='{config}' timeout 300 {environment.folder}/bin/python across.py {servers}"
        )
    printed = run(f"{commands[1]} & {commands[0]}; wait $!", tmp_path).splitlines()
    assert [printed.count(line) for line in ("sum 3.0", "pulled 7.0", "on gRPC 0")] == [2, 2, 2], printed


@pytest.mark.parametrize("source", ["folder", "sdist", "git"])
def test_a_source_install_trains(source, root, beside):
    if source == "git":
        run(
            "git init -q; git add .; git -c user.name=Test -c user.email=test@localhost commit -qm Test", root
        )
    place = {"folder": ".", "sdist": "dist/tfwire-*.tar.gz", "git": f"git+{root.as_uri()}"}[source]
    environment = beside(OLDER)
    script = briefly(FROM_SOURCE).replace("install .", f"install {place}")
    assert trained(run(script, root, **environment.with_compilers()))
    assert len(list(environment.folder.glob("cache/shim-tf2.21-*.so"))) == 1


def test_on_another_tensorflow_the_shim_is_compiled_or_the_error_says_why(root, beside):
    environment = beside(UNTESTED)
    run(FROM_WHEEL.splitlines()[0], root, **environment.bare())
    variables = environment.with_compilers()
    said = refusal("tfwire demo", **variables | {"PATH": environment.bare()["PATH"]})
    assert "(tfwire is tested on 2.21 and 2.22 only) needs a C++ compiler: install g++" in said

    built = attempt(AHEAD_OF_TIME, **variables)
    print(built.stdout)
    assert built.returncode == 0 and "tested on 2.21 and 2.22 only" in built.stdout
    assert trained(run("tfwire demo --steps 10", **environment.bare()))


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CARGO": "false"}, "building from source needs Rust"),
        ({"TFWIRE_SHIP_SHIMS": "/absent"}, "TFWIRE_SHIP_SHIMS is /absent, which holds no shim"),
        ({"MPI_HOME": "/absent"}, "cannot build mpi: MPI_HOME is /absent"),
    ],
)
def test_a_wheel_that_cannot_be_built_says_why(variables, message, tmp_path):
    command = f"{sys.executable} -m pip wheel --no-deps --no-build-isolation {ROOT}"
    assert message in refusal(command, tmp_path, **variables)
