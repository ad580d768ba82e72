"""`tfwire run`: the tasks of one job on this machine, which start, fail and end together."""

import contextlib
import os
import re
import secrets
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, BinaryIO

from tfwire import _tasks
from tfwire._library import Error, say

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LONGEST_LINE = 1 << 16


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    workers: int
    servers: int
    protocol: str
    max_restarts: int
    grace_seconds: float


def run(job: Job) -> int:
    """Runs the job, again if it fails and may, and returns the exit code for it."""
    with _signals() as signals:
        for restarts in range(job.max_restarts + 1):
            if restarts:
                say(f"starting all tasks again ({restarts} of {job.max_restarts})")
            with contextlib.closing(_Attempt(job, signals)) as attempt:
                code = attempt.run()
            if code == 0 or attempt.was_told_to_end:
                break
        return code


@dataclass
class _Labeller:
    """Passes on one stream of one task in whole lines, each with the task's label."""

    label: bytes
    source: IO[bytes]
    target: BinaryIO
    unfinished: bytes = b""

    def pump(self) -> bool:
        """Passes on what has arrived, and says whether more may come."""
        arrived = os.read(self.source.fileno(), _LONGEST_LINE)
        lines = (self.unfinished + arrived).splitlines(keepends=True)
        self.unfinished = lines.pop() if lines and not lines[-1].endswith((b"\n", b"\r")) else b""
        self.target.writelines(self.label + line for line in lines)
        if not arrived or len(self.unfinished) > _LONGEST_LINE:
            self.end_line()
        self.target.flush()
        return bool(arrived)

    def end_line(self) -> None:
        if self.unfinished:
            self.target.write(self.label + self.unfinished + b"\n")
            self.target.flush()
        self.unfinished = b""


@dataclass
class _Attempt:
    """One life of all the tasks."""

    job: Job
    signals: int
    was_told_to_end: bool = False
    processes: dict[str, subprocess.Popen[bytes]] = field(default_factory=dict)
    selector: selectors.BaseSelector = field(default_factory=selectors.DefaultSelector)
    code: int | None = None
    kill_at: float | None = None

    def run(self) -> int:
        self.selector.register(self.signals, selectors.EVENT_READ)
        self._start_all()
        running = dict(self.processes)
        while running and (self.kill_at is None or time.monotonic() < self.kill_at):
            self._wait(self.kill_at and self.kill_at - time.monotonic())
            for name, process in list(running.items()):
                if (ending := _ending(process)) is not None:
                    del running[name]
                    self._task_ended(name, ending)
        if running:
            say(f"killing {', '.join(running)}")
        self._signal_all(signal.SIGKILL)
        # With a limit, since a daemon that has left its task's group may hold a pipe open.
        drained_by = time.monotonic() + 1
        while len(self.selector.get_map()) > 1 and time.monotonic() < drained_by:
            self._wait(0.1)
        return self.code or 0

    def close(self) -> None:
        self._signal_all(signal.SIGKILL)
        for process in self.processes.values():
            with process:
                pass
        self.selector.close()

    def _start_all(self) -> None:
        job, command = self.job, _with_tfwire_registered(self.job.command)
        others = {"chief": 1, "ps": job.servers} if job.servers else {}
        cluster = _tasks.local_cluster(worker=job.workers, meeting=1, **others)
        # A port of its own, so that a task may use tfwire.collectives beside a TensorFlow server.
        (meeting,) = cluster.pop("meeting")
        # New for each life, so that what is left of an earlier one stays out.
        secret = os.environ.get("TFWIRE_SECRET", "").strip() or secrets.token_hex(32)
        for role, addresses in cluster.items():
            for index in range(len(addresses)):
                variables = {"PYTHONUNBUFFERED": "1", **os.environ, "TFWIRE_COORDINATOR": meeting}
                variables["TFWIRE_SECRET"] = secret
                variables["TF_CONFIG"] = _tasks.tf_config(cluster, role, index, job.protocol)["TF_CONFIG"]
                self._start(f"{role} {index}", command, variables)

    def _start(self, name: str, command: Sequence[str], variables: dict[str, str]) -> None:
        try:
            process = self.processes[name] = subprocess.Popen(
                command,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                # A group of its own, so that whatever it starts is ended with it.
                start_new_session=True,
                preexec_fn=_tasks.die_with_parent,
            )
        except OSError as cause:
            raise Error(f"cannot run {command[0]}: {cause.strerror}") from None
        for source, target in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
            assert source is not None
            self.selector.register(
                source, selectors.EVENT_READ, _Labeller(f"[{name}] ".encode(), source, target.buffer)
            )

    def _wait(self, timeout: float | None) -> None:
        for key, _ in self.selector.select(timeout):
            if key.data is None:
                for number in os.read(self.signals, 256):
                    if number in _ENDING_SIGNALS:
                        self._told_to_end(signal.Signals(number))
            elif not key.data.pump():
                self.selector.unregister(key.fileobj)

    def _told_to_end(self, number: signal.Signals) -> None:
        if self.was_told_to_end and number == signal.SIGINT:
            self.kill_at = time.monotonic()
        self.was_told_to_end = True
        self._end(128 + number, number)

    def _task_ended(self, name: str, ending: os.waitid_result) -> None:
        was_killed = ending.si_code != os.CLD_EXITED
        code = ending.si_status + (128 if was_killed else 0)
        if code != 0 and self.code is None:
            how = f"was ended by signal {ending.si_status}" if was_killed else f"exited with {code}"
            say(f"{name} {how}")
        # Parameter servers and their workers serve for ever: the chief's end is the job's.
        if code != 0 or name == "chief 0":
            self._end(code, signal.SIGTERM)

    def _end(self, code: int, number: signal.Signals) -> None:
        """Asks the tasks to end. The first reason gives the exit code."""
        if self.code is None:
            self.code, self.kill_at = code, time.monotonic() + self.job.grace_seconds
            self._signal_all(number)

    def _signal_all(self, number: signal.Signals) -> None:
        for process in self.processes.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)


def _ending(process: subprocess.Popen[bytes]) -> os.waitid_result | None:
    """How it has ended, if it has. It is not reaped, so that its group's id stays its own."""
    return os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)


@contextlib.contextmanager
def _signals() -> Iterator[int]:
    """A descriptor from which the numbers of signals are read, so that none interrupts anything."""
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    # One that is ignored, as under nohup, stays so.
    caught = [it for it in _ENDING_SIGNALS if signal.getsignal(it) != signal.SIG_IGN] + [signal.SIGCHLD]
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, reading)
        stack.callback(os.close, writing)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writing))
        for number in caught:
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield reading


def _with_tfwire_registered(command: Sequence[str]) -> Sequence[str]:
    """Has `train.py` or `python train.py` run through the module that registers tfwire."""
    if command[0].endswith(".py"):
        command = [sys.executable, *command]
    if (
        len(command) < 2
        or not re.fullmatch(r"python[\d.]*", Path(command[0]).name)
        or not command[1].endswith(".py")
    ):
        return command
    if not Path(command[1]).is_file():
        raise Error(f"cannot run {command[1]}: there is no such file")
    return [command[0], "-m", "tfwire._registered", *command[1:]]
