"""Builds libtfwire and the plug-ins."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tfwire_build import ROOT, BuildError, probes
from tfwire_build.plan import Plan, switch
from tfwire_build.probes import Variables

VERSION = probes.manifest("version")
# As ffi/build.rs sets it.
SONAME = f"libtfwire.so.{VERSION.partition('.')[0]}"
# What Rust's standard library needs from a program that links libtfwire.a.
SYSTEM_LIBRARIES = ("-lpthread", "-ldl", "-lm", "-lrt", "-lutil")


@dataclass(frozen=True)
class Libraries:
    shared: Path
    static: Path
    plugins: list[Path]
    extension: Path | None


def build(variables: Variables, plan: Plan, *, link_in: bool = False, for_python: bool = False) -> Libraries:
    """The plan's transports become plug-ins or, with `link_in`, part of libtfwire."""
    variables = {**variables, **plan.variables, **probes.cargo(variables).variables}
    # The extension uses Python's stable ABI, so no interpreter has a say in its build.
    variables["PYO3_NO_PYTHON"] = "1"
    if "mpi" in plan.built:
        _forget_another_mpi(variables, plan.built["mpi"].summary)
    features = ["--features", ",".join(plan.built)] if link_in else []
    plugins = [] if link_in else list(plan.built)
    # In one call, so that what the crates share is compiled once.
    required = ["ffi", "python"] if for_python else ["ffi"]
    crates = [option for name in [*required, *plugins] for option in ("-p", f"tfwire-{name}")]
    arguments = ["build", "--release", "--keep-going", "--message-format=json-render-diagnostics"]
    done = _cargo(variables, *arguments, *crates, *features)
    built = {
        path.name: path
        for message in map(json.loads, done.stdout.splitlines())
        if message["reason"] == "compiler-artifact"
        for path in map(Path, message["filenames"])
    }
    if done.returncode != 0:
        failed = [name for name in plugins if f"libtfwire_{name}.so" not in built]
        if "libtfwire.so" not in built or not failed:
            crate = "python" if for_python and "libtfwire.so" in built else "ffi"
            raise BuildError(f"cargo could not build tfwire-{crate}; its output is above")
        name = failed[0]
        raise BuildError(
            f"cargo could not build tfwire-{name}; its output is above. {switch(name)}=0 leaves it out"
        )
    plugin_files = [built[f"libtfwire_{it}.so"] for it in plugins]
    extension = built.get("libtfwire_python.so")
    return Libraries(built["libtfwire.so"], built["libtfwire.a"], plugin_files, extension)


def _forget_another_mpi(variables: Variables, mpi: str) -> None:
    """Cargo does not notice a change of MPICC, and would keep the bindings to the MPI before."""
    metadata = _checked(variables, "metadata", "--no-deps", "--format-version=1", what="read the workspace")
    stamp = Path(json.loads(metadata)["target_directory"]) / "release/mpi.txt"
    if not stamp.exists() or stamp.read_text() != mpi:
        _checked(variables, "clean", "--quiet", "--release", "-p", "mpi-sys", what="clean mpi-sys")
        stamp.parent.mkdir(parents=True, exist_ok=True)
        stamp.write_text(mpi)


def _cargo(variables: Variables, *arguments: str) -> subprocess.CompletedProcess[str]:
    command = [variables["CARGO"], *arguments, "--locked"]
    return subprocess.run(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, text=True, check=False)


def _checked(variables: Variables, *arguments: str, what: str) -> str:
    done = _cargo(variables, *arguments)
    if done.returncode != 0:
        raise BuildError(f"cargo could not {what}; its output is above")
    return done.stdout
