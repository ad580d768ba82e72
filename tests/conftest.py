import os
import signal
from pathlib import Path

import pytest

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


@pytest.fixture(scope="session", autouse=True)
def shim():
    """Compiled once, before any task is waited for. This is where its warnings are errors."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXXFLAGS", os.environ.get("CXXFLAGS", "") + " -Werror")
        return _shim.provide(_shim.TensorFlow.find())
