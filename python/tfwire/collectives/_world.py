"""This process's place in its job, and subsets of the job."""

import atexit
import ctypes
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future

from tfwire import _library, _shim


class _Place(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ("rank", "size", "local_rank", "local_size", "cross_rank", "cross_size")
    ]


class ProcessSet:
    """Some of the ranks, for the `process_set` of an op. Give it to `init` or `add_process_set` first."""

    def __init__(self, ranks: Iterable[int]) -> None:
        self._ranks = sorted(map(int, ranks))
        if not self._ranks or self._ranks[0] < 0 or len(set(self._ranks)) < len(self._ranks):
            raise ValueError(f"a process set needs ranks from 0 up, each once, and not {self._ranks}")

    @property
    def ranks(self) -> list[int]:
        """Its members, by their ranks in the job."""
        return list(self._ranks or range(size()))

    def size(self) -> int:
        """The number of its members."""
        return len(self.ranks)

    def rank(self) -> int:
        """This process's place in it, or -1 if it has none."""
        return self.ranks.index(rank()) if self.included() else -1

    def included(self) -> bool:
        """Whether this process is a member."""
        return rank() in self.ranks

    def __repr__(self) -> str:
        return f"ProcessSet({self._ranks or 'all'})"


class _AllRanks(ProcessSet):
    def __init__(self) -> None:
        self._ranks = []


global_process_set: ProcessSet = _AllRanks()


def init(*, process_sets: Sequence[ProcessSet] | str = ()) -> None:
    """Waits for the job's other ranks. Calling it again does nothing.

    It finds them from the variables of `tfwire run`, TF_CONFIG, mpirun or Slurm. With none of those
    the process is a group of one. `process_sets` are added, and more may be added later.

    Raises:
        tfwire.Error: if a rank does not come, or cannot be reached.
    """
    _shim.load()
    # On a thread, so that Ctrl-C can end the wait.
    joined: Future[None] = Future()

    def join() -> None:
        try:
            _library.check(_library.load().tfwire_world_join())
            joined.set_result(None)
        except _library.Error as error:
            joined.set_exception(error)

    threading.Thread(target=join, name="tfwire-init", daemon=True).start()
    joined.result()
    # Horovod takes "dynamic" here, to allow what is always allowed.
    for process_set in () if isinstance(process_sets, str) else process_sets:
        add_process_set(process_set)


@atexit.register
def shutdown() -> None:
    """Leaves the job, as the end of the program does. Collectives that need this rank then fail."""
    _library.load().tfwire_world_leave()


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Makes a subset of the ranks ready for use, and returns it. Each of its members must call this."""
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    if added.ranks[-1] >= size():
        raise ValueError(f"{added} does not fit a job of {size()} ranks")
    if added.included():
        library, group, ranks = _library.load(), ctypes.c_void_p(), added._ranks
        array, count = (ctypes.c_size_t * len(ranks))(*ranks), ctypes.c_size_t(len(ranks))
        _library.check(library.tfwire_world_group(array, count, ctypes.byref(group)))
        library.tfwire_group_free(group)
    return added


def is_initialized() -> bool:
    """Whether `init` has been called, and `shutdown` has not since."""
    return bool(_library.load().tfwire_world_place(ctypes.byref(_Place())) == 0)


def _place(field: str) -> int:
    place = _Place()
    if _library.load().tfwire_world_place(ctypes.byref(place)) != 0:
        raise ValueError("tfwire.collectives has not been initialized: call init() first")
    return int(getattr(place, field))


def rank() -> int:
    """This process's number, from 0."""
    return _place("rank")


def size() -> int:
    """The number of processes in the job."""
    return _place("size")


def local_rank() -> int:
    """This process's number among those on its host."""
    return _place("local_rank")


def local_size() -> int:
    """The number of processes on this host."""
    return _place("local_size")


def cross_rank() -> int:
    """This process's number among those with its local rank."""
    return _place("cross_rank")


def cross_size() -> int:
    """The number of processes with this one's local rank."""
    return _place("cross_size")
