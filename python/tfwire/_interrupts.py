"""Lets Ctrl-C come out of an op as KeyboardInterrupt.

A wait that is interrupted fails its op. Before Python 3.12 the pending signal then goes off inside the
`__init__` of TensorFlow's exception, and pybind11, finding an exception of another name than the one that
it is making, raises a RuntimeError instead. So there, the interrupt takes that name.
"""

import signal
import sys
import threading
from types import FrameType

from tfwire import _shim


def prepare() -> None:
    """Stands in for Python's own handler, and for no other."""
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
