"""One trace of the collectives of all ranks."""

import ctypes
import os

from tfwire import _library
from tfwire.collectives import _world


class _Bytes(ctypes.Structure):
    _fields_ = [("data", ctypes.c_char_p), ("len", ctypes.c_size_t)]


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Has the collectives of all ranks written to a Chrome trace, until `stop_timeline` or the exit.

    Rank 0's call does that for all, and rank 0 writes the file. `mark_cycles` is ignored: there are none.

    Raises:
        tfwire.Error: if the file cannot be written.
    """
    _world.rank()  # Before init() it raises what Horovod does.
    path = os.fsencode(file_path)
    _library.check(_library.load().tfwire_world_start_timeline(_Bytes(path, len(path))))


def stop_timeline() -> None:
    """Ends the timeline. When this returns at rank 0, the file is complete."""
    _world.rank()
    _library.check(_library.load().tfwire_world_stop_timeline())
