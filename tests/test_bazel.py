"""docs/bazel.md, from a second workspace. It needs Bazel 7: `scripts/require.sh full` gets it."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from manual import ROOT, blocks, checkout, refusal, run
from tfwire import _shim, _tasks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
MODULE, WORKSPACE = blocks("bazel.md", "Depending on it")
(SETTINGS,) = blocks("bazel.md", "Settings")
BUILD, RUN = blocks("bazel.md", "A C++ program")
C_PROGRAMS = """
cc_binary(name = "static", srcs = ["fetch.c"], deps = ["@tfwire//:tfwire"])
cc_binary(name = "shared", srcs = ["fetch.c"], deps = ["@tfwire//:tfwire_shared"])
"""


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """A folder with a checkout of tfwire in it, and the stand-ins for what Bazel would download."""
    folder = tmp_path_factory.mktemp("bazel")
    checkout(folder / "tfwire")
    assert shutil.which("bazel"), "Bazel 7 is not on the PATH"
    with pytest.MonkeyPatch.context() as patch:
        # conda-forge's Bazel has its JDK beside it, and is told so only in an activated environment.
        if (jdk := Path(shutil.which("bazel")).resolve().parents[1] / "lib/jvm/bin/java").exists():
            patch.setenv("JAVA_HOME", str(jdk.parents[1]))
        with workspace(folder / "empty", {"WORKSPACE": ""}, None) as empty:
            base = run("bazel info --noenable_bzlmod install_base 2> /dev/null", empty).strip()
        run(f"{ROOT}/tests/rigs/bazel-offline.sh offline {base}", folder)
        yield folder


@contextlib.contextmanager
def workspace(folder, files, kind):
    options = f"startup --output_base={folder}.output\n"
    if kind:
        options += f"import {folder.parent}/offline/{kind}.bazelrc\n"
    for name, text in (files | {".bazelrc": options + files.get(".bazelrc", "")}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    try:
        yield folder
    finally:
        run("bazel shutdown", folder)


@pytest.fixture(scope="module", params=["bzlmod", "workspace"])
def user(request, parent):
    files = {"MODULE.bazel": MODULE} if request.param == "bzlmod" else {"WORKSPACE": WORKSPACE}
    files |= {".bazelrc": SETTINGS, "BUILD": BUILD + C_PROGRAMS}
    files |= {it.name: it.read_text() for it in ROOT.glob("examples/*/*.c*")}
    with workspace(parent / request.param, files, request.param) as folder:
        yield folder


# For what is slow, and does not depend on how the workspace found tfwire.
once = pytest.mark.parametrize("user", ["bzlmod"], indirect=True)


def carriers(printed):
    """The transports over which the program's tensor came, if it came whole."""
    assert "The mean of 262144 values is -9\n" in printed
    stats = json.loads(re.search(r"(?ms)^\{.*\}$", printed)[0])
    return [name for name, it in stats.items() if it["bytes_received"] >= 4 << 18]


def addresses():
    return " ".join(_tasks.local_cluster(worker=2)["worker"])


def test_a_program_without_python_moves_a_tensor_between_two_servers(user):
    run("bazel build :two_servers", user)
    assert carriers(run(RUN.replace("localhost:2222 localhost:2223", addresses()), user)) == ["shm"]
    assert carriers(run(f"bazel-bin/two_servers grpc+seastar {addresses()}", user)) == ["tcp"]
    assert not re.search("libtfwire|libpython", run("ldd bazel-bin/two_servers", user))


@once
def test_the_transports_of_its_targets_are_linked_in(user):
    run("bazel build :two_servers", user)
    mpirun = "mpirun.openmpi --allow-run-as-root -n 1"
    assert carriers(run(f"{mpirun} bazel-bin/two_servers grpc+mpi {addresses()}", user)) == ["mpi"]
    in_guest = f"{ROOT}/tests/rigs/rdma-vm.sh bazel-bin/two_servers grpc+verbs 192.0.2.1:2222 192.0.2.1:2223"
    assert carriers(run(in_guest, user, RDMA_VM_CPU="Haswell-v4")) == ["verbs"]


def test_the_shim_loads_into_tensorflow(user):
    (script,) = blocks("bazel.md", "The loadable shim")
    assert run(script, user).splitlines()[-1] == "grpc+wire"


def test_the_c_library_needs_no_tensorflow(user):
    for name in ("static", "shared"):
        assert "float32[3]: 1 2 3" in run(f"bazel run :{name}", user, TENSORFLOW_DIR="/absent")
        assert ("libtfwire.so.0 " in run(f"ldd bazel-bin/{name}", user)) == (name == "shared")


