"""The launcher's end of the pipes to one host's agent."""

import contextlib
import fcntl
import ipaddress
import json
import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfwire._launch import agent
from tfwire._launch.hosts import Host
from tfwire._library import Error

LOOPBACK = "127.0.0.1"
_CHUNK = 1 << 16
_SIOCGIFADDR = 0x8915
# BatchMode, because nobody could answer a prompt. Whether a host's key must already be known is left to the
# user's own ssh settings.
_SSH_OPTIONS = ["-T", "-oBatchMode=yes", "-oServerAliveInterval=10", "-oServerAliveCountMax=6"]
_ADVICE = {
    "Host key verification failed": "Connect once with ssh, and check the key that it shows",
    "Permission denied (": "ssh must log in without a prompt: use ssh-agent, or give a key with -i",
    sys.executable: "Every host needs the same Python, at the same path",
}


@dataclass(frozen=True)
class Ssh:
    port: int | None = None
    identity: str | None = None


class Connection:
    def __init__(self, host: Host, ssh: Ssh, is_local: bool) -> None:
        self.host = host
        self.is_local = is_local
        self.error_output = b""
        """The end of what ssh or the agent has written to standard error."""
        self._unread = b""
        self._unsent = bytearray()

        source = Path(agent.__file__).read_bytes()
        command = [
            sys.executable,
            "-I",
            "-S",
            "-c",
            f"import sys; exec(sys.stdin.buffer.read({len(source)}))",
        ]
        try:
            self._process = subprocess.Popen(
                command if self.is_local else _over_ssh(command, host, ssh),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                # In its own session, so that Ctrl-C does not kill it before it has forwarded the tasks' last
                # output.
                start_new_session=True,
                # An agent that is killed cannot end what its tasks have started.
                preexec_fn=None if self.is_local else agent.die_with_parent,
            )
        except OSError as cause:
            raise Error(f"cannot run {cause.filename}: {cause.strerror}") from None
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._commands = self._process.stdin
        self.messages, self.errors = self._process.stdout.fileno(), self._process.stderr.fileno()
        self.commands = self._commands.fileno()
        # A host that has stopped reading must not hold up the others.
        os.set_blocking(self.commands, False)
        self._write(source)

    def send(self, command: str, /, **fields: Any) -> None:
        self._write(json.dumps([command, fields]).encode() + b"\n")

    def has_unsent_commands(self) -> bool:
        return bool(self._unsent) and not self._commands.closed

    def flush(self) -> None:
        """Writes as much as the pipe takes now."""
        try:
            while self.has_unsent_commands():
                del self._unsent[: os.write(self.commands, self._unsent)]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self._unsent.clear()  # The agent has gone, and its "closed" says so.

    def receive(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The messages that have arrived. The last of all is "closed"."""
        arrived = os.read(self.messages, _CHUNK)
        *lines, self._unread = (self._unread + arrived).split(b"\n")
        for line in lines:
            if message := line.partition(agent.MARK)[2]:
                yield json.loads(message)
        if not arrived:
            yield "closed", {}

    def read_errors(self) -> bool:
        """Reads from standard error, and returns whether that is still open."""
        arrived = os.read(self.errors, _CHUNK)
        self.error_output = (self.error_output + arrived)[-_CHUNK:]
        return bool(arrived)

    def cause_of_end(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired, BlockingIOError):
            self._process.wait(1)
            os.set_blocking(self.errors, False)
            self.read_errors()
        lines = self.error_output.decode(errors="replace").strip().splitlines()
        cause = lines[-1].rstrip(".") if lines else "the connection has ended"
        return next((f"{cause}. {advice}" for sign, advice in _ADVICE.items() if sign in cause), cause)

    def close_commands(self) -> None:
        """Has the agent kill what is left, send the last output, and exit."""
        self._commands.close()

    def close(self) -> None:
        self.close_commands()
        if not self.is_local:
            self._process.kill()
        with self._process:
            pass

    def _write(self, data: bytes) -> None:
        self._unsent += data
        self.flush()


def addresses(connections: Sequence[Connection], reported: Sequence[str | None]) -> list[str]:
    """The address at which each host is reached by the others."""
    remote = {
        it: remote_address(it.host, address)
        for it, address in zip(connections, reported, strict=True)
        if not it.is_local
    }
    if not remote:
        return [LOOPBACK] * len(connections)
    return [remote.get(it) or own_address(it.host, next(iter(remote.values()))) for it in connections]


def remote_address(host: Host, reported: str | None) -> str:
    """The address at which ssh has reached the host.

    Its name may be only an alias in ssh's settings, or the name of a gateway.
    """
    return reported if reported and _is_routable(reported) else host.name


def address_for_later_hosts(host: Host) -> str:
    """This machine's address while the job has no other host.

    It is loopback only if the machine is listed by a loopback name.
    """
    named = _bindable(host.name)
    if host.name.lower() == "localhost" or (host.name in named and not _is_routable(host.name)):
        return LOOPBACK
    return next(filter(_is_routable, [*named, *_interface_addresses()]), LOOPBACK)


def _interface_addresses() -> list[str]:
    """This machine's IPv4 addresses, beginning with the interface of the default route."""
    found = []
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
        for interface, *_ in sorted(routes, key=lambda route: int(route[1], 16) != 0):
            with contextlib.suppress(OSError):
                request = fcntl.ioctl(probe, _SIOCGIFADDR, interface.encode().ljust(40, b"\0"))
                found.append(socket.inet_ntoa(request[20:24]))
    return found


def _over_ssh(command: list[str], host: Host, ssh: Ssh) -> list[str]:
    options = [
        f"-{flag}{value}"
        for flag, value in {"p": ssh.port, "i": ssh.identity, "l": host.user}.items()
        if value
    ]
    # A Python from a cluster's modules does not start without it.
    if libraries := os.environ.get("LD_LIBRARY_PATH"):
        command = ["env", f"LD_LIBRARY_PATH={libraries}", *command]
    return ["ssh", *_SSH_OPTIONS, *options, host.name, f"exec {shlex.join(command)}"]


def is_local(host: Host) -> bool:
    if host.user is not None:
        return False
    return host.name.lower() in ("localhost", socket.gethostname().lower()) or bool(_bindable(host.name))


def _bindable(name: str) -> list[str]:
    """The addresses of a name that are this machine's."""
    found = []
    with contextlib.suppress(OSError, UnicodeError):
        for family, kind, _, _, place in socket.getaddrinfo(name, 0, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(place)
                found.append(str(place[0]))
    return found


def _is_routable(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return not (parsed.is_loopback or parsed.is_link_local)


def own_address(host: Host, remote: str) -> str:
    """This machine's address: that of its name or, if that is loopback, that of the route to `remote`."""
    if routable := [address for address in _bindable(host.name) if _is_routable(address)]:
        return routable[0]
    try:
        family, kind, _, _, place = socket.getaddrinfo(remote, 22, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(place)  # This only consults the routing table.
            return str(probe.getsockname()[0])
    except OSError as cause:
        raise Error(f"this machine has no route to {remote}: {cause.strerror}") from None
