"""Starts and ends the tasks of one host, as the launcher says on standard input.

The launcher sends this file as text. So it needs only the standard library, and can report that a host has
another version of tfwire, or none. Each message is a line of JSON with its name and its fields.

    launcher            agent
                        ready
    prepare             prepared, or refused
    start               output ..., exited ..., or refused
    start_elastic ...   output ..., from_task ..., exited ..., or not_started
    to_tasks ...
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
import struct
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

MARK = b"\x1etfwire "
"""Starts each of the agent's lines, since a login shell may print things too."""
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
PORT = "<port>"
"""A placeholder in an elastic task's TF_CONFIG for the port that the agent reserves."""

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# Unless something is sent, TCP never notices that the launcher's machine has vanished.
_HEARTBEAT_SECONDS = 10
_CHUNK = 1 << 16
_LONGEST_MESSAGE = 1 << 24
# Looked up now, since after a fork another thread may hold the loader's lock.
_prctl = ctypes.CDLL(None).prctl
_PROBE = """
import importlib.util, sys, tfwire
if sys.argv[1] and not importlib.util.find_spec(sys.argv[1]):
    sys.exit(f"there is no module {sys.argv[1]}")
print(tfwire.__version__)
"""


class StartError(Exception):
    """The job cannot start on this host."""


def die_with_parent() -> None:
    """Has the kernel kill this process when the one that started it ends, even by SIGKILL."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def reserve_port(address: str) -> int:
    """Returns a port for a task to listen on.

    A port that is merely free could be taken by another socket while the task starts. So this leaves it in
    TIME_WAIT, in which for a minute the kernel gives it only to a server that asks for that number.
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
    # A signal that is ignored, as under nohup, stays ignored.
    caught = [it for it in ENDING_SIGNALS if signal.getsignal(it) != signal.SIG_IGN] + [signal.SIGCHLD]
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, reading)
        stack.callback(os.close, writing)
        previous_descriptor = signal.set_wakeup_fd(writing)
        stack.callback(signal.set_wakeup_fd, previous_descriptor)
        for number in caught:
            previous_handler = signal.signal(number, lambda *_: None)
            stack.callback(signal.signal, number, previous_handler)
        yield reading


def _send(message: str, **fields: Any) -> None:
    line = MARK + json.dumps([message, fields]).encode() + b"\n"
    while line:
        line = line[os.write(1, line) :]


