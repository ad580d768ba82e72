"""What fixed and elastic jobs share: the connections to the agents, signals, restarts and the exit code."""

import abc
import contextlib
import dataclasses
import os
import secrets
import selectors
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tfwire
from tfwire._launch import agent, program
from tfwire._launch.connection import Connection
from tfwire._launch.job import Job
from tfwire._launch.output import Output
from tfwire._library import log

LOST_HOST_CODE = 255
# After one task fails, the others get this long to print their own errors before they are asked to end.
_REPORT_SECONDS = 1
_CLOSE_SECONDS = 5


def run(job: Job, new_attempt: Callable[[int, int], "Attempt"]) -> int:
    """Runs the job, restarts it after failures up to `max_restarts` times, and returns its exit code.

    `new_attempt` takes the number of restarts so far, and the descriptor from which signals are read.
    """
    with agent.signals_as_bytes() as signals:
        for restarts in range(job.max_restarts + 1):
            if restarts:
                log(f"starting all tasks again ({restarts} of {job.max_restarts})")
            with contextlib.closing(new_attempt(restarts, signals)) as attempt:
                code = attempt.run()
            if code == 0 or attempt.was_signalled:
                break
        return code


class Attempt(abc.ABC):
    """One run of all the tasks, from their start to their end. A restart is a new attempt."""

    def __init__(self, job: Job, output: Output, restarts: int, signals: int) -> None:
        self.was_signalled = False
        self._job, self._restarts, self._output, self._signals = job, restarts, output, signals
        self._command = program.with_interpreter(job.command)
        self._selector = selectors.PollSelector()
        self._selector.register(signals, selectors.EVENT_READ)
        self._connections: list[Connection] = []
        self._open: set[Connection] = set()
        self._is_closing = False
        self._code: int | None = None
        self._terminate_at: float | None = None
        self._kill_at: float | None = None

    @abc.abstractmethod
    def run(self) -> int: ...

    @abc.abstractmethod
    def _handle(self, sender: Connection, message: str, fields: dict[str, Any]) -> None:
        """Handles each message from an agent, except the tasks' output."""

    def close(self) -> None:
        self._is_closing = True
        for it in self._connections:
            it.close_commands()
        try:
            self._wait_until(lambda: not self._open, time.monotonic() + _CLOSE_SECONDS)
        finally:
            self._output.end_lines()
            for it in self._connections:
                it.close()
            self._selector.close()

    def _add(self, opened: Connection) -> None:
        self._connections.append(opened)
        self._open.add(opened)
        for descriptor in (opened.messages, opened.errors):
            self._selector.register(descriptor, selectors.EVENT_READ, opened)

    def _remove(self, removed: Connection) -> None:
        for key in list(self._selector.get_map().values()):
            if key.data is removed:
                self._selector.unregister(key.fd)
        self._connections.remove(removed)
        self._open.discard(removed)
        removed.close()

    def _prepare(self, to: Connection, address: str, ports: int) -> None:
        to.send(
            "prepare",
            folder=None if to.is_local else str(Path.cwd()),
            variables=program.variables(self._job.variables, to.is_local),
            program=dataclasses.asdict(program.describe(self._command)),
            address=address,
            ports=ports,
        )

    def _describe_timeout(self) -> str:
        return f"it is not ready after {self._job.start_seconds} s (--start-timeout)"

    def _warn_of_other_script(self, hosts: list[str], first_host: str) -> None:
        script = program.describe(self._command).script
        log(f"warning: {script} on {', '.join(hosts)} differs from that on {first_host}")

    def _name(self, task: str, at: Connection) -> str:
        """The task, with its host unless the job has only this machine."""
        return f"{task} on {at.host.name}" if len(self._connections) > 1 or not at.is_local else task

    def _common_variables(self) -> dict[str, str]:
        given = {**os.environ, **self._job.variables}
        # It is new for each attempt, so that processes left over from an earlier one cannot join.
        common = {"TFWIRE_SECRET": given.get("TFWIRE_SECRET", "").strip() or secrets.token_hex(32)}
        if "TFWIRE_LAUNCHER" in given:
            common["TFWIRE_LAUNCHER"] = "tf_config"
        # A restart must not overwrite the trace of the attempt that failed.
        if self._restarts and (timeline := given.get("TFWIRE_TIMELINE", "").strip()):
            common["TFWIRE_TIMELINE"] = str(Path(timeline).with_suffix(f".restart{self._restarts}.json"))
        return common

    def _wait_until(self, is_done: Callable[[], bool], deadline: float) -> None:
        while not is_done() and not has_passed(deadline):
            self._wait(deadline)

    def _wait(self, deadline: float | None) -> None:
        behind = [it for it in self._connections if it.has_unsent_commands()]
        for it in behind:
            self._selector.register(it.commands, selectors.EVENT_WRITE, it)
        events = self._selector.select(deadline and deadline - time.monotonic())
        for it in behind:
            self._selector.unregister(it.commands)
        for key, _ in events:
            if key.data is None:
                for number in os.read(self._signals, 256):
                    if number in agent.ENDING_SIGNALS:
                        self._handle_signal(signal.Signals(number))
            elif key.fd == key.data.commands:
                key.data.flush()
            elif key.fd == key.data.messages:
                self._receive(key.data)
            elif not key.data.read_errors():
                self._selector.unregister(key.fd)

    def _receive(self, sender: Connection) -> None:
        for message, fields in sender.receive():
            if message == "closed":
                self._selector.unregister(sender.messages)
                self._open.remove(sender)
            if message == "output":
                self._output.write(fields["task"], fields["stream"], fields["text"].encode("latin-1"))
            elif not self._is_closing:
                self._handle(sender, message, fields)

    def _handle_signal(self, number: signal.Signals) -> None:
        if self.was_signalled and number == signal.SIGINT:
            self._kill_at = time.monotonic()
        self.was_signalled = True
        if self._code is None:
            self._code = 128 + number
            self._signal_all(number)

    def _fail(self, code: int, reason: str) -> None:
        """The first reason gives the exit code."""
        if self._code is None:
            log(reason)
            self._code, self._terminate_at = code, time.monotonic() + _REPORT_SECONDS

    def _signal_all(self, number: signal.Signals) -> None:
        self._terminate_at, self._kill_at = None, time.monotonic() + self._job.grace_seconds
        for it in self._connections:
            it.send("signal", number=number)


def has_passed(deadline: float | None) -> bool:
    return deadline is not None and time.monotonic() >= deadline


def describe_exit(status: int, was_killed: bool) -> tuple[int, str]:
    """The exit code as a shell gives it, and a description of it."""
    return (
        (128 + status, f"was ended by signal {status}") if was_killed else (status, f"exited with {status}")
    )


def version_problem(prepared: dict[str, Any]) -> str | None:
    if prepared["version"] in (None, tfwire.__version__):
        return None
    return f"it has tfwire {prepared['version']}, and this machine {tfwire.__version__}"
