"""A job that goes on when its tasks fail, leave or come."""

import contextlib
import enum
import functools
import itertools
import json
import signal
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tfwire import _tasks
from tfwire._launch import agent, attempt, generations
from tfwire._launch.attempt import has_passed
from tfwire._launch.connection import Connection
from tfwire._launch.discovery import Discovery
from tfwire._launch.generations import Generation
from tfwire._launch.hosts import Host
from tfwire._launch.job import Job
from tfwire._launch.output import Output
from tfwire._launch.pool import PoolAttempt
from tfwire._launch.slots import Policy, Slot, Slots
from tfwire._library import say

_TICK_SECONDS = 0.1
# A job whose tasks all end within this time is not said to be waiting.
_QUIET_SECONDS = 0.5
# The tasks' own wait has the same limit, and their error should come first.
_OVERTIME_SECONDS = 3
_TERMINATED, _KILLED = 128 + signal.SIGTERM, 128 + signal.SIGKILL


def run(job: Job, policy: Policy) -> int:
    output = Output([], job.output_folder, job.is_labelled)
    return attempt.run(job, functools.partial(_ElasticAttempt, job, policy, itertools.count(), output))


class _Role(enum.Enum):
    NEWCOMER = enum.auto()
    MEMBER = enum.auto()
    LEFT = enum.auto()
    """It has voted for a generation without itself."""
    LOST = enum.auto()
    """The others have formed a generation without it."""