class _Client:
    """A connection to a task's socket."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.unread = b""
        self.unsent = b""


class _Relay:
    """Carries lines between one elastic task and the launcher. It never waits for the task."""

    def __init__(self, task: str, selector: selectors.BaseSelector) -> None:
        self.name = f"tfwire-elastic-{os.urandom(16).hex()}"
        self.clients: dict[socket.socket, _Client] = {}
        self._task, self._selector = task, selector
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self.name}")
        self._listener.listen()
        self._listener.setblocking(False)
        selector.register(self._listener, selectors.EVENT_READ, self)

    def serve(self) -> None:
        with contextlib.suppress(OSError):
            self._accept()
        for peer in list(self.clients):
            self._read(peer)
        self._flush()

    def send(self, line: bytes) -> None:
        for client in self.clients.values():
            client.unsent += line
        self._flush()

    def close(self) -> None:
        for it in [self._listener, *self.clients]:
            self._selector.unregister(it)
            it.close()
        self.clients.clear()

    def _accept(self) -> None:
        peer = self._listener.accept()[0]
        # An abstract socket has no permissions, so any user of the host can connect.
        pid, uid, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if uid != os.geteuid():
            peer.close()
            return
        peer.setblocking(False)
        self.clients[peer] = _Client(pid)
        self._selector.register(peer, selectors.EVENT_READ, self)

    def _read(self, peer: socket.socket) -> None:
        client = self.clients[peer]
        try:
            arrived = peer.recv(_CHUNK)
        except BlockingIOError:
            return
        except OSError:
            arrived = b""
        *lines, client.unread = (client.unread + arrived).split(b"\n")
        for line in lines:
            _send("from_task", task=self._task, line=line.decode(errors="replace"))
        if not arrived or len(client.unread) > _LONGEST_MESSAGE:
            del self.clients[peer]
            self._selector.unregister(peer)
            peer.close()

    def _flush(self) -> None:
        for peer, client in self.clients.items():
            # A broken connection is closed when it is next read.
            with contextlib.suppress(OSError):
                if client.unsent:
                    client.unsent = client.unsent[peer.send(client.unsent) :]
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if client.unsent else 0)
            self._selector.modify(peer, events, self)


class _Agent:
    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()
        self.variables = dict(os.environ, TFWIRE_LAUNCHER_PID=str(os.getpid()))
        self.tasks: dict[str, subprocess.Popen[bytes]] = {}
        self.running: set[str] = set()
        self.relays: dict[str, _Relay] = {}
        self.adopts_orphans = False

    def serve(self, signals: int) -> None:
        self.selector.register(0, selectors.EVENT_READ)
        self.selector.register(signals, selectors.EVENT_READ)
        # As in "192.0.2.1 51514 192.0.2.2 22", where the third word is this host's address.
        words = os.environ.get("SSH_CONNECTION", "").split()
        _send("ready", address=words[2] if len(words) > 2 else None)
        unread = b""
        while True:
            events = self.selector.select(_HEARTBEAT_SECONDS)
            if not events:
                _send("heartbeat")
            # A task's last output is forwarded before its exit is reported.
            for key, _ in sorted(events, key=lambda event: event[0].data is None):
                if key.fd == signals:
                    self._take_signals(os.read(signals, 256))
                elif isinstance(key.data, _Relay):
                    key.data.serve()
                    self._report_exits()
                elif key.fd != 0:
                    self._forward_output(key)
                elif arrived := os.read(0, _CHUNK):
                    *lines, unread = (unread + arrived).split(b"\n")
                    for line in lines:
                        self._execute(*json.loads(line))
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
        """Forwards the remaining output.

        It has a time limit, since a daemon that has left its task's process group may hold a pipe open.
        """
        for key in list(self.selector.get_map().values()):
            if not isinstance(key.data, dict):
                self.selector.unregister(key.fd)
        deadline = time.monotonic() + 1
        while self.selector.get_map() and time.monotonic() < deadline:
            for key, _ in self.selector.select(0.1):
                self._forward_output(key)

    def prepare(
        self,
        folder: str | None,
        variables: dict[str, str],
        program: dict[str, Any],
        address: str,
        ports: int,
    ) -> None:
        """`folder` is given only for a remote host. There it also checks that tfwire can be imported."""
        if "PATH" in variables:
            variables["PATH"] += os.pathsep + self.variables.get("PATH", os.defpath)
        self.variables |= variables
        # A job that an elastic task starts is not part of that task's job.
        for name in ("TFWIRE_ELASTIC_SOCKET", "TFWIRE_ELASTIC_TASK"):
            self.variables.pop(name, None)
        if folder is not None:
            self.adopts_orphans = _prctl(_PR_SET_CHILD_SUBREAPER, 1) == 0
            try:
                os.chdir(folder)
            except OSError as cause:
                raise StartError(f"cannot enter {folder}: {cause.strerror}") from None

        executable, script = program["executable"], program["script"]
        if not shutil.which(executable, path=self.variables.get("PATH")):
            reason = "it is not executable" if Path(executable).is_file() else "No such file or directory"
            raise StartError(f"cannot run {executable}: {reason}")
        if script and not Path(script).exists():
            raise StartError(f"cannot run {script}: there is no such file")
        digest = None
        with contextlib.suppress(OSError):
            if script and Path(script).is_file():
                digest = hashlib.sha256(Path(script).read_bytes()).hexdigest()
        version = None if folder is None else self._find_version(program["python"], program["module"])
        try:
            reserved = [reserve_port(address) for _ in range(ports)]
        except OSError as cause:
            raise StartError(f"cannot listen on {address}: {cause.strerror}") from None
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
                raise StartError(f"cannot run {command[0]}: {cause.strerror}") from None
            self.running.add(name)
            for stream, pipe in (("stdout", task.stdout), ("stderr", task.stderr)):
                assert pipe is not None
                self.selector.register(pipe, selectors.EVENT_READ, {"task": name, "stream": stream})

    def start_elastic(self, command: list[str], task: str, variables: dict[str, str], address: str) -> None:
        self.variables.pop("TFWIRE_COORDINATOR", None)
        try:
            variables["TF_CONFIG"] = variables["TF_CONFIG"].replace(PORT, str(reserve_port(address)))
            self.relays[task] = _Relay(task, self.selector)
            self.start(command, {task: variables | {"TFWIRE_ELASTIC_SOCKET": self.relays[task].name}})
        except (OSError, StartError) as cause:
            if relay := self.relays.pop(task, None):
                relay.close()
            _send("not_started", task=task, reason=str(cause))

    def to_tasks(self, tasks: list[str], line: str) -> None:
        for task in tasks:
            if task in self.relays:
                self.relays[task].send(line.encode() + b"\n")

    def signal(self, number: int, task: str | None = None) -> None:
        for name, process in self.tasks.items():
            with contextlib.suppress(ProcessLookupError):
                if task in (None, name):
                    os.killpg(process.pid, number)

    def _execute(self, command: str, fields: dict[str, Any]) -> None:
        try:
            getattr(self, command)(**fields)
        except StartError as error:
            _send("refused", reason=str(error))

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
            raise StartError(f"{python} cannot run the job: {last_line}")
        return probe.stdout.split()[-1]

    def _forward_output(self, key: selectors.SelectorKey) -> None:
        if arrived := os.read(key.fd, _CHUNK):
            _send("output", text=arrived.decode("latin-1"), **key.data)
        else:
            self.selector.unregister(key.fd)
            cast(IO[bytes], key.fileobj).close()

    def _take_signals(self, numbers: bytes) -> None:
        for number in set(numbers).intersection(ENDING_SIGNALS):
            self.signal(number)
        self._report_exits()
        for orphan in self._orphans():
            os.waitpid(orphan, os.WNOHANG)

    def _report_exits(self) -> None:
        for name in sorted(self.running):
            # It is not reaped yet, so that the id of its process group cannot be reused.
            ending = os.waitid(os.P_PID, self.tasks[name].pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if not ending:
                continue
            status, was_killed = ending.si_status, ending.si_code != os.CLD_EXITED
            # SIGTERM ends a shell script at once, while the rank that it has started goes on to its commit.
            if was_killed and status == signal.SIGTERM and self._has_connected_child(name):
                continue
            self.running.remove(name)
            _send("exited", task=name, status=status, was_killed=was_killed)
            if relay := self.relays.pop(name, None):
                relay.close()
                # The job goes on, so what a failed task has started must not keep its memory or its GPU.
                if status != 0:
                    self.signal(signal.SIGKILL, name)
                    self.tasks.pop(name).wait()

    def _has_connected_child(self, task: str) -> bool:
        clients = self.relays[task].clients.values() if task in self.relays else ()
        return any(client.pid != self.tasks[task].pid for client in clients)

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
