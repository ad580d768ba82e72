"""Joining the job, this process's rank in it, and process sets."""

import ctypes
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from tfwire import _interrupts, _job, _private, _shim
from tfwire._library import Error, lib
from tfwire.collectives import _kernel, _traces

_UNINITIALIZED = "tfwire.collectives has not been initialized: call init() first"

# The ids of the process sets, by their ranks.
_added: dict[tuple[int, ...], int] = {}


class ProcessSet:
    """Some of the ranks, for the `process_set` of an op. Give it to `init` or `add_process_set` first."""

    def __init__(self, ranks: Iterable[int]) -> None:
        self._members = sorted(map(int, ranks))
        if not self._members or self._members[0] < 0 or len(set(self._members)) < len(self._members):
            raise ValueError(f"a process set needs ranks from 0 up, each once, and not {self._members}")

    @property
    def ranks(self) -> list[int]:
        """Its members, by their ranks in the job."""
        return list(self._members or range(size()))

    @property
    def process_set_id(self) -> int | None:
        """Its number, which is the same at every rank: 0 for all, and None unless it has been added."""
        return _added.get(tuple(self._members)) if self._members else 0

    def size(self) -> int:
        """The number of its members."""
        return len(self.ranks)

    def rank(self) -> int:
        """This process's rank within the set, or -1 if it is not a member."""
        return self.ranks.index(rank()) if self.included() else -1

    def included(self) -> bool:
        """Whether this process is a member."""
        # For the global set the result never changes, so it does not make an elastic job retrace its
        # functions.
        return (not self._members and is_initialized()) or rank() in self.ranks

    @property
    def _ranks(self) -> list[int]:
        """Its ranks as the ops take them. The list is empty for the global set."""
        if self._members and tuple(self._members) not in _added:
            raise ValueError(f"{self} has not been added: all ranks must call add_process_set with it")
        return self._members

    def __repr__(self) -> str:
        return f"ProcessSet({self._members or 'all'})"


class _AllRanks(ProcessSet):
    """The process set of every rank in the job, which ops use by default."""

    def __init__(self) -> None:
        self._members = []


global_process_set: ProcessSet = _AllRanks()


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str = ()) -> None:
    """Waits for the job's other ranks. Calling it again does nothing.

    It finds them from the variables of `tfwire run`, TF_CONFIG, mpirun, Slurm, torchrun or horovodrun. With
    none of those the process is a group of one. In an elastic job that is running already it returns at once,
    and `elastic.run` lets the process in. Each of `process_sets` is given to `add_process_set`. `comm`, a
    list of ranks or a communicator of mpi4py, must have all the ranks.

    Raises:
        tfwire.Error: if a rank does not come, fails, or cannot be reached, or the launcher is unknown.
    """
    try:
        _shim.load()
    except Error as error:
        _job.fail(str(error))
        raise
    _job.join()
    _interrupts.watch()
    members = range(comm.Get_size()) if hasattr(comm, "Get_size") else comm or range(size())
    if sorted(members) != list(range(size())):
        raise NotImplementedError("init cannot make a job of some of the ranks: use a ProcessSet for them")
    # Horovod takes "dynamic" here, to allow adding sets later. tfwire always allows that.
    if not isinstance(process_sets, str):
        for process_set in process_sets:
            add_process_set(process_set)


def shutdown() -> None:
    """Leaves the job, which a program need not do at its end. Collectives that need this rank then fail."""
    _added.clear()
    _job.leave()


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Makes a subset of the ranks ready for use, and returns it. All ranks must call this."""
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    if added.ranks[-1] >= size():
        raise ValueError(f"{added} does not fit a job of {size()} ranks")
    if added.included():
        group, ranks = ctypes.c_void_p(), added._members
        lib.tfwire_world_group((ctypes.c_size_t * len(ranks))(*ranks), len(ranks), ctypes.byref(group))
        lib.tfwire_group_free(group)
    # The barrier lets all members form the set before any uses it, so that a missing one is reported by name.
    # A newcomer to an elastic job has no other ranks to wait for yet.
    if not _job.generation().is_newcomer:
        with _private.eagerly():
            _kernel.run("barrier", [[0]], name=f"add_process_set {added.ranks}"[:4000])
    if added.process_set_id is None:
        _added[tuple(added._members)] = next(it for it in itertools.count(1) if it not in _added.values())
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    """Ends the use of a subset and frees its id, and returns whether it had been added.

    All ranks must call this.
    """
    return _added.pop(tuple(process_set._members), None) is not None


def process_set_of(process_set_id: int) -> ProcessSet | None:
    if process_set_id == 0:
        return global_process_set
    return next((ProcessSet(ranks) for ranks, number in _added.items() if number == process_set_id), None)


def is_initialized() -> bool:
    """Whether `init` has been called, and `shutdown` has not since."""
    return _job.place() is not None


def lost_ranks(error: BaseException | None = None) -> list[int]:
    """The ranks that are known to have died, been cut off or left.

    If `error` from a failed op is given, they are read from it. That works after `shutdown` too, unless XLA
    has compiled the op.
    """
    payload = getattr(error, "experimental_payloads", {}).get(_job.LOST_RANKS_PAYLOAD, b"")
    return list(getattr(error, "lost_ranks", ()) or map(int, payload.split() or _job.lost_ranks()))


def _place(field: str) -> int:
    place = _job.place()
    if place is None:
        raise ValueError(_UNINITIALIZED)
    _traces.note_use_of_place()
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


def is_homogeneous() -> bool:
    """Whether every host has the same number of ranks."""
    is_true = ctypes.c_bool()
    try:
        lib.tfwire_world_is_homogeneous(ctypes.byref(is_true))
    except Error:
        raise ValueError(_UNINITIALIZED) from None
    return is_true.value
