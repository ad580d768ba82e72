"""What the tasks run, and the variables that they get."""

import os
import re
import site
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import tfwire
from tfwire._library import Error

_FORWARDED = re.compile(
    r"(LD_LIBRARY_)?PATH|PYTHON\w+|(TFWIRE|TF|KERAS|XLA|HOROVOD|NCCL|UCX|RDMA|OMP|ONEDNN)_\w+"
)
# These describe one machine, so they are not sent to the others.
_NOT_FORWARDED = ("TFWIRE_ADDRESS", "TFWIRE_PUBLIC_ADDRESS", "TFWIRE_HOST_ID", "TFWIRE_LAUNCHER_PID")


@dataclass(frozen=True)
class Program:
    """What each host must have."""

    executable: str
    python: str
    """The interpreter in which tfwire must be installed."""
    script: str | None = None
    module: str | None = None


def with_interpreter(command: Sequence[str]) -> list[str]:
    return [sys.executable, *command] if command[0].endswith(".py") else list(command)


def describe(command: Sequence[str]) -> Program:
    executable, *arguments = command
    if not re.fullmatch(r"python[\d.]*", Path(executable).name):
        return Program(executable, sys.executable)
    words = iter(arguments)
    for word in words:
        if word == "--" or not word.startswith("-"):
            return Program(executable, executable, script=next(words, None) if word == "--" else word)
        # Flags may share a word, and the first that takes a value ends it.
        flags = re.fullmatch(r"-[^-cmWX]*([cmWX])(.*)|--check-hash-based-pycs", word, re.DOTALL)
        value = flags and (flags[2] or next(words, None))
        if flags and flags[1] in ("c", "m"):
            return Program(executable, executable, module=value if flags[1] == "m" else None)
    return Program(executable, executable)


def exported(options: Sequence[str]) -> dict[str, str]:
    """Reads the values of `-x`."""
    variables = {}
    for option in options:
        name, equals, value = option.partition("=")
        name = name.strip()
        if not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise Error(f"-x {option}: expected NAME or NAME=VALUE")
        if not equals and name not in os.environ:
            raise Error(f"-x {name}: that variable is not set here")
        variables[name] = value if equals else os.environ[name]
    return variables


def variables(exported: Mapping[str, str], is_local: bool) -> dict[str, str]:
    """What a host's tasks get, beside what its agent has. A local agent has all of the launcher's."""
    forwarded = {} if is_local else {k: v for k, v in os.environ.items() if _FORWARDED.fullmatch(k)}
    chosen = {k: v for k, v in forwarded.items() if k not in _NOT_FORWARDED} | dict(exported)
    if not _reads_pth_file():
        earlier = chosen.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        chosen["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent / "site"), earlier]))
    return chosen


def _reads_pth_file() -> bool:
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return Path(tfwire.__file__).parents[1].resolve() in [Path(folder).resolve() for folder in folders]
