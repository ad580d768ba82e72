"""Looks for each tool and library. A probe returns what it found, or raises `Missing`."""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tfwire_build import ROOT, BuildError

Variables = Mapping[str, str]


class Missing(BuildError):
    """Something is not there. The message says how to get it."""


@dataclass(frozen=True)
class Found:
    summary: str
    variables: Variables = field(default_factory=dict)
    """What has a build find the same again."""
    link: tuple[str, ...] = ()
    """The flags for a program that links the transport statically."""


def output(variables: Variables, *command: str | Path) -> str | None:
    """What a command prints, if it is there and succeeds."""
    try:
        return subprocess.check_output(
            command, env=variables, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def which(variables: Variables, *names: str) -> Path | None:
    found = (shutil.which(name, path=variables.get("PATH", "")) for name in names)
    return next((Path(path).absolute() for path in found if path), None)


def folder(variables: Variables, name: str) -> Path | None:
    """The folder that a variable names, if it is set."""
    if name not in variables:
        return None
    path = Path(variables[name]).expanduser().absolute()
    if not path.is_dir():
        raise Missing(f"{name} is {variables[name]}, which is no folder")
    return path


def manifest(key: str) -> str:
    """A value that all crates share."""
    values: list[str] = re.findall(rf'(?m)^{key} = "(.*)"', (ROOT / "Cargo.toml").read_text())
    return values[0]


def cargo(variables: Variables) -> Found:
    needed = manifest("rust-version")
    path = which(variables, variables.get("CARGO", "cargo"), os.path.expanduser("~/.cargo/bin/cargo"))  # noqa: PTH111
    version = path and re.match(r"cargo ((\d+)\.(\d+)\S*)", output(variables, path, "--version") or "")
    if not version:
        raise Missing(f"building from source needs Rust {needed} or later: install it from https://rustup.rs")
    if [int(version[2]), int(version[3])] < [int(part) for part in needed.split(".")]:
        raise Missing(f"{path} is Rust {version[1]}, and {needed} or later is needed: run `rustup update`")
    return Found(f"{version[1]} ({path})", {"CARGO": str(path)})


def verbs(variables: Variables) -> Found:
    # That of rdma-core 35, as in transports/verbs/sys/build.rs.
    version, link = _package(variables, "install libibverbs-dev 35 or later", "libibverbs >= 1.13")
    return Found(f"libibverbs {version}", _search_path(variables) | libclang(variables), link)


def ucx(variables: Variables) -> Found:
    chosen = {}
    if home := folder(variables, "UCX_HOME"):
        files = sorted([*home.glob("lib*/pkgconfig/ucx.pc"), *home.glob("lib/*/pkgconfig/ucx.pc")])
        if not files:
            raise Missing(f"UCX_HOME is {home}, which has no lib/pkgconfig/ucx.pc")
        folders = [str(files[0].parent), *filter(None, variables.get("PKG_CONFIG_PATH", "").split(":"))]
        chosen = {"UCX_HOME": str(home), "PKG_CONFIG_PATH": ":".join(dict.fromkeys(folders))}
    version, link = _package({**variables, **chosen}, "install libucx-dev, or set UCX_HOME", "ucx >= 1.13")
    return Found(f"UCX {version}", _search_path(variables) | chosen | libclang(variables), link)


def zmq(variables: Variables) -> Found:
    compiler = variables.get("CXX", "c++")
    if output(variables, *shlex.split(compiler), "--version") is None:
        raise Missing(f"the C++ compiler {compiler} does not run: install g++, or set CXX")
    return Found("its own libzmq", link=("-lstdc++",))


def cuda() -> Found:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise Missing("no driver here (libcuda.so.1)") from None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return Found(f"driver for CUDA {version.value // 1000}.{version.value % 1000 // 10}")


def libclang(variables: Variables) -> dict[str, str]:
    """bindgen reads the libraries' headers with it. These are the places where bindgen looks."""
    if chosen := variables.get("LIBCLANG_PATH"):
        if not (Path(chosen).is_file() or any(Path(chosen).glob("libclang*.so*"))):
            raise Missing(f"LIBCLANG_PATH is {chosen}, which has no libclang")
        return {"LIBCLANG_PATH": str(Path(chosen).absolute())}
    listed = f"{variables.get('LD_LIBRARY_PATH', '')}:{variables.get('LIBRARY_PATH', '')}".split(":")
    folders = [Path(it) for it in [*listed, output(variables, "llvm-config", "--libdir")] if it]
    for pattern in ("lib*", "lib*/*", "lib*/*/lib*", "local/lib*", "local/llvm*/lib*"):
        folders += Path("/usr").glob(pattern)
    if not any(any(it.glob("libclang.so*")) or any(it.glob("libclang-[0-9]*.so*")) for it in folders):
        raise Missing("libclang was not found: install libclang-dev, or set LIBCLANG_PATH")
    return {}


def _search_path(variables: Variables) -> dict[str, str]:
    return {name: variables[name] for name in ["PKG_CONFIG_PATH"] if name in variables}


def _package(variables: Variables, advice: str, need: str) -> tuple[str, tuple[str, ...]]:
    """The version of a package, and the flags that link it."""
    if not which(variables, "pkg-config"):
        raise Missing(f"pkg-config was not found: install it; also {advice}")
    if output(variables, "pkg-config", "--exists", need) is None:
        raise Missing(f"pkg-config finds no {need}: {advice}")
    version = output(variables, "pkg-config", "--modversion", need) or ""
    return version, tuple(shlex.split(output(variables, "pkg-config", "--libs", need) or ""))
