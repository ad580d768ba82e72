"""Runs a host discovery script each second, and never waits for it."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from tfwire._launch import hosts, program
from tfwire._launch.hosts import Host
from tfwire._library import Error, log

_INTERVAL_SECONDS = 1
_MOST_BYTES = 1 << 20
# Runs its arguments. If the launcher is killed, its pipe closes, and this kills all that the script started.
_GUARD = """
exec 3<&0 </dev/null
(read -r _ <&3; kill -9 0) >/dev/null 2>&1 &
"$@" 3<&-
code=$?
{ kill -9 $!; wait $!; } 2>/dev/null
exit $code
"""


def command(text: str) -> list[str]:
    """Reads the option: a file, or a command with arguments, which are split as a shell splits them."""
    try:
        first, *arguments = [text] if os.path.isfile(text) else shlex.split(text) or [""]  # noqa: PTH113
    except ValueError as cause:
        raise Error(f"--host-discovery-script {text}: {cause}") from None
    path = Path(os.path.expanduser(first))  # noqa: PTH111 (pathlib raises for an unknown user)
    if os.path.isfile(path):  # noqa: PTH113 (pathlib raises for a long name)
        if path.suffix != ".py" and not os.access(path, os.X_OK):
            raise Error(f"--host-discovery-script {first}: it is not executable; use chmod +x")
        return program.with_interpreter([str(path.absolute()), *arguments])
    if not shutil.which(first):
        raise Error(f"--host-discovery-script {first}: there is no such file")
    return [first, *arguments]


class Discovery:
    def __init__(self, command: Sequence[str], slots_per_host: int | None, timeout_seconds: float) -> None:
        self._command, self._slots_per_host, self._timeout_seconds = command, slots_per_host, timeout_seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._started_at = -float("inf")
        self._stdout, self._stderr = bytearray(), bytearray()
        self._last: list[Host] | None = None
        self._is_failing = False

    def poll(self) -> list[Host] | None:
        """The hosts, if a run of the script has just succeeded. A failure of the first run is an error."""
        try:
            found = self._advance()
        except Error as cause:
            self.close()
            if self._last is None:
                raise Error(f"the host discovery script has failed: {cause}") from None
            if not self._is_failing:
                log(f"the host discovery script has failed, so the hosts stay as they are: {cause}")
            self._is_failing = True
            return None
        if found is not None:
            self._last, self._is_failing = found, False
        return found

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with process, contextlib.suppress(ProcessLookupError):
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)

    def _advance(self) -> list[Host] | None:
        if not self._process:
            if time.monotonic() >= self._started_at + _INTERVAL_SECONDS:
                self._start()
            return None
        code = self._process.poll()
        for pipe, kept in ((self._process.stdout, self._stdout), (self._process.stderr, self._stderr)):
            assert pipe is not None
            with contextlib.suppress(BlockingIOError):
                kept += os.read(pipe.fileno(), _MOST_BYTES)
        if len(self._stdout) + len(self._stderr) > _MOST_BYTES:
            raise Error("it has printed more than 1 MiB")
        if code is None:
            if time.monotonic() >= self._started_at + self._timeout_seconds:
                raise Error(f"it has not ended after {self._timeout_seconds} s (--start-timeout)")
            return None
        self.close()
        if code != 0:
            last_line = self._stderr.decode(errors="replace").strip().splitlines()[-1:]
            raise Error(": ".join([f"it exited with {code}", *last_line]))
        found = hosts.from_script(bytes(self._stdout), self._slots_per_host)
        # A pipeline whose first command fails prints nothing and exits with 0. That must not end the job.
        if self._last and not found:
            raise Error("it has listed no host")
        return found

    def _start(self) -> None:
        self._started_at = time.monotonic()
        self._stdout, self._stderr = bytearray(), bytearray()
        try:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, "sh", *self._command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as cause:
            raise Error(f"it cannot be started: {cause.strerror}") from None
        for pipe in (self._process.stdout, self._process.stderr):
            assert pipe is not None
            os.set_blocking(pipe.fileno(), False)
