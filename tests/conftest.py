import os
import signal
from pathlib import Path

import pytest
from xdist.scheduler import LoadFileScheduling

import tfwire
from tfwire import _shim

# Tasks import the test modules to find the functions that they are to call.
os.environ["PYTHONPATH"] = str(Path(__file__).parent)
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
# The libraries behind the transports keep to the loopback device too.
os.environ |= dict.fromkeys(
    ["UCX_NET_DEVICES", "OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include"], "lo"
)
# A shell's background job ignores SIGINT, and so would the tasks that are to be interrupted.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The files in each of these folders share tasks, which are slow to start.
FOLDERS_WITH_ONE_CLUSTER = ("tests/fit", "tests/ops", "tests/vector_engine")


class Scheduling(LoadFileScheduling):
    """Gives one worker of xdist a whole file or, for those folders, the whole folder."""

    def _split_scope(self, nodeid):
        file = super()._split_scope(nodeid)
        folder = file.rpartition("/")[0]
        return folder if folder in FOLDERS_WITH_ONE_CLUSTER else file


def pytest_xdist_make_scheduler(config, log):
    return Scheduling(config, log)


@pytest.fixture(scope="session", autouse=True)
def shim():
    """Compiled once, before any task is waited for. This is where its warnings are errors."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXXFLAGS", os.environ.get("CXXFLAGS", "") + " -Werror")
        return _shim.provide(_shim.TensorFlow.find())


@pytest.fixture(scope="module")
def three():
    """A function that calls another at all three ranks of a job of tfwire.collectives."""
    from ranks import job, processes  # It imports TensorFlow, which not every test needs.

    with processes(3) as tasks, job(tasks) as run:
        yield run


@pytest.fixture
def reader():
    """A subscriber on a free port."""
    from peers import ANYWHERE, TIMEOUT

    with tfwire.Subscriber(ANYWHERE, timeout=TIMEOUT) as opened:
        yield opened
