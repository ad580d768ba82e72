"""The agents of an elastic job, which are started and ended one by one while the job runs."""

import threading
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tfwire._launch import attempt, connection
from tfwire._launch.attempt import Attempt, has_passed
from tfwire._launch.connection import LOOPBACK, Connection
from tfwire._launch.hosts import Host
from tfwire._launch.job import Job
from tfwire._launch.output import Output
from tfwire._library import Error, log

# A new machine is often listed before its sshd runs, so a host that has failed is tried again.
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 2, 60


@dataclass
class Agent:
    host: Host
    deadline: float
    """When it must be ready."""
    is_local: bool | None = None
    """None while its name is looked up."""
    connection: Connection | None = None
    has_responded: bool = False
    address: str | None = None
    is_ready: bool = False


@dataclass
class _Failure:
    reason: str
    backoff_seconds: float
    retry_at: float


class PoolAttempt(Attempt):
    """An attempt whose hosts may come and go. Hosts are known by their names in lower case."""

    def __init__(self, job: Job, output: Output, restarts: int, signals: int, may_grow: bool) -> None:
        """`may_grow` says that hosts which are not known yet may be added later."""
        super().__init__(job, output, restarts, signals)
        self._agents: dict[str, Agent] = {}
        self._may_grow = may_grow
        self._failures: dict[str, _Failure] = {}
        self._first_script: tuple[str, str | None] | None = None

    def _can_try(self, key: str) -> bool:
        return key in self._agents or key not in self._failures or has_passed(self._failures[key].retry_at)

    def _open_agent(self, key: str, host: Host) -> None:
        opened = self._agents[key] = Agent(host, time.monotonic() + self._job.start_seconds)

        def look_up() -> None:
            opened.is_local = connection.is_local(host)

        # A name server may take many seconds, in which the job's ranks could not re-form.
        lookup = threading.Thread(target=look_up, daemon=True)
        lookup.start()
        lookup.join(0.01)

    def _advance_agents(self, listed: Collection[str], in_use: Collection[str]) -> None:
        for key, it in list(self._agents.items()):
            try:
                if key not in listed and key not in in_use:
                    self._dismiss_agent(key)
                elif not it.is_ready:
                    self._advance(it)
            except Error as cause:
                self._mark_failed(key, str(cause))
        self._failures = {key: it for key, it in self._failures.items() if key in listed}
        # Not while messages are handled, since more events of the same connection may follow.
        for closed in [it for it in self._connections if it not in self._open]:
            self._remove(closed)

    def _handle_start(self, sender: Connection, message: str, fields: dict[str, Any]) -> None:
        """Handles the messages that are about a host, and not about one of its tasks."""
        key = sender.host.name.lower()
        it = self._agents.get(key)
        if not it or it.connection is not sender:
            return
        if message == "ready":
            it.has_responded = True
            if not sender.is_local:
                it.address = connection.remote_address(it.host, fields["address"])
                self._prepare(sender, it.address, ports=0)
        elif message == "prepared":
            self._check(key, it, fields)
        elif message == "refused":
            self._mark_failed(key, fields["reason"])
        elif message == "closed" and it.is_ready:
            del self._agents[key]
            self._back_off(key, "it was lost")
        elif message == "closed":
            self._mark_failed(key, sender.cause_of_end())

    def _advance(self, it: Agent) -> None:
        if has_passed(it.deadline) and not (it.is_local and it.has_responded and not it.address):
            if it.connection and not it.is_local:
                self._remove(it.connection)
            raise Error(self._describe_timeout())
        if it.is_local is not None and not it.connection:
            if not it.is_local and any(other.address == LOOPBACK for other in self._agents.values()):
                raise Error(
                    "it could not reach this machine's tasks, which listen on loopback. List this "
                    "machine by its address on the hosts' network"
                )
            it.connection = Connection(it.host, self._job.ssh, it.is_local)
            self._add(it.connection)
        if it.is_local and it.connection and it.has_responded and not it.address:
            it.address = self._own_address(it.host)
            it.deadline = time.monotonic() + self._job.start_seconds
            if it.address:
                self._prepare(it.connection, it.address, ports=0)

    def _own_address(self, host: Host) -> str | None:
        """None while it depends on a remote host that has not answered yet."""
        others = [it for it in self._agents.values() if not it.is_local]
        if remote := [it.address for it in others if it.address]:
            return connection.own_address(host, remote[0])
        if others:
            return None
        return connection.address_for_later_hosts(host) if self._may_grow else LOOPBACK

    def _check(self, key: str, it: Agent, prepared: dict[str, Any]) -> None:
        if problem := attempt.version_problem(prepared):
            self._mark_failed(key, problem)
            return
        it.is_ready = True
        self._failures.pop(key, None)
        self._first_script = self._first_script or (it.host.name, prepared["digest"])
        if prepared["digest"] != self._first_script[1]:
            self._warn_of_other_script([it.host.name], self._first_script[0])

    def _mark_failed(self, key: str, reason: str) -> None:
        if key not in self._failures or self._failures[key].reason != reason:
            log(f"cannot start on {self._agents[key].host.name}: {reason}")
        self._dismiss_agent(key)
        self._back_off(key, reason)

    def _back_off(self, key: str, reason: str) -> None:
        earlier = self._failures.get(key)
        pause = min(2 * earlier.backoff_seconds, _LAST_RETRY_SECONDS) if earlier else _FIRST_RETRY_SECONDS
        self._failures[key] = _Failure(reason, pause, time.monotonic() + pause)

    def _dismiss_agent(self, key: str) -> None:
        if opened := self._agents.pop(key).connection:
            opened.close_commands()
