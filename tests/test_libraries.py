"""`make install` and `make crates`, as docs/install.md gives them, from projects outside the checkout."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest

import tfwire
from manual import ROOT, blocks, checkout, home, refusal, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
INSTALL, PKG_CONFIG, CMAKE_LISTS, CMAKE = blocks("install.md", "The C library")
FETCHED = "float32[3]: 1 2 3\n"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return checkout(tmp_path_factory.mktemp("checkout"))


@pytest.fixture(scope="module")
def user(root, tmp_path_factory):
    """The variables of a user who has installed it, for MPICH and without UCX."""
    variables = home(tmp_path_factory.mktemp("home"))
    run("MPICC=mpicc.mpich TF_NEED_UCX=0 ./configure", root)
    assert "Left out ucx: TF_NEED_UCX is off" in run(INSTALL, root, **variables)
    return variables


@pytest.fixture
def project(tmp_path):
    shutil.copy(ROOT / "examples/c/fetch.c", tmp_path)
    return tmp_path


def needed(program):
    return re.findall(r"\(NEEDED\).*\[(.*)\]", run(f"readelf -d {program}"))


def test_the_plugins_are_those_that_were_configured(user):
    lib = user["HOME"] / ".local/lib"
    assert sorted(it.stem for it in lib.glob("libtfwire_*")) == [
        f"libtfwire_{name}" for name in ("mpi", "verbs", "zmq")
    ]
    assert "libmpich.so.12" in needed(lib / "libtfwire_mpi.so")


def test_pkg_config_gives_the_shared_and_the_static_library(user, project):
    lib = user["HOME"] / ".local/lib"
    assert FETCHED in run(PKG_CONFIG, project, **user) and "libtfwire.so.0" in needed(project / "fetch")
    assert FETCHED in run("./fetch zmq", project)
    assert (
        run("pkg-config --modversion tfwire", PKG_CONFIG_PATH=lib / "pkgconfig").strip() == tfwire.__version__
    )

    assert FETCHED in run(PKG_CONFIG.replace("--libs tfwire", "--libs tfwire-static"), project, **user)
    assert "libtfwire.so.0" not in needed(project / "fetch")
    assert "TFWIRE_PLUGIN_PATH" in refusal("./fetch zmq", project)
    assert FETCHED in run("./fetch zmq", project, TFWIRE_PLUGIN_PATH=lib)


@pytest.mark.parametrize("target", ["tfwire::tfwire", "tfwire::static"])
def test_cmake_gives_both_too(target, user, project):
    (project / "CMakeLists.txt").write_text(CMAKE_LISTS.replace("tfwire::tfwire", target))
    assert FETCHED in run(CMAKE, project, **user)
    assert ("libtfwire.so.0" in needed(project / "build/fetch")) == (target == "tfwire::tfwire")


def test_cmake_refuses_a_version_that_is_not_there_yet(user, project):
    (project / "CMakeLists.txt").write_text(CMAKE_LISTS.replace("tfwire 0.1", "tfwire 0.999"))
    assert f"version: {tfwire.__version__}" in refusal(CMAKE, project, **user)


def test_a_staged_install_names_its_final_place_and_works_for_cmake_anywhere(root, user, project):
    run(f"make install PREFIX=/opt/tfwire LIBDIR=lib/x86_64-linux-gnu DESTDIR='{project}/a stage'", root)
    prefix = project / "a stage/opt/tfwire"
    flags = run("pkg-config --libs tfwire", PKG_CONFIG_PATH=prefix / "lib/x86_64-linux-gnu/pkgconfig")
    assert flags.split() == ["-L/opt/tfwire/lib/x86_64-linux-gnu", "-ltfwire"]
    (project / "CMakeLists.txt").write_text(CMAKE_LISTS)
    assert FETCHED in run(CMAKE.replace("$HOME/.local", f"'{prefix}'"), project)
    assert "it must be an absolute path" in refusal("make install PREFIX=here", root)
    assert "Choose another PREFIX" in refusal("make install PREFIX=/dev/null", root)


def test_the_shim_builds_by_itself_for_the_configured_tensorflow(root, user):
    (script,) = blocks("install.md", "The shim by itself")
    assert run(script, root, **user).splitlines()[-1] == "grpc+wire"


def test_each_published_crate_builds_from_its_package_and_starts_with_an_example():
    (script,) = blocks("install.md", "The Rust crates")
    printed = run(script, ROOT)
    workspace = json.loads(run("cargo metadata --no-deps --format-version 1", ROOT))
    published = [it["name"] for it in workspace["packages"] if it["publish"] != []]
    assert {"tfwire", "tfwire-ffi"} < set(published) == set(re.findall(r"Verifying (\S+)", printed))
    # Raw bindings are documented by their C libraries, and tfwire-ffi by examples/c.
    for name in set(published) - {"tfwire-ucx-sys", "tfwire-verbs-sys", "tfwire-ffi"}:
        stem = f"{name}-{tfwire.__version__}"
        with tarfile.open(Path(workspace["target_directory"]) / f"crates/package/{stem}.crate") as crate:
            assert re.search(rb"//! ```\w*\n//! use ", crate.extractfile(f"{stem}/src/lib.rs").read()), name
