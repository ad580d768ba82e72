"""This process's place among the ranks of its job."""

import ctypes
import threading
from concurrent.futures import Future, wait

from tfwire import _library

LOST_RANKS_PAYLOAD = b"tfwire/lost_ranks"
"""In an op's error, as the shim writes it: the ranks, with spaces between them."""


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


def fail(cause: str) -> None:
    """Tells the other ranks, in place of joining them, why this one cannot."""
    _library.load().tfwire_world_fail(cause.encode(errors="replace"))


def lost_ranks() -> tuple[int, ...]:
    here, count = place(), ctypes.c_size_t()
    ranks = (ctypes.c_size_t * (here.size if here else 0))()
    _library.load().tfwire_world_lost_ranks(ranks, ctypes.c_size_t(len(ranks)), ctypes.byref(count))
    return tuple(ranks[: count.value])
