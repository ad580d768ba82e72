"""./configure, in a copy of the checkout, against the libraries that `make test` installs."""

import json
import os
import pty
import re
import select
import shutil
import subprocess
import sys

import pytest

from manual import blocks, checkout, refusal, run
from tfwire import _shim

ALL = {"shm", "tcp", "verbs", "ucx", "mpi", "zmq"}


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return checkout(tmp_path_factory.mktemp("checkout"))


@pytest.fixture
def root(copy, monkeypatch):
    for name in [
        name for name in os.environ if re.match("TF_NEED_|MPI_HOME|MPICC|UCX_HOME|TENSORFLOW_", name)
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PYTHON", sys.executable)
    shutil.rmtree(copy / ".cargo", ignore_errors=True)
    return copy


def section(printed, title):
    rows = re.search(rf"(?m)^{title}\n((?:  .*\n)*)", printed)
    return dict(row.split(maxsplit=1) for row in rows[1].splitlines()) if rows else {}


def saved(root):
    """As the builds read it."""
    script = "import json; from tfwire_build import saved; print(json.dumps(saved.variables()))"
    return json.loads(run(f'"$PYTHON" -B -c "{script}"', root / "python"))


def test_it_says_what_will_be_built_and_why_not_the_rest(root):
    (script,) = blocks("install.md", "configure")
    printed = run(script, root)
    assert set(section(printed, "Will be built")) == ALL - {"ucx"} and "[Y/n]" not in printed
    assert section(printed, "Left out") == {"ucx": "TF_NEED_UCX is off"}
    tensorflow = _shim.TensorFlow.find()
    assert section(printed, "Found")["TensorFlow"] == f"{tensorflow.version} ({tensorflow.folder.resolve()})"
    assert "driver" in section(printed, "Found")["CUDA"]
    assert [saved(root)[f"TF_NEED_{name}"] for name in ("UCX", "MPI")] == ["0", "1"]


def test_cargo_and_cmake_read_what_was_saved(root):
    run("./configure", root, MPICC="mpicc.mpich")
    crate = root / "probe"
    (crate / "src").mkdir(parents=True)
    (crate / "Cargo.toml").write_text('[package]\nname = "probe"\nedition = "2024"\n[workspace]\n')
    (crate / "src/main.rs").write_text('fn main() { print!("{}", env!("MPICC")) }')
    assert run("cargo run -q --target-dir target", crate) == shutil.which("mpicc.mpich")
    printed = run(f"cmake -S ffi/tensorflow -B build -DTFWIRE_LIBRARY={_shim.LIBRARY}", root)
    assert f"TensorFlow: {_shim.TensorFlow.find().folder.resolve()}\n" in printed


@pytest.mark.parametrize(("mpi", "name"), [("openmpi", "Open MPI"), ("mpich", "MPICH")])
def test_the_mpi_is_that_of_mpirun_or_of_mpi_home(mpi, name, root, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/mpirun").symlink_to(shutil.which(f"mpirun.{mpi}"))
    headers = re.search(r"-I(\S+)", run(f"mpicc.{mpi} -show"))[1]
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/include").symlink_to(headers)
    path = f"{tmp_path}/bin:{os.environ['PATH']}"
    for variables in ({"PATH": path}, {"MPI_HOME": tmp_path}, {"MPI_HOME": f"{tmp_path}/bare/"}):
        assert section(run("./configure", root, **variables), "Will be built")["mpi"].startswith(name)
        assert f"/{mpi}" in run(f"{saved(root)['MPICC']} -show")


def test_ucx_home_is_searched_first(root, tmp_path):
    (tmp_path / "lib/pkgconfig").mkdir(parents=True)
    (tmp_path / "lib/pkgconfig/ucx.pc").write_text("Name: ucx\nDescription: mine\nVersion: 1.99\n")
    assert section(run("./configure", root, UCX_HOME=tmp_path), "Will be built")["ucx"] == "UCX 1.99"
    assert saved(root)["PKG_CONFIG_PATH"].startswith(f"{tmp_path}/lib/pkgconfig")


def test_what_is_missing_is_left_out_with_a_way_to_get_it(root, tmp_path):
    for tool in ("dirname", "pkg-config"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    printed = run(f"CARGO=$(command -v cargo) PATH={tmp_path} ./configure", root, PKG_CONFIG_LIBDIR=tmp_path)
    assert set(section(printed, "Will be built")) == {"shm", "tcp"}
    advice = {"verbs": "libibverbs-dev", "ucx": "libucx-dev", "mpi": "MPI_HOME", "zmq": "g++"}
    assert [name for name in advice if advice[name] not in section(printed, "Left out")[name]] == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("TF_NEED_MPI=maybe ./configure", "TF_NEED_MPI is 'maybe': it must be one of 1, t, true"),
        ("TF_NEED_UCX=Yes PKG_CONFIG_LIBDIR=/ ./configure", "cannot build ucx: pkg-config finds no ucx"),
        ("TF_NEED_GDR=1 PKG_CONFIG_LIBDIR=/ ./configure", "TF_NEED_GDR=0 leaves it out"),
        ("TF_NEED_GDR=1 TF_NEED_VERBS=0 ./configure", "verbs is what serves grpc+gdr"),
        ("TF_NEED_VERBS=1 LIBCLANG_PATH=/etc ./configure", "LIBCLANG_PATH is /etc, which has no libclang"),
        ("MPI_HOME=/absent ./configure", "MPI_HOME is /absent, which is no folder"),
        ("MPI_HOME=/etc ./configure", "MPI_HOME is /etc, which has no bin/mpicc"),
        ("MPICC=cc ./configure", "neither Open MPI's nor MPICH's mpi.h"),
        ("UCX_HOME=/etc ./configure", "which has no lib/pkgconfig/ucx.pc"),
        ("TENSORFLOW_DIR=/etc ./configure", "/etc is neither the tensorflow folder"),
        ("PYTHON_BIN_PATH=false ./configure", "false has no TensorFlow"),
        ("CARGO=false ./configure", "needs Rust"),
        ("./configure --with-mpi", "--with-mpi is no option"),
    ],
)
def test_a_wrong_choice_is_named_and_nothing_is_saved(command, message, root):
    assert message in refusal(command, root)
    assert not (root / ".cargo").exists()


def test_on_a_terminal_it_asks_what_no_variable_decides(root):
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "r+b", buffering=0) as terminal, os.fdopen(theirs, "r+b", buffering=0) as console:
        terminal.write(b"what\nNo\n\ny\n")
        variables = os.environ | {"TF_NEED_ZMQ": " FALSE "}
        subprocess.run(
            ["./configure"], cwd=root, env=variables, stdin=console, stdout=console, stderr=console
        )
        screen = b""
        while b"Saved in" not in screen and select.select([terminal], [], [], 5)[0]:
            screen += terminal.read(4096)
    assert re.findall(r"Build (\w+), with", screen.decode()) == ["verbs", "verbs", "ucx", "mpi"]
    assert [saved(root)[f"TF_NEED_{name}"] for name in ("VERBS", "UCX", "MPI", "ZMQ")] == list("0110")


def test_an_edited_file_is_read_or_refused_and_the_environment_wins(root, monkeypatch):
    run("./configure", root)
    path = root / ".cargo/config.toml"
    text = path.read_text().partition("\n")[2].replace('TF_NEED_MPI = "1"', '  TF_NEED_MPI="no"  # not here')
    path.write_text("\ufeff" + text, newline="\r\n")
    assert saved(root)["TF_NEED_MPI"] == "no"
    monkeypatch.setenv("TF_NEED_MPI", "1")
    assert saved(root)["TF_NEED_MPI"] == "1"
    path.write_text(text + "TF_NEED_UCX = 0\n")
    assert "has 'TF_NEED_UCX = 0' in place of" in refusal("make install PREFIX=/dev/null", root)


def test_a_cargo_configuration_of_the_users_own_is_kept(root):
    path = root / ".cargo/config.toml"
    path.parent.mkdir()
    path.write_text("[build]\njobs = 1\n")
    assert "has '[build]', which ./configure would overwrite" in refusal("./configure", root)
    assert path.read_text() == "[build]\njobs = 1\n" and "TF_NEED_MPI" not in saved(root)
