"""The workers of an elastic job, and how the launcher stops one."""

import enum
import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tfwire._launch.connection import Connection
from tfwire._launch.elastic.generations import Record
from tfwire._launch.elastic.slots import Slot, Slots
from tfwire._library import log

TERMINATED, KILLED = 128 + signal.SIGTERM, 128 + signal.SIGKILL


class Role(enum.Enum):
    NEWCOMER = enum.auto()
    """It has not been in any generation yet."""
    MEMBER = enum.auto()
    LEFT = enum.auto()
    """It has voted for a generation without itself."""
    LOST = enum.auto()
    """The others have formed a generation without it."""


@dataclass(eq=False)
class Worker:
    name: str
    slot: Slot
    connection: Connection
    is_first: bool
    """Whether it was started with the job, and not added later."""
    role: Role = Role.NEWCOMER
    member: str | None = None
    """The string that identifies it in a generation. It sends that when it calls `init()`."""
    is_dismissed: bool = False
    """Whether the launcher has asked it to end."""
    kill_at: float | None = None
    code: int | None = None


class Workers:
    def __init__(self, slots: Slots, record: Record, name: Callable[[str, Connection], str]) -> None:
        self.running: dict[str, Worker] = {}
        self.ended: list[Worker] = []
        """In the order in which they ended."""
        self._slots, self._record, self._name = slots, record, name

    def all(self) -> list[Worker]:
        return [*self.ended, *self.running.values()]

    def with_role(self, role: Role) -> list[Worker]:
        return [it for it in self.running.values() if it.role is role]

    def newcomers(self) -> list[Worker]:
        return [it for it in self.with_role(Role.NEWCOMER) if not it.is_dismissed]

    def describe(self, worker: Worker) -> str:
        return self._name(worker.name, worker.connection)

    def mark_ended(self, worker: Worker, code: int) -> None:
        worker.code = code
        del self.running[worker.name]
        self.ended.append(worker)
        if worker.member is not None:
            self._record.remove(worker.member)
        # Also after a SIGTERM from elsewhere, which means that the machine is about to be preempted.
        if not worker.is_dismissed:
            self._slots.ban(worker.slot, time.monotonic())

    def dismiss(self, worker: Worker, seconds: float) -> None:
        """Asks it to end, and has it killed if it has not after `seconds`."""
        if not worker.is_dismissed and worker.role is not Role.LEFT:
            worker.connection.send("signal", number=signal.SIGTERM, task=worker.name)
        worker.is_dismissed = True
        worker.kill_at = min(worker.kill_at or float("inf"), time.monotonic() + seconds)

    def kill(self, worker: Worker, reason: str) -> None:
        """It does not wait for the worker to end, since its host may be unreachable."""
        log(f"killing {self.describe(worker)}: {reason}")
        worker.connection.send("signal", number=signal.SIGKILL, task=worker.name)
        self.mark_ended(worker, KILLED)


def names(workers: Iterable[Worker]) -> str:
    return ", ".join(it.name for it in workers)


def counted(count: int) -> str:
    return "1 worker" if count == 1 else f"{count} workers"
