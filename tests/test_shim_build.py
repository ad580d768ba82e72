"""Compiling the shim on first use."""

import os
import re
import subprocess
import sys

import pytest

from manual import ROOT
from tfwire import _shim

REGISTER = [sys.executable, "-c", "import tfwire; tfwire.register()"]


def run(command, **variables):
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_make_python_and_the_shim_support_the_same_versions():
    made = re.search(r"SUPPORTED := (.*)", (ROOT / "Makefile").read_text())[1].split()
    tested = re.findall(r'"(\d+\.\d+)\."', (ROOT / "ffi/tensorflow/versions.h").read_text())
    assert made == tested == list(_shim.SUPPORTED)


# It leaves the shim's source out, which takes minutes, and is slow enough for every rank to find the lock.
SHORTCUT = """#!/bin/bash
for argument; do
    if [[ $argument = *unity*.cxx ]]; then : > "$argument"; sleep 3; fi
done
exec c++ "$@"
"""


@pytest.mark.parametrize("is_whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_of_many_ranks_one_compiles_and_later_nothing_is_written(is_whole, tmp_path, tmp_path_factory):
    compiler = tmp_path_factory.mktemp("compiler") / "c++"
    compiler.write_text(SHORTCUT)
    compiler.chmod(0o755)
    variables = os.environ | {"TFWIRE_CACHE_DIR": str(tmp_path), "CXX": "c++" if is_whole else str(compiler)}
    ranks = [subprocess.Popen(REGISTER, env=variables, stderr=subprocess.PIPE, text=True) for _ in range(4)]
    said = "".join(rank.communicate()[1] for rank in ranks)
    assert [rank.returncode for rank in ranks] == [0] * 4, said
    assert (said.count("compiling the shim for TensorFlow"), said.count("waiting for another process")) == (
        1,
        3,
    )

    (shim,) = tmp_path.glob("*.so")
    shim.with_suffix(".lock").unlink()
    built = run([sys.executable, "-m", "tfwire", "build"], TFWIRE_CACHE_DIR=str(tmp_path), CXX="false")
    assert (built.stdout.strip(), list(tmp_path.iterdir())) == (str(shim), [shim])

    shim.write_bytes(b"torn")
    assert f"cannot load {shim}" in run(REGISTER, TFWIRE_CACHE_DIR=str(tmp_path)).stderr


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PATH": ""}, "needs a C++ compiler: install g++"),
        ({"CXXFLAGS": "-Dtfwire_endpoint=42 -Wfatal-errors"}, "the shim does not compile against TensorFlow"),
        ({"TFWIRE_CACHE_DIR": "/dev/null/cache"}, "Set TFWIRE_CACHE_DIR to a folder that can be written"),
    ],
)
def test_a_build_that_cannot_be_done_says_why(variables, message, tmp_path):
    failed = run([sys.executable, "-m", "tfwire", "build"], **{"TFWIRE_CACHE_DIR": str(tmp_path)} | variables)
    assert failed.returncode == 1 and message in failed.stderr, failed.stderr
    assert [path for path in tmp_path.iterdir() if path.suffix not in (".lock", ".log")] == []
