"""C programs and a C plug-in, against the library that was installed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tfwire
from tfwire._library import NATIVE

FOLDER = Path(__file__).parents[1] / "ffi/tests"
RELEASED = Path(__file__).parent / "interface/0.1.0"
PROGRAMS = sorted(FOLDER.glob("*.c"))
VALGRIND = [
    "valgrind",
    "-q",
    "--error-exitcode=9",
    "--leak-check=full",
    "--show-leak-kinds=definite",
    "--errors-for-leak-kinds=definite",
    f"--suppressions={FOLDER}/valgrind.supp",
]


def build(source, output, headers, *options):
    warnings = ["-std=c11", "-D_POSIX_C_SOURCE=200809L", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    linking = [f"-L{NATIVE}", "-ltfwire", f"-Wl,-rpath,{NATIVE}", "-pthread"]
    subprocess.run(
        ["cc", "-g", *warnings, *options, f"-I{headers}", source, "-o", output, *linking], check=True
    )
    return output


@pytest.mark.parametrize("source", PROGRAMS, ids=lambda path: path.name)
@pytest.mark.parametrize(
    "wrapper", [[], pytest.param(VALGRIND, marks=pytest.mark.slow)], ids=["alone", "valgrind"]
)
def test_a_c_program(source, wrapper, tmp_path):
    program = build(source, tmp_path / source.stem, NATIVE / "include")
    assert f"tfwire {tfwire.__version__}" in subprocess.check_output([*wrapper, program], text=True)


@pytest.mark.parametrize("transport", ["shm", "released"])
def test_a_program_and_a_plugin_built_for_the_first_release(transport, tmp_path):
    common = [RELEASED / "include", "-Wno-unused-parameter"]
    build(RELEASED / "plugin.c", tmp_path / "libtfwire_released.so", *common, "-shared", "-fPIC")
    program = build(RELEASED / "program.c", tmp_path / "program", *common)
    variables = os.environ | {"TFWIRE_PLUGIN_PATH": str(tmp_path)}
    counters = json.loads(subprocess.check_output([program, transport], env=variables))
    assert [name for name, it in counters.items() if it["bytes_received"]] == [transport]


def test_each_function_refuses_null_for_all_its_arguments(tmp_path):
    header = (NATIVE / "include/tfwire.h").read_text()
    calls = []
    for name, parameters in re.findall(r"(?m)^tfwire_status (\w+)\(([^;]*\*[^;]*)\);", header):
        zeros = []
        # Without the parameter lists of callbacks, which have commas too.
        for parameter in re.sub(r"\)\(.*?\)", ")", parameters).split(","):
            struct = re.fullmatch(r"\s*(struct \w+) \w+", parameter)
            zeros.append(f"({struct[1]}){{0}}" if struct else "0")
        calls.append(f'if ({name}({", ".join(zeros)})) printf("{name} %s\\n", tfwire_last_error());')
        calls.append(f'else puts("{name} succeeds");')
    source = tmp_path / "nulls.c"
    source.write_text(
        "\n".join(["#include <stdio.h>", '#include "tfwire.h"', "int main(void) {", *calls, "}"])
    )
    printed = subprocess.check_output([build(source, tmp_path / "nulls", NATIVE / "include")], text=True)
    answers = dict(line.split(" ", 1) for line in printed.splitlines())
    others = {name for name, answer in answers.items() if not answer.endswith(" is null")}
    allow_null = {"tfwire_dynamic_read", "tfwire_ve_deallocate", "tfwire_ve_synchronize"}
    allow_null |= {"tfwire_dynamic_peek", "tfwire_dynamic_random_state", "tfwire_world_lost_ranks"}
    allow_null |= {"tfwire_gpu_copy"}
    assert len(answers) > 90 and others == allow_null


def test_the_library_takes_no_enum():
    """Any integer fits a C enum, and an unknown one in a Rust enum is undefined behaviour."""
    assert re.findall(r"(?m)^(?:typedef )?enum .*", (NATIVE / "include/tfwire.h").read_text()) == []


def test_the_example_of_a_request(tmp_path):
    program = build(
        FOLDER.parents[1] / "examples/c/all_reduce.c", tmp_path / "all_reduce", NATIVE / "include"
    )
    printed = subprocess.check_output([sys.executable, "-m", "tfwire", "run", "-n", "3", program], text=True)
    assert sorted(re.findall(r"rank (\d) has 6", printed)) == ["0", "1", "2"]
