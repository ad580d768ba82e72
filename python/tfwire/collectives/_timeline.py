"""One trace of the collectives of all ranks."""

import os

from tfwire._library import as_bytes, lib
from tfwire.collectives import _world


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Has the collectives of all ranks written to a Chrome trace, until `stop_timeline` or the exit.

    Only rank 0's call has an effect, and rank 0 writes the file. `mark_cycles` is ignored, because tfwire has
    no cycles like Horovod's.

    Raises:
        tfwire.Error: if the file cannot be written.
    """
    _world.rank()  # Before init() it raises what Horovod does.
    lib.tfwire_world_start_timeline(as_bytes(os.fsencode(file_path)))


def stop_timeline() -> None:
    """Ends the timeline. When this returns at rank 0, the file is complete."""
    _world.rank()
    lib.tfwire_world_stop_timeline()
