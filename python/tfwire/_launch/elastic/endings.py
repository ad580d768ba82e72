"""The conditions on which an elastic job ends, and its exit code for each."""

import time
from collections.abc import Callable, Iterable

from tfwire._launch.elastic.slots import Policy
from tfwire._launch.elastic.workers import TERMINATED, Role, Worker, Workers, counted, names
from tfwire._library import log

# A shortage of workers is logged only after this long, so that a job whose workers all exit logs none.
_QUIET_SECONDS = 0.5
# The workers wait for each other with the same timeout. The launcher waits a little longer, so that their
# error comes first.
_EXTRA_SECONDS = 3


class Endings:
    def __init__(
        self, policy: Policy, workers: Workers, end: Callable[[int], None], fail: Callable[[int, str], None]
    ) -> None:
        """`end` lets the job end with an exit code. `fail` also logs a reason, and stops all workers."""
        self._policy, self._workers, self._end, self._fail = policy, workers, end, fail
        self._short_since: float | None = None
        self._has_logged_shortage = False

    def check_members_left(self) -> None:
        """For a job that has a generation. It ends with the last of its members."""
        if self._workers.with_role(Role.MEMBER):
            return
        last = [it for it in self._workers.ended if it.role is Role.MEMBER]
        code = _first_failure(last) if last else TERMINATED
        if code != 0:
            log("the job is over, since no worker that has its state is left")
        self._end(code)

    def check_start(self, has_free_slots: bool) -> None:
        """For a job whose first workers have been started, but have not formed a generation."""
        newcomers, ended = self._workers.newcomers(), self._workers.ended
        if not any(it.is_first or it.member is not None for it in newcomers):
            # If all were dismissed, the list of hosts has changed, and the job starts on the new ones.
            if not all(it.is_dismissed for it in self._workers.all()):
                self._end(_first_failure(it for it in ended if not it.is_dismissed))
            return
        may_get_more = self._policy.script or self._policy.cooldown_seconds or has_free_slots
        # Workers that have yet to call init() may be about to fail in the same way, and to print why.
        have_all_joined = all(it.member for it in newcomers)
        if not may_get_more and have_all_joined and len(newcomers) < self._policy.min_workers:
            reason = f"the job cannot start: it has {self._describe_shortage(len(newcomers))}"
            self._fail(_first_failure(ended) or 1, reason)

    def check_init_timeout(self, first_hello_at: float | None) -> None:
        timeout = self._policy.timeout_seconds
        late = [it for it in self._workers.newcomers() if it.member is None]
        if late and first_hello_at and time.monotonic() >= first_hello_at + timeout:
            problem = f"{names(late)} did not call init() within {timeout:g} s of the others"
            self._fail(1, f"the job cannot start: {problem} (--elastic-timeout)")

    def check_shortage(self, count: int, has_generation: bool) -> None:
        """Fails the job if it has had fewer than --min-np workers for too long."""
        if count >= self._policy.min_workers:
            self.clear_shortage()
            return
        now, timeout = time.monotonic(), self._policy.timeout_seconds
        self._short_since = self._short_since or now
        shortage = self._describe_shortage(count)
        if now >= self._short_since + _QUIET_SECONDS and not self._has_logged_shortage:
            log(f"waiting up to {timeout:g} s for more workers: the job has {shortage}")
            self._has_logged_shortage = True
        if now >= self._short_since + timeout + (_EXTRA_SECONDS if has_generation else 0):
            self._fail(1, f"ending the job: after {timeout:g} s (--elastic-timeout) it has {shortage}")

    def clear_shortage(self) -> None:
        self._short_since, self._has_logged_shortage = None, False

    def _describe_shortage(self, count: int) -> str:
        return f"{counted(count)}, and --min-np is {self._policy.min_workers}"


def _first_failure(workers: Iterable[Worker]) -> int:
    return next((it.code for it in workers if it.code), 0)
