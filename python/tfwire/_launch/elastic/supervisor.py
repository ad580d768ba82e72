"""The main loop of an elastic job: it starts a worker in each free slot, and notes when one exits."""

import contextlib
import functools
import itertools
import json
import signal
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tfwire import _tasks
from tfwire._launch import agent, attempt
from tfwire._launch.attempt import has_passed
from tfwire._launch.connection import Connection
from tfwire._launch.elastic.discovery import Discovery
from tfwire._launch.elastic.endings import Endings
from tfwire._launch.elastic.generations import Record
from tfwire._launch.elastic.membership import Membership
from tfwire._launch.elastic.pool import PoolAttempt
from tfwire._launch.elastic.slots import Policy, Slot, Slots
from tfwire._launch.elastic.workers import TERMINATED, Role, Worker, Workers, names
from tfwire._launch.hosts import Host
from tfwire._launch.job import Job
from tfwire._launch.output import Output
from tfwire._library import log

_TICK_SECONDS = 0.1


def run(job: Job, policy: Policy) -> int:
    output = Output([], job.output_folder, job.is_labelled)
    return attempt.run(job, functools.partial(_ElasticAttempt, job, policy, itertools.count(), output))


class _ElasticAttempt(PoolAttempt):
    def __init__(
        self, job: Job, policy: Policy, numbers: Iterator[int], output: Output, restarts: int, signals: int
    ) -> None:
        super().__init__(job, output, restarts, signals, may_grow=policy.script is not None)
        self._policy, self._numbers = policy, numbers
        self._variables = self._common_variables() | {
            "TFWIRE_MIN_RANKS": str(policy.min_workers),
            "TFWIRE_ELASTIC_TIMEOUT": f"{policy.timeout_seconds:f}".rstrip("0").rstrip("."),
        }
        self._discovery = (
            Discovery(policy.script, policy.slots_per_host, job.start_seconds) if policy.script else None
        )
        self._slots = Slots(policy.cooldown_seconds)
        self._slots.set_hosts(policy.hosts)
        self._has_list = not policy.script
        self._record = Record()
        self._workers = Workers(self._slots, self._record, self._name)
        self._membership = Membership(policy, self._record, self._workers, self._report, self._fail)
        self._endings = Endings(policy, self._workers, self._end, self._fail)
        self._has_started = False
        # Once a member has finished its work, no worker is added.
        self._is_finishing = False

    def run(self) -> int:
        while True:
            self._membership.decide()
            if self._code is None:
                self._fill_slots()
                self._membership.begin_if_ready()
                self._end_if_over()
            if self._code is None:
                self._check_timeouts()
            self._kill_overdue()
            if has_passed(self._terminate_at):
                self._signal_all(signal.SIGTERM)
            if self._code is not None and (not self._workers.running or has_passed(self._kill_at)):
                break
            self._wait(time.monotonic() + _TICK_SECONDS)
        if self._workers.running:
            log(f"killing {', '.join(self._workers.running)}")
        return self._code

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(super().close)
            if self._discovery:
                self._discovery.close()

    # Hosts and slots

    def _fill_slots(self) -> None:
        if self._discovery and (hosts := self._discovery.poll()) is not None:
            self._set_hosts(hosts)
        wanted = self._slots_to_fill()
        for key, _ in wanted:
            if key not in self._agents:
                self._open_agent(key, self._slots.hosts[key])
        self._advance_agents(self._slots.hosts, in_use={it.slot[0] for it in self._workers.running.values()})
        ready = [slot for slot in wanted if slot[0] in self._agents and self._agents[slot[0]].is_ready]
        # The first tasks start together, so that their numbers follow the list.
        if ready and (self._has_started or ready == wanted):
            for slot in ready:
                self._start_worker(slot)
            self._has_started = True

    def _set_hosts(self, hosts: Sequence[Host]) -> None:
        self._slots.set_hosts(hosts)
        self._has_list = True
        for worker in self._workers.running.values():
            if not worker.is_dismissed and not self._slots.is_listed(worker.slot):
                log(f"asking {self._workers.describe(worker)} to leave, since its slot is no longer listed")
                self._workers.dismiss(worker, self._policy.timeout_seconds)

    def _slots_to_fill(self) -> list[Slot]:
        if self._is_finishing or (self._record.latest and not self._workers.with_role(Role.MEMBER)):
            return []
        taken = {it.slot for it in self._workers.running.values()}
        # Before the job starts, each host is tried only once. Otherwise two hosts that time out could be
        # retried in turn for ever.
        can_try = self._can_try if self._has_started else lambda key: key not in self._failures
        free = [it for it in self._slots.usable(time.monotonic()) if it not in taken and can_try(it[0])]
        most = self._policy.max_workers if self._record.latest else self._policy.first_workers
        if most is None:
            return free
        present = len(self._workers.with_role(Role.MEMBER)) + len(self._workers.newcomers())
        return free[: max(most - present, 0)]

    def _start_worker(self, slot: Slot) -> None:
        number, at = next(self._numbers), self._agents[slot[0]]
        assert at.connection and at.address
        worker = Worker(f"worker {number}", slot, at.connection, is_first=not self._has_started)
        self._output.add(worker.name, must_write=worker.is_first)
        self._workers.running[worker.name] = worker
        config = {
            "cluster": {"worker": {str(number): _tasks.join(at.address, 0).removesuffix("0") + agent.PORT}},
            "task": {"type": "worker", "index": number},
            "rpc_layer": self._job.protocol,
        }
        variables = self._variables | {"TF_CONFIG": json.dumps(config), "TFWIRE_ELASTIC_TASK": str(number)}
        at.connection.send(
            "start_elastic", command=self._command, task=worker.name, variables=variables, address=at.address
        )
        if not worker.is_first:
            log(f"starting {self._workers.describe(worker)}")

    # Messages from the agents

    def _handle(self, sender: Connection, message: str, fields: dict[str, Any]) -> None:
        worker = self._workers.running.get(fields.get("task", ""))
        if message == "exited":
            self._output.end_lines(fields["task"])
            code, how = attempt.describe_exit(fields["status"], fields["was_killed"])
            # A worker that the launcher has killed was marked as ended at that time.
            worker = worker or next(it for it in self._workers.ended if it.name == fields["task"])
            self._worker_exited(worker, code, how)
        elif message == "not_started" and worker:
            self._worker_exited(worker, 1, f"has not started: {fields['reason']}")
        elif message == "from_task" and worker:
            self._membership.receive(worker, fields["line"])
        elif message == "closed":
            lost = [it for it in self._workers.running.values() if it.connection is sender]
            if lost and self._code is None:
                log(f"lost {sender.host.name}, with {names(lost)}: {sender.cause_of_end()}")
            for it in lost:
                self._workers.mark_ended(it, attempt.LOST_HOST_CODE)
        self._handle_start(sender, message, fields)

    def _worker_exited(self, worker: Worker, code: int, how: str) -> None:
        was_expected = code == TERMINATED and (worker.is_dismissed or worker.role is Role.LEFT)
        if code != 0 and not was_expected:
            self._report(f"{self._workers.describe(worker)} {how}")
        if code == 0 and worker.role in (Role.MEMBER, Role.LOST):
            self._is_finishing = True
        if worker.code is None:
            self._workers.mark_ended(worker, code)

    # Timeouts, and the end of the job

    def _kill_overdue(self) -> None:
        for worker in [it for it in self._workers.running.values() if has_passed(it.kill_at)]:
            limit = "--elastic-timeout" if self._code is None or worker.role is Role.LEFT else "--grace"
            self._workers.kill(worker, f"it has not ended in time ({limit})")

    def _end_if_over(self) -> None:
        if self._record.latest:
            self._endings.check_members_left()
        elif self._has_started:
            self._endings.check_start(has_free_slots=bool(self._slots_to_fill()))
        elif self._failures and not self._slots_to_fill():
            self._end(1)  # Every host has failed to start.

    def _check_timeouts(self) -> None:
        if self._record.latest:
            count = len(self._workers.with_role(Role.MEMBER))
        else:
            count = len(self._workers.newcomers()) + len(self._slots_to_fill())
            self._endings.check_init_timeout(self._membership.first_hello_at)
        if self._is_finishing or not self._has_list:
            self._endings.clear_shortage()
        else:
            self._endings.check_shortage(count, has_generation=self._record.latest is not None)

    def _end(self, code: int) -> None:
        self._code = code
        for worker in self._workers.with_role(Role.NEWCOMER):
            self._workers.dismiss(worker, self._job.grace_seconds)

    def _report(self, event: str) -> None:
        """Logs an event, unless the job is already ending."""
        if self._code is None:
            log(event)
