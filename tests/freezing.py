"""Freezing a process, so that a test can rely on its silence."""

import contextlib
import os
import signal
import time
from pathlib import Path


def freeze(pid):
    """Returns once all its threads have stopped.

    `kill` only queues SIGSTOP for one thread. Until that one gets a core, the others go on answering.
    """
    os.kill(pid, signal.SIGSTOP)
    deadline = time.monotonic() + 60
    while _thread_states(pid) - {"T"}:
        assert time.monotonic() < deadline, f"process {pid} does not stop"
        time.sleep(0.001)


def thaw(pid):
    os.kill(pid, signal.SIGCONT)


def _thread_states(pid):
    states = set()
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # The thread has ended.
            states.add((thread / "stat").read_text().rpartition(") ")[2][0])
    return states
