"""A job from its start to its exit code."""

import contextlib
import dataclasses
import os
import secrets
import selectors
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tfwire
from tfwire import _tasks
from tfwire._launch import agent, connection, program
from tfwire._launch.connection import Connection, Ssh
from tfwire._launch.hosts import Host
from tfwire._launch.output import Output
from tfwire._library import Error, say

# After a failure the other tasks have this long to say what they know of it, before they are asked to end.
_REPORT_SECONDS = 1
_HANG_UP_SECONDS = 5
_LOST_HOST_CODE = 255


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    hosts: Sequence[Host]
    """Each has a worker for each slot."""
    servers: int = 0
    protocol: str = "grpc+wire"
    variables: Mapping[str, str] = field(default_factory=dict)
    ssh: Ssh = field(default_factory=Ssh)
    start_seconds: float = 30
    grace_seconds: float = 10
    max_restarts: int = 0
    output_folder: Path | None = None
    is_labelled: bool = True

    def placement(self) -> dict[str, Host]:
        """Each task's host. The chief is on the first, and the parameter servers take turns."""
        workers = [host for host in self.hosts for _ in range(host.slots)]
        placed = {f"worker {index}": host for index, host in enumerate(workers)}
        if self.servers:
            placed["chief 0"] = self.hosts[0]
        return placed | {f"ps {index}": self.hosts[index % len(self.hosts)] for index in range(self.servers)}


def run(job: Job) -> int:
    """Runs the job, again if it fails and may, and returns the exit code for it."""
    output = Output(list(job.placement()), job.output_folder, job.is_labelled)
    with agent.signals_as_bytes() as signals:
        for restarts in range(job.max_restarts + 1):
            if restarts:
                say(f"starting all tasks again ({restarts} of {job.max_restarts})")
            with contextlib.closing(_Attempt(job, restarts, output, signals)) as attempt:
                code = attempt.run()
            if code == 0 or attempt.was_told_to_end:
                break
        return code


