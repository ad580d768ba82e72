"""An elastic job without a launcher, as on Kubernetes: tasks that a test kills, freezes and starts again."""

import contextlib
import os
import select
import signal
import time

from tfwire import _tasks

TIMEOUT = 120


class Job:
    def __init__(self, stack, size, launch, protocol, settings):
        self._stack, self._launch, self._protocol = stack, launch, protocol
        self._cluster = _tasks.local_cluster(worker=size)
        self._settings = {"TFWIRE_SECRET": "of the job"} | settings
        self.tasks = dict(enumerate(stack.enter_context(launch([self._variables(it) for it in range(size)]))))

    def restart(self, index, **settings):
        (self.tasks[index],) = self._stack.enter_context(self._launch([self._variables(index) | settings]))
        return self.tasks[index]

    def kill(self, index):
        os.kill(self.tasks.pop(index).pid, signal.SIGKILL)

    def signal(self, index, number):
        os.kill(self.tasks[index].pid, number)

    def start(self, function, *arguments):
        for task in self.tasks.values():
            task.start(function, *arguments)

    def results(self):
        return _tasks.results(list(self.tasks.values()))

    def call(self, function, *arguments):
        self.start(function, *arguments)
        return self.results()

    def _variables(self, index):
        return _tasks.tf_config(self._cluster, "worker", index, self._protocol) | self._settings


@contextlib.contextmanager
def job(size, launch=_tasks.launch, protocol="grpc+wire", **settings):
    with contextlib.ExitStack() as stack:
        yield Job(stack, size, launch, protocol, settings)


def wait_until(condition, running=()):
    """The tasks that are `running` must not return meanwhile."""
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "it hangs"
        for task in select.select(running, [], [], 0.01)[0]:
            raise AssertionError(f"a task has returned {task.result()}")
