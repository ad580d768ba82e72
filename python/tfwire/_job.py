"""This process's place among the ranks of its job."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from tfwire import _library

LOST_RANKS_PAYLOAD = b"tfwire/lost_ranks"
"""In an op's error, as the shim writes it: the ranks, with spaces between them."""


class Place(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ("rank", "size", "local_rank", "local_size", "cross_rank", "cross_size")
    ]


class Generation(ctypes.Structure):
    _fields_ = [
        ("number", ctypes.c_uint64),
        ("step", ctypes.c_uint64),
        ("is_newcomer", ctypes.c_bool),
        ("has_newcomers", ctypes.c_bool),
        ("needs_reforming", ctypes.c_bool),
    ]


def join() -> None:
    """Waits for the other ranks."""
    _wait_for(_library.load().tfwire_world_join)


def reform(step: int | None, while_waiting: Callable[[], None] = lambda: None) -> None:
    """As `tfwire_world_reform`. An exception from `while_waiting` ends the wait."""
    argument = ctypes.c_int64(-1 if step is None else step)
    _wait_for(lambda: _library.load().tfwire_world_reform(argument), while_waiting)


def retire(step: int) -> None:
    _wait_for(lambda: _library.load().tfwire_world_retire(ctypes.c_uint64(step)))


def admit_newcomers(admits: bool) -> None:
    _library.load().tfwire_world_admit_newcomers(ctypes.c_bool(admits))


def generation() -> Generation:
    """Before joining, and after leaving, all its fields are zero."""
    found = Generation()
    _library.load().tfwire_world_generation(ctypes.byref(found))
    return found


def _wait_for(call: Callable[[], int], while_waiting: Callable[[], None] = lambda: None) -> None:
    """Makes the call on a thread, so that Ctrl-C can end the wait."""
    result: Future[None] = Future()

    def work() -> None:
        try:
            _library.check(call())
            result.set_result(None)
        except _library.Error as error:
            result.set_exception(error)

    threading.Thread(target=work, name="tfwire-init", daemon=True).start()
    # In slices, since a signal does not wake a wait that began after it, or on another thread.
    while not wait([result], timeout=0.1).done:
        while_waiting()
    result.result()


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
