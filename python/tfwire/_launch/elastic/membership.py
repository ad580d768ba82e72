"""The launcher's side of the protocol in `generations`: it takes the workers' messages, and replies."""

import time
from collections.abc import Callable, Iterable

from tfwire._launch.connection import Connection
from tfwire._launch.elastic import generations
from tfwire._launch.elastic.generations import Generation, Record
from tfwire._launch.elastic.slots import Policy
from tfwire._launch.elastic.workers import Role, Worker, Workers, counted


class Membership:
    def __init__(
        self,
        policy: Policy,
        record: Record,
        workers: Workers,
        report: Callable[[str], None],
        fail: Callable[[int, str], None],
    ) -> None:
        """`report` logs an event, and `fail` ends the job with an exit code and a reason."""
        self._policy, self._record, self._workers = policy, record, workers
        self._report, self._fail = report, fail
        self.first_hello_at: float | None = None

    def receive(self, worker: Worker, line: str) -> None:
        try:
            message = generations.parse(line)
        except ValueError:
            self._workers.kill(worker, "it has sent the launcher a malformed message")
            return
        if isinstance(message, str):
            self._receive_hello(worker, message)
        elif worker.member is not None and self._record.propose(worker.member, message, time.monotonic()):
            self.decide()
        else:
            self._send_latest([worker])

    def begin_if_ready(self) -> None:
        """Forms generation 0 once all the first workers have called `init()`, if there are enough."""
        newcomers = self._workers.newcomers()
        if self._record.latest or any(it.is_first and it.member is None for it in newcomers):
            return
        members = [it.member for it in newcomers if it.member is not None]
        if len(members) >= self._policy.min_workers:
            self._announce(self._record.begin(members))

    def decide(self) -> None:
        """Starts the next generation, if the record accepts a proposal now."""
        if not (chosen := self._record.decide(time.monotonic())):
            return
        generation, members = chosen.generation, set(chosen.generation.members)
        for worker in self._workers.all():
            if worker.role is Role.MEMBER and worker.member not in members:
                self._remove(worker, Role.LEFT if worker.member in chosen.voters else Role.LOST)
        self._announce(generation)
        limit = self._policy.reset_limit
        if members and limit is not None and generation.number > limit:
            self._fail(
                1, f"ending the job, since its workers have changed more than --reset-limit {limit} allows"
            )
        elif members:
            size = counted(len(members))
            self._report(f"generation {generation.number} has {size}, from step {generation.step}")

    def _receive_hello(self, worker: Worker, member: str) -> None:
        if worker.member not in (None, member):
            self._workers.kill(
                worker, "it has opened a second group, and a task of an elastic job has only one"
            )
            return
        worker.member = member
        self._record.add(member)
        self.first_hello_at = self.first_hello_at or time.monotonic()
        self._send_latest([worker])

    def _remove(self, worker: Worker, role: Role) -> None:
        worker.role = role
        if worker.code is not None:
            return
        if role is Role.LOST:
            self._workers.kill(worker, "the other workers have lost it")
        else:
            worker.kill_at = worker.kill_at or time.monotonic() + self._policy.timeout_seconds
            self._report(f"{self._workers.describe(worker)} has left")

    def _announce(self, generation: Generation) -> None:
        members = set(generation.members)
        for worker in self._workers.all():
            if worker.member in members:
                worker.role = Role.MEMBER
        self._send_latest(it for it in self._workers.running.values() if it.member is not None)

    def _send_latest(self, workers: Iterable[Worker]) -> None:
        """Sends the latest generation, in one message to each host."""
        if not self._record.latest:
            return
        by_host: dict[Connection, list[str]] = {}
        for worker in workers:
            by_host.setdefault(worker.connection, []).append(worker.name)
        for connection, names in by_host.items():
            connection.send("to_tasks", tasks=names, line=self._record.latest.line())
