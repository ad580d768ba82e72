"""The options `--transport` and `--transports`."""

from collections.abc import Sequence

import tfwire
from tfwire import _shim


def prepare(names: Sequence[str]) -> None:
    """Checks the transports and compiles the shim now, where the user sees it, and not in the tasks."""
    validate(names)
    _shim.provide(_shim.TensorFlow.find())


def between_tasks() -> dict[str, tfwire.Transport]:
    return {name: it for name, it in tfwire.transports().items() if it["device"] is None}


def validate(names: Sequence[str], must_be_usable: bool = True) -> None:
    for name in [name for name in names if name != "wire"]:
        known = between_tasks()
        if name not in known:
            raise tfwire.Error(f"no transport is named {name!r}; there are wire, {', '.join(known)}")
        # The tasks of grpc+mpi are started under mpirun, though this process was not.
        if must_be_usable and not (known[name]["usable"] or (name == "mpi" and known[name]["plugin"])):
            raise tfwire.Error(f"{name} cannot be used: {known[name]['reason']}")


def parse_name(text: str) -> str:
    return text.strip().lower().removeprefix("grpc+")


def parse_names(text: str) -> list[str]:
    return list(dict.fromkeys(parse_name(name) for name in text.split(",") if name.strip()))
