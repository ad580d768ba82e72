"""Joining and leaving the job, and this process's rank in it."""

import contextlib
import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from tfwire._bindings import tfwire_generation, tfwire_place
from tfwire._library import Error, lib

LOST_RANKS_PAYLOAD = b"tfwire/lost_ranks"
"""The key under which the shim lists lost ranks, separated by spaces, in the payloads of an op's error."""


def join() -> None:
    """Waits for the other ranks."""
    _call_interruptibly(lib.tfwire_world_join)


def reform(step: int | None, while_waiting: Callable[[], None] = lambda: None) -> None:
    """Calls `tfwire_world_reform`. An exception from `while_waiting` ends the wait."""
    _call_interruptibly(lambda: lib.tfwire_world_reform(-1 if step is None else step), while_waiting)


def retire(step: int) -> None:
    _call_interruptibly(lambda: lib.tfwire_world_retire(step))


def leave() -> None:
    with contextlib.suppress(Error):
        lib.tfwire_world_leave()


def fail(cause: str) -> None:
    """Tells the other ranks why this one cannot join them."""
    with contextlib.suppress(Error):
        lib.tfwire_world_fail(cause.encode(errors="replace"))


def admit_newcomers(admits: bool) -> None:
    """It does nothing before joining or after leaving."""
    with contextlib.suppress(Error):
        lib.tfwire_world_admit_newcomers(admits)


def generation() -> Any:
    """The `tfwire_generation`. Before joining and after leaving, all its fields are zero."""
    found = tfwire_generation()
    try:
        lib.tfwire_world_generation(found)
    except Error:
        return tfwire_generation()
    return found


def place() -> Any:
    """The `tfwire_place`, which has the rank and the size. It is None before joining and after leaving."""
    found = tfwire_place()
    try:
        lib.tfwire_world_place(found)
    except Error:
        return None
    return found


def lost_ranks() -> tuple[int, ...]:
    here, count = place(), ctypes.c_size_t()
    ranks = (ctypes.c_size_t * (here.size if here else 0))()
    with contextlib.suppress(Error):
        lib.tfwire_world_lost_ranks(ranks, len(ranks), ctypes.byref(count))
    return tuple(ranks[: count.value])


def _call_interruptibly(call: Callable[[], None], while_waiting: Callable[[], None] = lambda: None) -> None:
    """Makes the call on another thread, so that Ctrl-C can end the wait."""
    result: Future[None] = Future()

    def work() -> None:
        try:
            call()
            result.set_result(None)
        except Error as error:
            result.set_exception(error)

    threading.Thread(target=work, name="tfwire-init", daemon=True).start()
    # It polls, because a signal does not wake a wait that began after it or that is on another thread.
    while not wait([result], timeout=0.1).done:
        while_waiting()
    result.result()
