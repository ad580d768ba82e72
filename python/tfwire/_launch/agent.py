"""Starts and ends the tasks of one host, as the launcher says on standard input.

The launcher sends this file as text, so it needs only the standard library, and can tell it that a host has
another tfwire or none. Both sides speak in lines of JSON: a message's name, and then its fields.

    launcher            agent
                        ready
    prepare             prepared, or refused
    start               output ..., exited ..., or refused
    signal ...
    (closes the pipe)   (kills all, and exits)
"""

import contextlib
import ctypes
import hashlib
import json
import os
import selectors
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MARK = b"\x1etfwire "
"""Starts each of the agent's lines, since a login shell may print things too."""
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# Unless something is sent, TCP never notices that the launcher's machine has vanished.
_HEARTBEAT_SECONDS = 10
_CHUNK = 1 << 16
_PROBE = """
import importlib.util, sys, tfwire
if sys.argv[1] and not importlib.util.find_spec(sys.argv[1]):
    sys.exit(f"there is no module {sys.argv[1]}")
print(tfwire.__version__)
"""


class Refusal(Exception):
    """The job cannot start on this host."""


def die_with_parent() -> None:
    """Has the kernel kill this process when the one that started it ends, even by SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def reserve_port(address: str) -> int:
    """A port that is merely free may go to any other socket in the seconds that its task takes to start.

    So this leaves it in TIME_WAIT. For a minute the kernel gives it only to a server that asks for it.
    """
    family, *_, place = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
    with socket.create_server(place, family=family) as server:
        port: int = server.getsockname()[1]
        with socket.create_connection((str(place[0]), port)):
            server.accept()[0].close()  # The end that closes first is the one that waits.
    return port


@contextlib.contextmanager
def signals_as_bytes() -> Iterator[int]:
    """A descriptor from which the numbers of signals are read, so that none interrupts anything."""
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    # One that is ignored, as under nohup, stays so.
    caught = [it for it in ENDING_SIGNALS if signal.getsignal(it) != signal.SIG_IGN] + [signal.SIGCHLD]
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, reading)
        stack.callback(os.close, writing)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writing))
        for number in caught:
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield reading


def _send(message: str, **fields: Any) -> None:
    line = MARK + json.dumps([message, fields]).encode() + b"\n"
    while line:
        line = line[os.write(1, line) :]


class _Agent:
    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()
        self.variables = dict(os.environ, TFWIRE_LAUNCHER_PID=str(os.getpid()))
        self.tasks: dict[str, subprocess.Popen[bytes]] = {}
        self.running: set[str] = set()
        self.adopts_orphans = False

    def serve(self, signals: int) -> None:
        self.selector.register(0, selectors.EVENT_READ)
        self.selector.register(signals, selectors.EVENT_READ)
        # As in "192.0.2.1 51514 192.0.2.2 22", which ends with this side.
        _send("ready", address=[None, *os.environ.get("SSH_CONNECTION", "").split()[2:3]][-1])
        orders = b""
        while True:
            events = self.selector.select(_HEARTBEAT_SECONDS)
            if not events:
                _send("heartbeat")
            # A task's last words come before the news of its end.
            for key, _ in sorted(events, key=lambda event: event[0].data is None):
                if key.fd == signals:
                    self._take_signals(os.read(signals, 256))
                elif key.fd != 0:
                    self._pass_on(key)
                elif arrived := os.read(0, _CHUNK):
                    *lines, orders = (orders + arrived).split(b"\n")
                    for line in lines:
                        self._obey(*json.loads(line))
                else:
                    return

    def kill_all(self) -> None:
        self.signal(signal.SIGKILL)
        for task in self.tasks.values():
            task.wait()
        self.tasks.clear()
        # Killing one may make orphans of its children.
        while orphans := self._orphans():
            for orphan in orphans:
                os.kill(orphan, signal.SIGKILL)
                os.waitpid(orphan, 0)

    def drain(self) -> None:
        """With a limit, since a daemon that has left its task's group may hold a pipe open."""
        for key in list(self.selector.get_map().values()):
            if key.data is None:
                self.selector.unregister(key.fd)
        deadline = time.monotonic() + 1
        while self.selector.get_map() and time.monotonic() < deadline:
            for key, _ in self.selector.select(0.1):
                self._pass_on(key)

    def prepare(
        self,
        folder: str | None,
        variables: dict[str, str],
        program: dict[str, Any],
        address: str,
        ports: int,
    ) -> None:
        """`folder` is for a remote host, which is also checked for tfwire."""
        if "PATH" in variables:
            variables["PATH"] += os.pathsep + self.variables.get("PATH", os.defpath)
        self.variables |= variables
        if folder is not None:
            self.adopts_orphans = ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1) == 0
            try:
                os.chdir(folder)
            except OSError as cause:
                raise Refusal(f"cannot enter {folder}: {cause.strerror}") from None

        executable, script = program["executable"], program["script"]
        if not shutil.which(executable, path=self.variables.get("PATH")):
            reason = "it is not executable" if Path(executable).is_file() else "No such file or directory"
            raise Refusal(f"cannot run {executable}: {reason}")
        if script and not Path(script).exists():
            raise Refusal(f"cannot run {script}: there is no such file")
        digest = None
        with contextlib.suppress(OSError):
            if script and Path(script).is_file():
                digest = hashlib.sha256(Path(script).read_bytes()).hexdigest()
        version = None if folder is None else self._find_version(program["python"], program["module"])
        try:
            reserved = [reserve_port(address) for _ in range(ports)]
        except OSError as cause:
            raise Refusal(f"cannot listen on {address}: {cause.strerror}") from None
        _send("prepared", version=version, digest=digest, ports=reserved)

    def start(self, command: list[str], tasks: dict[str, dict[str, str]]) -> None:
        for name, variables in tasks.items():
            try:
                task = self.tasks[name] = subprocess.Popen(
                    command,
                    env={"PYTHONUNBUFFERED": "1"} | self.variables | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    # A group of its own, so that whatever it starts is ended with it.
                    start_new_session=True,
                    preexec_fn=die_with_parent,
                )
            except OSError as cause:
                raise Refusal(f"cannot run {command[0]}: {cause.strerror}") from None
            self.running.add(name)
            for stream, pipe in (("stdout", task.stdout), ("stderr", task.stderr)):
                assert pipe is not None
                self.selector.register(pipe, selectors.EVENT_READ, {"task": name, "stream": stream})

    def signal(self, number: int) -> None:
        for task in self.tasks.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(task.pid, number)

    def _obey(self, order: str, fields: dict[str, Any]) -> None:
        try:
            getattr(self, order)(**fields)
        except Refusal as refusal:
            _send("refused", reason=str(refusal))

    def _find_version(self, python: str, module: str | None) -> str:
        command = [python, "-c", _PROBE, (module or "").partition(".")[0]]
        probe = subprocess.run(
            command,
            env=self.variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            preexec_fn=die_with_parent,
        )
        if probe.returncode != 0:
            last_line = (probe.stderr.strip() or f"exit code {probe.returncode}").splitlines()[-1]
            raise Refusal(f"{python} cannot run the job: {last_line}")
        return probe.stdout.split()[-1]

    def _pass_on(self, key: selectors.SelectorKey) -> None:
        if arrived := os.read(key.fd, _CHUNK):
            _send("output", text=arrived.decode("latin-1"), **key.data)
        else:
            self.selector.unregister(key.fd)

    def _take_signals(self, numbers: bytes) -> None:
        for number in set(numbers).intersection(ENDING_SIGNALS):
            self.signal(number)
        for name in sorted(self.running):
            # It is not reaped, so that its group's id stays its own.
            if ending := os.waitid(os.P_PID, self.tasks[name].pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                self.running.remove(name)
                _send(
                    "exited", task=name, status=ending.si_status, was_killed=ending.si_code != os.CLD_EXITED
                )
        for orphan in self._orphans():
            os.waitpid(orphan, os.WNOHANG)

    def _orphans(self) -> list[int]:
        """The processes that tasks have left behind, even those that have made daemons of themselves."""
        children = set()
        for status in Path("/proc").glob("[0-9]*/status") if self.adopts_orphans else ():
            with contextlib.suppress(OSError):
                if f"\nPPid:\t{os.getpid()}\n".encode() in status.read_bytes():
                    children.add(int(status.parent.name))
        return sorted(children - {task.pid for task in self.tasks.values()})


def _main() -> None:
    agent = _Agent()
    with signals_as_bytes() as signals, contextlib.suppress(BrokenPipeError, ConnectionResetError):
        try:
            agent.serve(signals)
        finally:
            agent.kill_all()
        agent.drain()


if __name__ == "__main__":
    _main()
