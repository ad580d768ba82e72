"""SIGTERM as a notice to leave the job at the next commit."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

EXIT_CODE = 128 + signal.SIGTERM
"""As if the signal had ended the process, so that an operator starts the task again."""

# A rank that is waiting for its group to form will not reach a commit, so it exits after this long.
_GRACE_SECONDS = 2

_noticed_at: float | None = None


def is_noticed() -> bool:
    return _noticed_at is not None


def exit_if_overdue(waiting_since: float) -> None:
    if _noticed_at is not None and time.monotonic() - max(_noticed_at, waiting_since) >= _GRACE_SECONDS:
        raise SystemExit(EXIT_CODE)


@contextlib.contextmanager
def noticing() -> Iterator[None]:
    """A handler of the program's own is still called. Python lets only the main thread set one."""
    previous = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or previous is None:
        yield
        return

    def notice(number: int, frame: FrameType | None) -> None:
        global _noticed_at
        _noticed_at = _noticed_at or time.monotonic()
        if callable(previous):
            previous(number, frame)

    signal.signal(signal.SIGTERM, notice)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
