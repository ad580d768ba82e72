"""Lets Ctrl-C come out of an op as KeyboardInterrupt.

An op fails if its wait is interrupted. Before Python 3.12, the pending signal is then handled inside the
`__init__` of TensorFlow's exception. pybind11 sees an exception whose name is not that of the one it was
making, and raises a RuntimeError instead. So in that place the KeyboardInterrupt takes the expected name.
"""

import signal
import sys
import threading
from types import FrameType

from tfwire import _shim


def prepare() -> None:
    """Replaces Python's default handler of SIGINT. A handler that the program has set is left alone."""
    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if sys.version_info < (3, 12) and is_default and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, _interrupt)


def watch() -> None:
    """Has Ctrl-C fail the ops that wait for other ranks, unless the program handles it in its own way."""
    prepare()
    if signal.getsignal(signal.SIGINT) in (signal.default_int_handler, _interrupt):
        _shim.library().tfwire_shim_watch_interrupts()


def _interrupt(number: int, frame: FrameType | None) -> None:
    made = frame.f_locals.get("self") if frame and frame.f_code.co_name == "__init__" else None
    if isinstance(made, Exception) and type(made).__module__.startswith("tensorflow."):
        shown_as = {"__module__": "builtins", "__qualname__": "KeyboardInterrupt"}
        raise type(type(made).__name__, (KeyboardInterrupt,), shown_as)
    signal.default_int_handler(number, frame)
