"""Finds, compiles and loads the C++ shim for the TensorFlow that is installed."""

import ctypes
import fcntl
import functools
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from types import ModuleType

from tfwire import _library
from tfwire._library import LIBRARY, NATIVE, Error, log

SUPPORTED = ("2.21", "2.22")
SHIPPED = NATIVE / "shims"
_SOURCE = NATIVE / "tensorflow"

# Re-entrant, because under `tfwire run` importing TensorFlow calls `load` again.
_lock = threading.RLock()
_ops: ModuleType | None = None
_path: Path | None = None


@dataclass(frozen=True)
class TensorFlow:
    """An installed TensorFlow, found without importing it."""

    folder: Path
    version: str

    @classmethod
    def find(cls) -> "TensorFlow":
        spec = importlib.util.find_spec("tensorflow")
        if spec is None or spec.origin is None:
            # Only x86-64 has a separate package for CPUs.
            package = "tensorflow-cpu" if os.uname().machine == "x86_64" else "tensorflow"
            raise Error(f"TensorFlow is not installed; try: pip install '{package}=={SUPPORTED[-1]}.*'")
        folder = Path(spec.origin).parent
        for distribution in metadata.distributions(path=[str(folder.parent)]):
            if re.fullmatch(r"(tensorflow|tf.nightly)(.cpu|.aarch64|.rocm)?", distribution.name or ""):
                return cls(folder, distribution.version)
        return cls(folder, importlib.import_module("tensorflow").__version__)

    @property
    def abi(self) -> str:
        """Releases of one minor version share a binary interface. Any other build has its own."""
        release = re.fullmatch(r"(\d+\.\d+)\.\d+(\.post\d+)?", self.version)
        return release[1] if release else self.version

    def shim_name(self) -> str:
        digest = hashlib.sha256(os.uname().machine.encode())
        for path in sorted([*_SOURCE.rglob("*.*"), NATIVE / "include/tfwire.h"]):
            digest.update(path.read_bytes())
        return f"shim-tf{self.abi}-{digest.hexdigest()[:16]}.so"


def cache_folder() -> Path:
    if chosen := _library.report("settings")["TFWIRE_CACHE_DIR"]["value"]:
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "tfwire"


def find(tensorflow: TensorFlow) -> Path | None:
    """The shim, if it was shipped or has been compiled. Nothing is written."""
    name = tensorflow.shim_name()
    return next((path for path in (SHIPPED / name, cache_folder() / name) if os.access(path, os.R_OK)), None)


def provide(tensorflow: TensorFlow) -> Path:
    return find(tensorflow) or build(tensorflow, cache_folder())


def load() -> ModuleType:
    """Loads the shim, the first time, and returns its ops."""
    global _ops, _path
    with _lock:
        if _ops is not None:
            return _ops
        path = provide(TensorFlow.find())
        import tensorflow as tf

        _library.load()
        try:
            ops: ModuleType = tf.load_op_library(str(path))
        except (OSError, tf.errors.OpError) as cause:
            raise Error(f"cannot load {path}: {cause}; delete it to have it compiled again") from None
        _ops, _path = ops, path
        return ops


@functools.cache
def library() -> ctypes.CDLL:
    """The shim's own C functions."""
    load()
    return ctypes.CDLL(str(_path))


def build(tensorflow: TensorFlow, folder: Path) -> Path:
    """Compiles the shim into `folder`, unless it is there.

    If several processes try at once, only one compiles.
    """
    path = folder / tensorflow.shim_name()
    if path.exists():
        return path
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            _acquire(lock.fileno())
            if not path.exists():
                _copy_or_compile(tensorflow, path)
    except OSError as cause:
        raise Error(
            f"cannot write the shim for TensorFlow {tensorflow.version}: {cause}. Set TFWIRE_CACHE_DIR to "
            "a folder that can be written, or run `tfwire build --in-package` when the image is made"
        ) from None
    return path


def _acquire(lock: int) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        log("waiting for another process, which is compiling the shim")
        fcntl.flock(lock, fcntl.LOCK_EX)
    except OSError:
        pass  # Some cluster file systems have no locks. Then each process compiles, which is only slow.


def _copy_or_compile(tensorflow: TensorFlow, path: Path) -> None:
    if (cached := find(tensorflow)) is None:
        _compile(tensorflow, path)
    else:
        Path(shutil.copy(cached, path.with_suffix(".part"))).replace(path)


def _compile(tensorflow: TensorFlow, path: Path) -> None:
    cmake, ninja = _tool("cmake"), _tool("ninja")
    untested = "" if tensorflow.abi in SUPPORTED else f" (tfwire is tested on {' and '.join(SUPPORTED)} only)"
    if not os.environ.get("CXX") and not any(map(shutil.which, ("c++", "g++", "clang++"))):
        raise Error(
            f"the shim for TensorFlow {tensorflow.version}{untested} needs a C++ compiler: "
            "install g++, or set CXX"
        )
    log(f"compiling the shim for TensorFlow {tensorflow.version}{untested}, once; it takes a minute or two")
    start = time.monotonic()
    # It is built on the file system of its final path, so that the rename is atomic.
    with tempfile.TemporaryDirectory(prefix="building-", dir=path.parent) as scratch:
        options = {
            "CMAKE_MAKE_PROGRAM": ninja,
            "TENSORFLOW_DIR": tensorflow.folder,
            "TFWIRE_LIBRARY": LIBRARY,
        }
        configure = [
            "-S",
            str(_SOURCE),
            "-B",
            scratch,
            "-GNinja",
            *(f"-D{k}={v}" for k, v in options.items()),
        ]
        for arguments in (configure, ["--build", scratch]):
            step = subprocess.run(
                [cmake, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
            if step.returncode != 0:
                raise _failure(tensorflow, untested, path.with_suffix(".log"), step.stdout + step.stderr)
        (Path(scratch) / "tfwire_shim.so").replace(path)
    log(f"compiled {path} in {time.monotonic() - start:.0f} s")


def _failure(tensorflow: TensorFlow, untested: str, log_file: Path, output: str) -> Error:
    log_file.write_text(output)
    first = re.search(r"(^.*\berror:|undefined reference|^CMake Error.*\n).*$", output, re.MULTILINE)
    cause = " ".join((first[0] if first else output[-300:]).split())
    return Error(
        f"the shim does not compile against TensorFlow {tensorflow.version}{untested}: {cause} "
        f"(see {log_file})"
    )


def _tool(name: str) -> str:
    """Finds a program on the PATH, or in the pip package of the same name."""
    folders = os.get_exec_path()
    if importlib.util.find_spec(name) is not None:
        module = importlib.import_module(name)
        folders.insert(0, getattr(module, "CMAKE_BIN_DIR", None) or getattr(module, "BIN_DIR", ""))
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    raise Error(f"compiling the shim needs {name}: pip install {name}")