@dataclass(eq=False)
class _Task:
    name: str
    slot: Slot
    connection: Connection
    is_first: bool
    role: _Role = _Role.NEWCOMER
    member: str | None = None
    """From its hello."""
    is_dismissed: bool = False
    """The launcher has asked it to end."""
    kill_at: float | None = None
    code: int | None = None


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
        self._record = generations.Record()
        self._running: dict[str, _Task] = {}
        # In the order of their ends.
        self._ended: list[_Task] = []
        self._has_started = False
        self._is_finishing = False
        self._first_hello_at: float | None = None
        self._short_since: float | None = None
        self._has_said_short = False

    def run(self) -> int:
        while True:
            self._decide()
            if self._code is None:
                self._follow_hosts()
                self._begin()
                self._end_if_over()
            if self._code is None:
                self._bound_the_wait()
            self._kill_overdue()
            if has_passed(self._terminate_at):
                self._signal_all(signal.SIGTERM)
            if self._code is not None and (not self._running or has_passed(self._kill_at)):
                break
            self._wait(time.monotonic() + _TICK_SECONDS)
        if self._running:
            say(f"killing {', '.join(self._running)}")
        return self._code

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(super().close)
            if self._discovery:
                self._discovery.close()

    # Hosts and slots

    def _follow_hosts(self) -> None:
        if self._discovery and (hosts := self._discovery.poll()) is not None:
            self._take_list(hosts)
        wanted = self._slots_to_fill()
        for key, _ in wanted:
            if key not in self._agents:
                self._open_agent(key, self._slots.hosts[key])
        self._advance_agents(self._slots.hosts, in_use={it.slot[0] for it in self._running.values()})
        ready = [slot for slot in wanted if slot[0] in self._agents and self._agents[slot[0]].is_ready]
        # The first tasks start together, so that their numbers follow the list.
        if ready and (self._has_started or ready == wanted):
            for slot in ready:
                self._start_task(slot)
            self._has_started = True

    def _take_list(self, hosts: Sequence[Host]) -> None:
        self._slots.set_hosts(hosts)
        self._has_list = True
        for task in self._running.values():
            if not task.is_dismissed and not self._slots.is_listed(task.slot):
                say(f"asking {self._describe(task)} to leave, since its slot is no longer listed")
                self._dismiss(task, self._policy.timeout_seconds)

    def _slots_to_fill(self) -> list[Slot]:
        if self._is_finishing or (self._record.latest and not self._with_role(_Role.MEMBER)):
            return []
        taken = {it.slot for it in self._running.values()}
        # Before the first start each host has one try, or two that time out could take turns for ever.
        can_try = self._can_try if self._has_started else lambda key: key not in self._failures
        free = [it for it in self._slots.usable(time.monotonic()) if it not in taken and can_try(it[0])]
        most = self._policy.max_workers if self._record.latest else self._policy.first_workers
        if most is None:
            return free
        return free[: max(most - len(self._with_role(_Role.MEMBER)) - len(self._newcomers()), 0)]

    def _start_task(self, slot: Slot) -> None:
        number, at = next(self._numbers), self._agents[slot[0]]
        assert at.connection and at.address
        task = _Task(f"worker {number}", slot, at.connection, is_first=not self._has_started)
        self._output.add(task.name, must_write=task.is_first)
        self._running[task.name] = task
        config = {
            "cluster": {"worker": {str(number): _tasks.join(at.address, 0).removesuffix("0") + agent.PORT}},
            "task": {"type": "worker", "index": number},
            "rpc_layer": self._job.protocol,
        }
        variables = self._variables | {"TF_CONFIG": json.dumps(config), "TFWIRE_ELASTIC_TASK": str(number)}
        at.connection.send(
            "start_elastic", command=self._command, task=task.name, variables=variables, address=at.address
        )
        if not task.is_first:
            say(f"starting {self._describe(task)}")

    # Messages

    def _handle(self, sender: Connection, message: str, fields: dict[str, Any]) -> None:
        task = self._running.get(fields.get("task", ""))
        if message == "exited":
            self._output.end_lines(fields["task"])
            code, how = attempt.describe_exit(fields["status"], fields["was_killed"])
            self._task_exited(task or next(it for it in self._ended if it.name == fields["task"]), code, how)
        elif message == "not_started" and task:
            self._task_exited(task, 1, f"has not started: {fields['reason']}")
        elif message == "said" and task:
            self._hear(task, fields["line"])
        elif message == "closed":
            lost = [it for it in self._running.values() if it.connection is sender]
            if lost and self._code is None:
                say(f"lost {sender.host.name}, with {_names(lost)}: {sender.cause_of_end()}")
            for it in lost:
                self._forget(it, attempt.LOST_HOST_CODE)
        self._handle_start(sender, message, fields)

    def _hear(self, task: _Task, line: str) -> None:
        try:
            message = generations.parse(line)
        except ValueError:
            self._kill(task, "it has sent the launcher a malformed message")
            return
        if isinstance(message, str):
            self._greet(task, message)
        elif task.member is not None and self._record.propose(task.member, message, time.monotonic()):
            self._decide()
        else:
            self._tell([task])

    def _greet(self, task: _Task, member: str) -> None:
        if task.member not in (None, member):
            self._kill(task, "it has opened a second group, and a task of an elastic job has only one")
            return
        task.member = member
        self._record.add(member)
        self._first_hello_at = self._first_hello_at or time.monotonic()
        self._tell([task])

    def _tell(self, tasks: Iterable[_Task]) -> None:
        """Sends the latest generation, once to each host."""
        if not self._record.latest:
            return
        by_host: dict[Connection, list[str]] = {}
        for task in tasks:
            by_host.setdefault(task.connection, []).append(task.name)
        for to, names in by_host.items():
            to.send("tell", tasks=names, line=self._record.latest.line())

    # Generations

    def _begin(self) -> None:
        if self._record.latest or any(it.is_first and it.member is None for it in self._newcomers()):
            return
        members = [it.member for it in self._newcomers() if it.member is not None]
        if len(members) >= self._policy.min_workers:
            self._announce(self._record.begin(members))

    def _decide(self) -> None:
        if not (chosen := self._record.decide(time.monotonic())):
            return
        generation, members = chosen.generation, set(chosen.generation.members)
        for task in [*self._ended, *self._running.values()]:
            if task.role is not _Role.MEMBER or task.member in members:
                continue
            task.role = _Role.LEFT if task.member in chosen.voters else _Role.LOST
            if task.code is None and task.role is _Role.LOST:
                self._kill(task, "the other workers have lost it")
            elif task.code is None:
                task.kill_at = task.kill_at or time.monotonic() + self._policy.timeout_seconds
                self._say(f"{self._describe(task)} has left")
        self._announce(generation)
        limit = self._policy.reset_limit
        if members and limit is not None and generation.number > limit:
            self._fail(
                1, f"ending the job, since its workers have changed more than --reset-limit {limit} allows"
            )
        elif members:
            size = _workers(len(members))
            self._say(f"generation {generation.number} has {size}, from step {generation.step}")

    def _announce(self, generation: Generation) -> None:
        members = set(generation.members)
        for task in [*self._ended, *self._running.values()]:
            if task.member in members:
                task.role = _Role.MEMBER
        self._tell(it for it in self._running.values() if it.member is not None)

    # Ends of tasks

    def _task_exited(self, task: _Task, code: int, how: str) -> None:
        was_expected = code == _TERMINATED and (task.is_dismissed or task.role is _Role.LEFT)
        if code != 0 and not was_expected:
            self._say(f"{self._describe(task)} {how}")
        if code == 0 and task.role in (_Role.MEMBER, _Role.LOST):
            self._is_finishing = True
        if task.code is None:
            self._forget(task, code)

    def _forget(self, task: _Task, code: int) -> None:
        task.code = code
        self._ended.append(self._running.pop(task.name))
        if task.member is not None:
            self._record.remove(task.member)
        # Also after a SIGTERM from elsewhere, which says that the machine is about to go.
        if not task.is_dismissed:
            self._slots.ban(task.slot, time.monotonic())

    def _dismiss(self, task: _Task, seconds: float) -> None:
        if not task.is_dismissed and task.role is not _Role.LEFT:
            task.connection.send("signal", number=signal.SIGTERM, task=task.name)
        task.is_dismissed = True
        task.kill_at = min(task.kill_at or float("inf"), time.monotonic() + seconds)

    def _kill(self, task: _Task, reason: str) -> None:
        """Does not wait for its end, since its host may be cut off."""
        say(f"killing {self._describe(task)}: {reason}")
        task.connection.send("signal", number=signal.SIGKILL, task=task.name)
        self._forget(task, _KILLED)

    def _kill_overdue(self) -> None:
        for task in [it for it in self._running.values() if has_passed(it.kill_at)]:
            limit = "--elastic-timeout" if self._code is None or task.role is _Role.LEFT else "--grace"
            self._kill(task, f"it has not ended in time ({limit})")

    # The end of the job

    def _end_if_over(self) -> None:
        if not self._record.latest:
            self._end_if_start_has_failed()
        elif not self._with_role(_Role.MEMBER):
            last = [it for it in self._ended if it.role is _Role.MEMBER]
            code = _first_failure(last) if last else _TERMINATED
            if code != 0:
                say("the job is over, since no worker that has its state is left")
            self._end(code)

    def _end_if_start_has_failed(self) -> None:
        if not self._has_started:
            # Every host has had its try.
            if self._failures and not self._slots_to_fill():
                self._end(1)
            return
        coming = self._newcomers()
        if not any(it.is_first or it.member is not None for it in coming):
            # With a new list of hosts, the job starts on those.
            if not all(it.is_dismissed for it in [*self._ended, *self._running.values()]):
                self._end(_first_failure(it for it in self._ended if not it.is_dismissed))
            return
        is_settled = not (self._discovery or self._policy.cooldown_seconds or self._slots_to_fill())
        # While some have yet to call init(), they may be about to fail in the same way and to say why.
        if is_settled and len(coming) < self._policy.min_workers and all(it.member for it in coming):
            reason = f"the job cannot start: it has {self._describe_shortage(len(coming))}"
            self._fail(_first_failure(self._ended) or 1, reason)

    def _end(self, code: int) -> None:
        self._code = code
        for task in self._with_role(_Role.NEWCOMER):
            self._dismiss(task, self._job.grace_seconds)

    def _bound_the_wait(self) -> None:
        now, timeout = time.monotonic(), self._policy.timeout_seconds
        if self._record.latest:
            count = len(self._with_role(_Role.MEMBER))
        else:
            count = len(self._newcomers()) + len(self._slots_to_fill())
            silent = [it for it in self._newcomers() if it.member is None]
            if silent and self._first_hello_at and now >= self._first_hello_at + timeout:
                late = f"{_names(silent)} did not call init() within {timeout:g} s of the others"
                self._fail(1, f"the job cannot start: {late} (--elastic-timeout)")
        if count >= self._policy.min_workers or self._is_finishing or not self._has_list:
            self._short_since, self._has_said_short = None, False
            return
        self._short_since = self._short_since or now
        shortage = self._describe_shortage(count)
        if now >= self._short_since + _QUIET_SECONDS and not self._has_said_short:
            say(f"waiting up to {timeout:g} s for more workers: the job has {shortage}")
            self._has_said_short = True
        if now >= self._short_since + timeout + (_OVERTIME_SECONDS if self._record.latest else 0):
            self._fail(1, f"ending the job: after {timeout:g} s (--elastic-timeout) it has {shortage}")

    def _with_role(self, role: _Role) -> list[_Task]:
        return [it for it in self._running.values() if it.role is role]

    def _newcomers(self) -> list[_Task]:
        return [it for it in self._with_role(_Role.NEWCOMER) if not it.is_dismissed]

    def _describe(self, task: _Task) -> str:
        return self._name(task.name, task.connection)

    def _describe_shortage(self, count: int) -> str:
        return f"{_workers(count)}, and --min-np is {self._policy.min_workers}"

    def _say(self, news: str) -> None:
        """Unless the job is ending."""
        if self._code is None:
            say(news)


def _first_failure(tasks: Iterable[_Task]) -> int:
    return next((it.code for it in tasks if it.code), 0)


def _names(tasks: Iterable[_Task]) -> str:
    return ", ".join(it.name for it in tasks)


def _workers(count: int) -> str:
    return f"{count} worker{'s' * (count != 1)}"
