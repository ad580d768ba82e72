"""Python processes on this machine that call functions on request: the tasks of a local cluster."""

import contextlib
import functools
import json
import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from tfwire._launch.agent import die_with_parent, reserve_port
from tfwire._library import Error

_GRACE_SECONDS = 5
_LOOPBACK = "127.0.0.1"
T = TypeVar("T")
Cluster = dict[str, list[str]]


class Task:
    """One process. It keeps its state from call to call."""

    def __init__(self, connection: Connection, pid: int, log: Path) -> None:
        self.pid = pid
        self._connection = connection
        self._log = log

    def start(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Has the task call a function of a module that it can import."""
        self._connection.send((function, arguments))

    def result(self) -> Any:
        """Waits for the oldest call that was started."""
        try:
            failure, value = self._connection.recv()
        except (EOFError, OSError):
            raise Error(f"a task died. Its last output:\n{self.output()[-3000:]}") from None
        if failure:
            raise Error(f"a task failed:\n{failure}")
        return value

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        self.start(function, *arguments)
        value: T = self.result()
        return value

    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def fileno(self) -> int:
        return self._connection.fileno()

    def dismiss(self) -> None:
        """Has the task exit, as a program does at its end."""
        self._connection.close()


def results(tasks: Sequence[Task]) -> list[Any]:
    """The result of each task. It fails as soon as any does, since the others may then wait for ever."""
    found: dict[Task, Any] = {}
    while waiting := [task for task in tasks if task not in found]:
        found |= {task: task.result() for task in select.select(waiting, [], [])[0]}
    return [found[task] for task in tasks]


Environments = Sequence[Mapping[str, str]]
Starter = Callable[[contextlib.ExitStack, Environments, Path], Callable[[], bool]]
"""Starts tasks that `serve`, and has the stack kill them. Its result says whether any has ended."""


def start_anew(
    stack: contextlib.ExitStack, environments: Environments, folder: Path, mpirun: bool = False
) -> Callable[[], bool]:
    commands = [
        [
            "env",
            *(f"{k}={v}" for k, v in variables.items()),
            sys.executable,
            "-m",
            __name__,
            str(folder),
            str(i),
        ]
        for i, variables in enumerate(environments)
    ]
    processes = []
    for index, command in enumerate([under_mpirun(commands)] if mpirun else commands):
        with (folder / f"{index}.log").open("w") as log:
            processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log))
        # MultiWorkerMirroredStrategy catches SIGTERM, but mpirun needs it to end its ranks.
        stack.callback(processes[-1].wait)
        stack.callback(functools.partial(end_launcher, processes[-1]) if mpirun else processes[-1].kill)
    return lambda: any(process.poll() is not None for process in processes)


def end_launcher(launcher: subprocess.Popen[bytes]) -> None:
    """Lets it end its ranks, but not for ever: Open MPI 4.1's mpirun can deadlock on its way out."""
    launcher.terminate()
    try:
        launcher.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        launcher.kill()
        launcher.wait()


@contextlib.contextmanager
def launch(
    environments: Environments, mpirun: bool = False, start: Starter = start_anew
) -> Iterator[list[Task]]:
    """Starts a task for each set of extra environment variables, and kills them all at the end."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tfwire-")))
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(folder / "socket"))
        listener.listen(len(environments))
        if mpirun:
            start = functools.partial(start_anew, mpirun=True)
        has_ended = start(stack, environments, folder)

        tasks: dict[int, Task] = {}
        while len(tasks) < len(environments):
            if select.select([listener], [], [], 0.1)[0]:
                connection = stack.enter_context(Connection(listener.accept()[0].detach()))
                index, pid = connection.recv()
                tasks[index] = Task(connection, pid, folder / f"{0 if mpirun else index}.log")
            elif has_ended():
                raise Error(
                    "a task did not start:\n" + "".join(log.read_text() for log in folder.glob("*.log"))
                )
        yield [tasks[index] for index in sorted(tasks)]


def under_mpirun(commands: list[list[str]]) -> list[str]:
    if not shutil.which("mpirun"):
        raise Error("grpc+mpi needs mpirun on the PATH")
    # Open MPI's options are given as environment variables, which MPICH's launcher ignores.
    open_mpi = [
        "OMPI_ALLOW_RUN_AS_ROOT=1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
        "OMPI_MCA_rmaps_base_oversubscribe=1",
        "OMPI_MCA_hwloc_base_binding_policy=none",
    ]
    return ["env", *open_mpi, "mpirun", *[word for each in commands for word in (":", "-n", "1", *each)][1:]]


def local_cluster(**jobs: int) -> Cluster:
    """A cluster spec with this many tasks in each job, on free ports of the loopback address."""
    return {
        job: [join(_LOOPBACK, reserve_port(_LOOPBACK)) for _ in range(count)] for job, count in jobs.items()
    }


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def tf_config(cluster: Cluster, job: str, index: int, protocol: str) -> dict[str, str]:
    """The variables of one task of `cluster`."""
    config = {"cluster": cluster, "task": {"type": job, "index": index}, "rpc_layer": protocol}
    return {"TF_CONFIG": json.dumps(config), "TF_CPP_MIN_LOG_LEVEL": "2"}


def serve(folder: str, index: int) -> None:
    die_with_parent()
    listener = socket.socket(socket.AF_UNIX)
    listener.connect(f"{folder}/socket")
    with Connection(listener.detach()) as connection, contextlib.suppress(EOFError):
        connection.send((index, os.getpid()))
        while True:
            function, arguments = connection.recv()
            try:
                connection.send((None, function(*arguments)))
            except Exception:
                connection.send((traceback.format_exc(), None))


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
