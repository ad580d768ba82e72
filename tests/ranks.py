"""Jobs of tfwire.collectives, formed anew in processes that have imported TensorFlow once."""

import contextlib
import importlib
import os

import forks
from clusters import on_all
from tfwire import _tasks


@contextlib.contextmanager
def processes(count, **variables):
    with forks.launch([variables] * count) as tasks:
        on_all(tasks, _import)
        yield tasks


@contextlib.contextmanager
def job(tasks, protocol="grpc+wire"):
    """Makes `tasks` the ranks of one job, and gives a function that calls another at all of them."""
    spec = _tasks.local_cluster(worker=len(tasks))
    for rank, task in enumerate(tasks):
        task.start(_init, _tasks.tf_config(spec, "worker", rank, protocol))
    _tasks.results(tasks)
    yield lambda function, *arguments: on_all(tasks, function, *arguments)


def _import():
    importlib.import_module("tfwire.collectives")


def _init(variables):
    import tfwire.collectives as hvd

    hvd.shutdown()
    os.environ |= variables
    hvd.init()
