"""A job whose tasks start, fail and end together."""

import functools
import signal
import time
from typing import Any

from tfwire import _tasks
from tfwire._launch import attempt, connection
from tfwire._launch.attempt import Attempt, has_passed
from tfwire._launch.connection import Connection
from tfwire._launch.job import Job
from tfwire._launch.output import Output
from tfwire._library import Error, log


def run(job: Job) -> int:
    output = Output(list(job.placement()), job.output_folder, job.is_labelled)
    return attempt.run(job, functools.partial(_FixedAttempt, job, output))


class _FixedAttempt(Attempt):
    def __init__(self, job: Job, output: Output, restarts: int, signals: int) -> None:
        super().__init__(job, output, restarts, signals)
        self._placement = job.placement()
        self._responses: dict[Connection, dict[str, Any]] = {}
        self._problems: dict[Connection, str] = {}
        self._running: set[str] = set()

    def run(self) -> int:
        self._start()
        while self._running and not self._problems and not has_passed(self._kill_at):
            self._wait(self._terminate_at or self._kill_at)
            if has_passed(self._terminate_at):
                self._signal_all(signal.SIGTERM)
        self._raise_problems()
        if self._running:
            log(f"killing {', '.join(sorted(self._running))}")
        return self._code or 0

    def _start(self) -> None:
        """Starts no task until every host has passed its checks."""
        deadline = time.monotonic() + self._job.start_seconds
        for host in self._job.hosts:
            self._add(Connection(host, self._job.ssh, connection.is_local(host)))
        if not (ready := self._collect_responses(deadline)):
            return
        addresses = connection.addresses(self._connections, [response["address"] for response in ready])
        for it, address in zip(self._connections, addresses, strict=True):
            # One more port, so that a task may use tfwire.collectives beside a TensorFlow server.
            self._prepare(it, address, ports=len(self._tasks_of(it)) + 1)
        if not (prepared := self._collect_responses(deadline)):
            return
        self._compare(prepared)
        self._start_tasks(
            [
                [_tasks.join(at, port) for port in it["ports"]]
                for at, it in zip(addresses, prepared, strict=True)
            ]
        )

    def _collect_responses(self, deadline: float) -> list[dict[str, Any]]:
        """One response from each host. There are none if a signal has ended the job."""

        def silent() -> list[Connection]:
            return [it for it in self._connections if it not in self._responses and it not in self._problems]

        self._wait_until(lambda: self.was_signalled or not silent(), deadline)
        if self.was_signalled:
            return []
        for it in silent():
            self._problems[it] = self._describe_timeout()
        self._raise_problems()
        return [self._responses.pop(it) for it in self._connections]

    def _compare(self, prepared: list[dict[str, Any]]) -> None:
        for it, response in zip(self._connections, prepared, strict=True):
            if problem := attempt.version_problem(response):
                self._problems[it] = problem
        self._raise_problems()
        pairs = zip(self._job.hosts, prepared, strict=True)
        if others := [host.name for host, response in pairs if response["digest"] != prepared[0]["digest"]]:
            self._warn_of_other_script(others, self._job.hosts[0].name)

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

    def _handle(self, sender: Connection, message: str, fields: dict[str, Any]) -> None:
        if message == "exited":
            self._task_exited(sender, **fields)
        elif message == "refused":
            self._problems[sender] = fields["reason"]
        elif message == "closed":
            self._connection_closed(sender)
        elif message in ("ready", "prepared"):
            self._responses[sender] = fields

    def _task_exited(self, sender: Connection, task: str, status: int, was_killed: bool) -> None:
        self._running.discard(task)
        self._output.end_lines(task)
        code, how = attempt.describe_exit(status, was_killed)
        if code != 0:
            self._fail(code, f"{self._name(task, sender)} {how}")
        # Parameter servers and their workers serve for ever: the chief's end is the job's.
        elif task == "chief 0" and self._code is None:
            self._code = 0
            self._signal_all(signal.SIGTERM)

    def _connection_closed(self, closed: Connection) -> None:
        lost = self._running.intersection(self._tasks_of(closed))
        self._running -= lost
        if lost:
            self._fail(attempt.LOST_HOST_CODE, f"lost {closed.host.name}: {closed.cause_of_end()}")
        elif not self._running and self._code is None:
            self._problems.setdefault(closed, closed.cause_of_end())
