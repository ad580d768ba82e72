"""Three hosts with a real sshd each, which last for several tests. See rigs/ssh-hosts.sh."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

_RIG = Path(__file__).parent / "rigs/ssh-hosts.sh"
_LOOPBACK_ONLY = ("UCX_NET_DEVICES", "OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include")


class Hosts:
    def __init__(self, pid):
        self._pid = pid
        self._namespace = Path(f"/proc/{pid}/ns/pid").readlink()

    def start(self, *command, cwd="/", **variables):
        """On node1."""
        enter = ["nsenter", f"--target={self._pid}", "--mount", "--net", "--uts", "--pid", f"--wdns={cwd}"]
        return subprocess.Popen(
            [*enter, *map(str, command)],
            env={k: v for k, v in os.environ.items() if k not in _LOOPBACK_ONLY} | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="surrogateescape",
        )

    def run(self, *command, **options):
        with self.start(*command, **options) as process:
            stdout, stderr = process.communicate()
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def shell(self, script):
        done = self.run("sh", "-ec", script)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def signal(self, started, number):
        """Sends it to the command itself, and not to nsenter."""
        (child,) = (pid for pid, status, _ in self._processes() if f"\nPPid:\t{started.pid}\n" in status)
        os.kill(child, number)

    def commands(self):
        """Those that run on any host, without the rig's own."""
        own = ("sleep infinity", "sshd: /", "cat")
        found = (command for _, _, command in self._processes() if command and not command.startswith(own))
        return [command for command in found if _RIG.name not in command]

    def assert_nothing_is_left(self):
        deadline = time.monotonic() + 20
        while self.commands() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert self.commands() == []

    def _processes(self):
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (folder / "ns/pid").readlink() == self._namespace:
                    command = (folder / "cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace")
                    yield int(folder.name), (folder / "status").read_text(), command.strip()


@contextlib.contextmanager
def started():
    if os.geteuid() != 0 and not os.environ.get("CI"):
        pytest.skip("sshd needs root")
    command = [_RIG, "sh", "-c", "echo up && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as rig:
        try:
            assert rig.stdout.readline() == "up\n"
            first = int(subprocess.check_output(["pgrep", "--parent", str(rig.pid)]))
            yield Hosts(int(subprocess.check_output(["pgrep", "--newest", "--parent", str(first)])))
        finally:
            rig.send_signal(signal.SIGKILL)
