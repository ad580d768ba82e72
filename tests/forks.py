"""Tasks that are forked from a process which has imported TensorFlow, and so start seconds sooner."""

import multiprocessing
import os
import random

import numpy as np

from tfwire import _tasks

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "tensorflow", __name__])


def launch(environments, mpirun=False, anew=False):
    """A fork skips Python's exit handlers and is no child of this process: start a task `anew` for either."""
    changed = {name for variables in environments for name, _ in variables.items() - os.environ.items()}
    may_affect_imports = any(not name.startswith("TFWIRE_") for name in changed - {"TF_CONFIG"})
    return _tasks.launch(environments, mpirun, _tasks.start_anew if anew or may_affect_imports else _fork)


def _fork(stack, environments, folder):
    processes = []
    for index, variables in enumerate(environments):
        processes.append(_context.Process(target=_run, args=({**os.environ, **variables}, folder, index)))
        processes[-1].start()
        stack.callback(processes[-1].join)
        stack.callback(processes[-1].kill)
    return lambda: not all(process.is_alive() for process in processes)


def _run(variables, folder, index):
    os.environ.clear()
    os.environ.update(variables)
    with (folder / f"{index}.log").open("w") as log:
        for output in (1, 2):
            os.dup2(log.fileno(), output)
    random.seed()
    np.random.seed()
    _tasks.serve(str(folder), index)
