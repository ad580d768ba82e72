"""The loop around an elastic function: commits, recoveries and planned changes."""

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import tensorflow as tf

from tfwire import _job, _library, _ranks
from tfwire.collectives import _eager, _keras, _traces, _world
from tfwire.collectives._state import gather_by_rank
from tfwire.collectives.elastic import _preemption

if TYPE_CHECKING:
    from tfwire.collectives.elastic._state import State

T = TypeVar("T")


class HorovodInternalError(RuntimeError):
    """Raising it within `run` returns all ranks to the last commit, as the loss of a rank does."""


class HostsUpdatedInterrupt(RuntimeError):
    """A commit raises it at every rank when a rank is about to be added or to leave. Do not catch it."""

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__("the job's ranks are about to change")
        self.skip_sync = skip_sync


class _Run:
    """One call of an elastic function.

    A *step* is the work between two commits. Once any rank has passed a commit, all have finished its step.
    So if a commit fails, the ranks agree on either this step or the one before. A rank has both: its present
    state, and its last copy.
    """

    # The job's commits so far, counted over all calls.
    committed = 0

    def __init__(self, state: "State", name: str) -> None:
        self.state, self._name = state, name
        self._has_state = not _job.generation().is_newcomer
        self._is_in_commit = self._is_change_planned = self._is_leaving = False

    def call(self, function: Callable[[], T]) -> T:
        was_reset = not self._has_state
        if self._has_state:
            self.state.save()
        else:
            self._reform()
        while True:
            try:
                self._sync(was_reset)
                return self._call_once(function)
            except HostsUpdatedInterrupt:
                pass
            except HorovodInternalError:
                self._is_change_planned = False
            except (tf.errors.OpError, _library.Error) as error:
                if not _is_from_lost_rank(error):
                    raise
                self._is_change_planned = False
            self._reform()
            was_reset = True

    def check_for_changes(self, *, saves: bool) -> None:
        """Raises `HostsUpdatedInterrupt` if any rank wants a change. With `saves` it also commits."""
        if tf.inside_function():
            raise ValueError("a state cannot be committed within a tf.function: do it after the call")
        self._is_in_commit = True
        wants_change = _preemption.is_noticed() or _job.generation().has_newcomers
        is_changing = _ranks.is_true_anywhere(_eager.group(()), "commit", wants_change)
        if saves or is_changing:
            self.state.save()
            _Run.committed += 1
        self._is_in_commit = False
        if is_changing:
            raise HostsUpdatedInterrupt

    def _call_once(self, function: Callable[[], T]) -> T:
        try:
            result = function()
        except HostsUpdatedInterrupt:
            self._prepare_change()
            raise
        # No rank returns until all have finished. If one is lost before that, the others call the function
        # again, and so redo its last work, such as saving the model.
        self._is_in_commit = True
        _ranks.is_true_anywhere(_eager.group(()), "the end of elastic.run", False)
        return result

    def _prepare_change(self) -> None:
        self._is_leaving = _preemption.is_noticed()
        found = gather_by_rank(self._is_leaving, "who leaves")
        self.state._before_change([rank for rank, is_leaving in found.items() if is_leaving])
        self._is_change_planned = True

    def _reform(self) -> None:
        finished = _Run.committed + self._is_in_commit
        if self._is_leaving:
            _job.retire(finished)
            raise SystemExit(_preemption.EXIT_CODE)
        start = time.monotonic()
        _ranks.reform(finished if self._has_state else None, lambda: _preemption.exit_if_overdue(start))
        _traces.invalidate(logs_reason=_world.rank() == 0)
        agreed = _job.generation().step
        if self._is_in_commit and agreed == finished:
            self.state.save()
        elif self._has_state and not self._is_change_planned:
            self.state.restore()
        _Run.committed, self._is_in_commit = agreed, False

    def _sync(self, was_reset: bool) -> None:
        names = gather_by_rank(self._name, "elastic function")
        if self._name != names[0]:
            raise _library.Error(f"this rank has called {self._name}, but the job is in {names[0]}")
        self._is_change_planned = False
        self.state._after_change()
        if was_reset:
            self.state.on_reset()
        self.state.sync()
        self.state.save()
        self._has_state = True


def _is_from_lost_rank(error: Exception) -> bool:
    """Whether re-forming can recover from it.

    An error of the program itself does not count, even if another rank has meanwhile died of the same error.
    """
    # Keras and tf.py_function change an error's type, and keep its text.
    is_from_collective = '" failed: ' in str(error)
    is_loss = isinstance(error, tf.errors.UnavailableError | tf.errors.AbortedError) or is_from_collective
    return is_loss and bool(_job.generation().needs_reforming)


current: _Run | None = None


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Makes a function, whose first argument is a `State`, go on when ranks are lost or added.

    Before each call of it, every rank gets the state of rank 0. If a rank is lost, the others return to the
    last commit, form a new group and call it again. New processes are let in at a commit. That is also when a
    rank that has received SIGTERM leaves, by raising `SystemExit`.

    Raises:
        tfwire.Error: if the job has gone on without this rank, or has had too few ranks for longer than
        TFWIRE_ELASTIC_TIMEOUT.
    """

    @functools.wraps(func)
    def elastic(state: "State", *arguments: Any, **options: Any) -> T:
        global current
        if not hasattr(state, "_after_change"):
            raise TypeError(f"the first argument must be an elastic State, and not {type(state).__name__}")
        if current is not None:
            raise ValueError("an elastic function cannot be called while another is running")
        _world.rank()  # Before init() it raises what Horovod does.
        _keras.patch()
        current = _Run(state, getattr(func, "__qualname__", type(func).__name__))
        _job.admit_newcomers(True)
        try:
            with _preemption.noticing():
                return current.call(lambda: func(state, *arguments, **options))
        finally:
            current = None
            _job.admit_newcomers(False)

    return elastic
