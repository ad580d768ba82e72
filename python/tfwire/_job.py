"""This process's place among the ranks of its job."""

import ctypes
import threading
from concurrent.futures import Future, wait

from tfwire import _library


class Place(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ("rank", "size", "local_rank", "local_size", "cross_rank", "cross_size")
    ]


def join() -> None:
    """Waits for the other ranks, on a thread, so that Ctrl-C can end the wait."""
    joined: Future[None] = Future()

    def work() -> None:
        try:
            _library.check(_library.load().tfwire_world_join())
            joined.set_result(None)
        except _library.Error as error:
            joined.set_exception(error)

    threading.Thread(target=work, name="tfwire-init", daemon=True).start()
    # In slices, since a signal does not wake a wait that began after it, or on another thread.
    while not joined.done():
        wait([joined], timeout=0.1)
    joined.result()


def place() -> Place | None:
    """There is none before joining, or after leaving."""
    found = Place()
    return found if _library.load().tfwire_world_place(ctypes.byref(found)) == 0 else None