class _Attempt:
    """One life of all the tasks."""

    def __init__(self, job: Job, restarts: int, output: Output, signals: int) -> None:
        self.was_told_to_end = False
        self._job, self._restarts, self._output, self._signals = job, restarts, output, signals
        self._command = program.with_interpreter(job.command)
        self._placement = job.placement()
        self._selector = selectors.DefaultSelector()
        self._connections: list[Connection] = []
        self._open: set[Connection] = set()
        self._answers: dict[Connection, dict[str, Any]] = {}
        self._problems: dict[Connection, str] = {}
        self._running: set[str] = set()
        self._code: int | None = None
        self._terminate_at: float | None = None
        self._kill_at: float | None = None

    def run(self) -> int:
        self._selector.register(self._signals, selectors.EVENT_READ)
        self._start()
        while self._running and not self._problems and not _has_passed(self._kill_at):
            self._wait(self._terminate_at or self._kill_at)
            if _has_passed(self._terminate_at):
                self._signal_all(signal.SIGTERM)
        self._raise_problems()
        if self._running:
            say(f"killing {', '.join(sorted(self._running))}")
        return self._code or 0

    def close(self) -> None:
        self._running.clear()
        for it in self._connections:
            it.hang_up()
        try:
            self._wait_until(lambda: not self._open, time.monotonic() + _HANG_UP_SECONDS)
        finally:
            self._output.end_lines()
            for it in self._connections:
                it.close()
            self._selector.close()

    def _start(self) -> None:
        """Starts no task until every host is fit for its own."""
        deadline = time.monotonic() + self._job.start_seconds
        for host in self._job.hosts:
            self._connect(host)
        if not (ready := self._collect_answers(deadline)):
            return
        addresses = connection.addresses(self._connections, [answer["address"] for answer in ready])
        for it, address in zip(self._connections, addresses, strict=True):
            it.send(
                "prepare",
                folder=None if it.is_local else str(Path.cwd()),
                variables=program.variables(self._job.variables, it.is_local),
                program=dataclasses.asdict(program.describe(self._command)),
                address=address,
                # One more, so that a task may use tfwire.collectives beside a TensorFlow server.
                ports=len(self._tasks_of(it)) + 1,
            )
        if not (prepared := self._collect_answers(deadline)):
            return
        self._compare(prepared)
        self._start_tasks(
            [
                [_tasks.join(at, port) for port in it["ports"]]
                for at, it in zip(addresses, prepared, strict=True)
            ]
        )

    def _connect(self, host: Host) -> None:
        opened = Connection(host, self._job.ssh)
        self._connections.append(opened)
        self._open.add(opened)
        for descriptor in (opened.messages, opened.errors):
            self._selector.register(descriptor, selectors.EVENT_READ, opened)

    def _collect_answers(self, deadline: float) -> list[dict[str, Any]]:
        """One from each host. There are none if a signal has ended the job."""

        def silent() -> list[Connection]:
            return [it for it in self._connections if it not in self._answers and it not in self._problems]

        self._wait_until(lambda: self.was_told_to_end or not silent(), deadline)
        if self.was_told_to_end:
            return []
        for it in silent():
            self._problems[it] = f"it is not ready after {self._job.start_seconds} s (--start-timeout)"
        self._raise_problems()
        return [self._answers.pop(it) for it in self._connections]

    def _compare(self, prepared: list[dict[str, Any]]) -> None:
        for it, answer in zip(self._connections, prepared, strict=True):
            if answer["version"] not in (None, tfwire.__version__):
                self._problems[it] = (
                    f"it has tfwire {answer['version']}, and this machine {tfwire.__version__}"
                )
        self._raise_problems()
        pairs = zip(self._job.hosts, prepared, strict=True)
        if others := [host.name for host, answer in pairs if answer["digest"] != prepared[0]["digest"]]:
            script = program.describe(self._command).script
            say(f"warning: {script} on {', '.join(others)} differs from that on {self._job.hosts[0].name}")

    def _start_tasks(self, addresses_by_host: list[list[str]]) -> None:
        addresses: dict[str, str] = {}
        for it, of_host in zip(self._connections, addresses_by_host, strict=True):
            addresses |= zip(self._tasks_of(it), of_host[:-1], strict=True)
        cluster: _tasks.Cluster = {}
        for task in self._placement:
            cluster.setdefault(task.split()[0], []).append(addresses[task])
        common = self._common_variables() | {"TFWIRE_COORDINATOR": addresses_by_host[0][-1]}

        def variables_of(task: str) -> dict[str, str]:
            role, index = task.split()
            config = _tasks.tf_config(cluster, role, int(index), self._job.protocol)["TF_CONFIG"]
            return common | {"TF_CONFIG": config}

        self._running = set(self._placement)
        for it in self._connections:
            it.send(
                "start",
                command=self._command,
                tasks={task: variables_of(task) for task in self._tasks_of(it)},
            )

    def _common_variables(self) -> dict[str, str]:
        given = {**os.environ, **self._job.variables}
        # New for each life, so that what is left of an earlier one stays out.
        common = {"TFWIRE_SECRET": given.get("TFWIRE_SECRET", "").strip() or secrets.token_hex(32)}
        if "TFWIRE_LAUNCHER" in given:
            common["TFWIRE_LAUNCHER"] = "tf_config"
        # The trace of a life that has failed is the one to look at.
        if self._restarts and (timeline := given.get("TFWIRE_TIMELINE", "").strip()):
            common["TFWIRE_TIMELINE"] = str(Path(timeline).with_suffix(f".restart{self._restarts}.json"))
        return common

    def _tasks_of(self, of: Connection) -> list[str]:
        return [task for task, host in self._placement.items() if host is of.host]

    def _raise_problems(self) -> None:
        if not self._problems:
            return
        if len(self._connections) == 1 and self._connections[0].is_local:
            raise Error(*self._problems.values())
        failed = [it for it in self._connections if it in self._problems]
        raise Error(
            "\ntfwire: ".join(f"cannot start on {it.host.name}: {self._problems[it]}" for it in failed)
        )

    def _wait_until(self, is_done: Callable[[], bool], deadline: float) -> None:
        while not is_done() and not _has_passed(deadline):
            self._wait(deadline)

    def _wait(self, deadline: float | None) -> None:
        for key, _ in self._selector.select(deadline and deadline - time.monotonic()):
            if key.data is None:
                for number in os.read(self._signals, 256):
                    if number in agent.ENDING_SIGNALS:
                        self._told_to_end(signal.Signals(number))
            elif key.fd == key.data.messages:
                for message, fields in key.data.receive():
                    self._handle(key.data, message, fields)
            elif not key.data.read_complaints():
                self._selector.unregister(key.fd)

    def _handle(self, sender: Connection, message: str, fields: dict[str, Any]) -> None:
        if message == "output":
            self._output.write(fields["task"], fields["stream"], fields["text"].encode("latin-1"))
        elif message == "exited":
            self._task_exited(sender, **fields)
        elif message == "refused":
            self._problems[sender] = fields["reason"]
        elif message == "closed":
            self._connection_closed(sender)
        elif message in ("ready", "prepared"):
            self._answers[sender] = fields

    def _told_to_end(self, number: signal.Signals) -> None:
        if self.was_told_to_end and number == signal.SIGINT:
            self._kill_at = time.monotonic()
        self.was_told_to_end = True
        if self._code is None:
            self._code = 128 + number
            self._signal_all(number)

    def _task_exited(self, sender: Connection, task: str, status: int, was_killed: bool) -> None:
        self._running.discard(task)
        self._output.end_lines(task)
        code = status + (128 if was_killed else 0)
        if code != 0:
            where = f" on {sender.host.name}" if len(self._connections) > 1 or not sender.is_local else ""
            self._fail(
                code,
                f"{task}{where} "
                + (f"was ended by signal {status}" if was_killed else f"exited with {code}"),
            )
        # Parameter servers and their workers serve for ever: the chief's end is the job's.
        elif task == "chief 0" and self._code is None:
            self._code = 0
            self._signal_all(signal.SIGTERM)

    def _connection_closed(self, closed: Connection) -> None:
        self._selector.unregister(closed.messages)
        self._open.remove(closed)
        lost = self._running.intersection(self._tasks_of(closed))
        self._running -= lost
        if lost:
            self._fail(_LOST_HOST_CODE, f"lost {closed.host.name}: {closed.cause_of_end()}")
        elif not self._running and self._code is None:
            self._problems.setdefault(closed, closed.cause_of_end())

    def _fail(self, code: int, reason: str) -> None:
        """The first reason gives the exit code."""
        if self._code is None:
            say(reason)
            self._code, self._terminate_at = code, time.monotonic() + _REPORT_SECONDS

    def _signal_all(self, number: signal.Signals) -> None:
        self._terminate_at, self._kill_at = None, time.monotonic() + self._job.grace_seconds
        for it in self._connections:
            it.send("signal", number=number)


def _has_passed(deadline: float | None) -> bool:
    return deadline is not None and time.monotonic() >= deadline