def test_every_target_in_the_manual_builds_or_says_why_not(user):
    table = (ROOT / "docs/bazel.md").read_text().partition("## Targets")[2].partition("\n## ")[0]
    names = set(re.findall(r"`(\w[\w.]*)`", " ".join(re.findall(r"(?m)^\|(.*?)\|", table))))
    assert "gdr_server_lib" in names
    for transport in ("ucx", "zmq"):
        names.remove(f"{transport}_server_lib")
        said = refusal(f"bazel build @tfwire//:{transport}_server_lib", user)
        assert f"without {transport}: it was not asked for; TF_NEED_{transport.upper()}=1" in said
    run("bazel build " + " ".join(f"@tfwire//:{name}" for name in names), user)


def test_the_saved_configuration_picks_the_tensorflow(user, parent):
    wheel = parent / "another/tensorflow"
    if not wheel.exists():
        wheel.mkdir(parents=True)
        for part in _shim.TensorFlow.find().folder.iterdir():
            (wheel / part.name).symlink_to(part)
    where = """bazel build --nobuild @tfwire//:tensorflow
        readlink $(bazel info output_base)/external/*tfwire_tensorflow/include"""
    try:
        run(f"TENSORFLOW_DIR={wheel} TF_NEED_UCX=0 TF_NEED_ZMQ=0 ./configure", parent / "tfwire")
        assert f"{wheel}/include\n" in run(where, user)
    finally:
        shutil.rmtree(parent / "tfwire/.cargo")
    assert f"{wheel}/include\n" not in run(where, user)
    assert "/absent, which is no folder" in refusal(where, user, TENSORFLOW_DIR="/absent")


@once
def test_a_change_to_the_rust_source_is_built(user, parent):
    source = parent / "tfwire/ffi/src/lib.rs"
    before, times = source.read_text(), source.stat()
    run("bazel build :static", user)
    try:
        source.write_text(before + 'compile_error!("it was changed");\n')
        assert "it was changed" in refusal("bazel build :static", user)
    finally:
        source.write_text(before)
        os.utime(source, ns=(times.st_atime_ns, times.st_mtime_ns))


@pytest.mark.parametrize("kind", ["bzlmod", "workspace"])
def test_the_checkout_is_a_workspace_itself(kind, parent):
    with workspace(checkout(parent / f"own-{kind}"), {".bazelrc": SETTINGS}, kind) as root:
        run("bazel build :tfwire", root)
        # Once more, now that Bazel's own links lead to a second Cargo.toml.
        assert "completed successfully" in run("bazel build --nobuild //...", root, TF_NEED_ZMQ=0)


def mock_source_tree(extra):
    """TensorFlow's labels and nothing behind them, with `extra` among the deps of grpc_runtime."""
    files = {"tensorflow/core/distributed_runtime/rpc/grpc_server_lib.cc": ""}
    labels = re.findall(r'"@org_tensorflow//(.*):(.*)"', (ROOT / "bazel/tensorflow_source.BUILD").read_text())
    for package, name in labels:
        files[f"{package}/BUILD"] = files.get(f"{package}/BUILD", "") + f'cc_library(name = "{name}")\n'
    runtime = f'cc_library(name = "grpc_runtime", deps = [":grpc_server_lib",\n{extra}])\n'
    files["tensorflow/core/distributed_runtime/rpc/BUILD"] += runtime
    return files


def test_the_recipe_for_a_source_build_links_the_shim_to_the_trees_own_targets(parent):
    dependency, command = blocks("bazel.md", "In a TensorFlow source build")
    files = mock_source_tree(dependency) | {"WORKSPACE": f'workspace(name = "org_tensorflow")\n{WORKSPACE}'}
    with workspace(parent / "tensorflow", files | {".bazelrc": SETTINGS}, "workspace") as tree:
        run(command.replace("bazel build", "bazel build --nobuild"), tree)
        path = "'somepath(@tfwire//:shim, //tensorflow/core/distributed_runtime/rpc:grpc_server_lib)'"
        assert "rpc:grpc_server_lib\n" in run(f"bazel query {path} 2> /dev/null", tree, TENSORFLOW_DIR=".")

    outside = f'local_repository(name = "org_tensorflow", path = "../tensorflow")\n{WORKSPACE}'
    with workspace(parent / "serving", {"WORKSPACE": outside, "BUILD": ""}, "workspace") as user:
        found = run("bazel query 'deps(@tfwire//:tensorflow, 2)'", user, TENSORFLOW_DIR="../tensorflow")
        assert "@org_tensorflow//tensorflow/core:framework\n" in found
