"""Writing a save, and deleting those that it supersedes."""

import os
import secrets
import sys
from typing import Any

import numpy as np

import tfwire.collectives as hvd
from tfwire import _private
from tfwire._library import Error, log
from tfwire.collectives import _identity, _models
from tfwire.collectives._distribution import distribution_of
from tfwire.collectives._shards import is_sharded
from tfwire.collectives._sync import summary
from tfwire.embedding._all_ranks import gather_or_raise, try_at_all
from tfwire.embedding._dynamic import DynamicVariable
from tfwire.embedding._folders import Folder, folder_at
from tfwire.embedding._state._contents import Contents, TableState, accumulator_of
from tfwire.embedding._state._files import DataFile, Progress, Save


def save(
    folder: str | os.PathLike[str], state: Any, step: int | None = None, *, max_to_keep: int | None = 2
) -> None:
    """Saves tables, dense weights and optimizers, so that any number of ranks can `restore` them.

    All ranks call it. A save that fails, or is cut short by a crash, leaves the earlier ones as they are.

    Args:
        folder: a path, or a URL that `tf.io.gfile` reaches.
        state: a Keras model, which stands for its optimizers too. Or a list or a dict of models, layers,
            modules, tables, variables and optimizers.
        step: what `restore` is to return. By default, the first optimizer's count of steps.
        max_to_keep: how many saves stay, or None for all. Those of later steps stay too, and do not count.

    Raises:
        tfwire.Error: at every rank, if any cannot write.
    """
    if max_to_keep is not None and max_to_keep < 1:
        raise ValueError(f"max_to_keep must be at least 1, and is {max_to_keep}")
    contents = Contents(state)
    save_contents(
        folder_at(folder), contents, _count_of_steps(contents) if step is None else int(step), max_to_keep
    )


def save_contents(
    target: Folder, contents: Contents, step: int, max_to_keep: int | None, notes: str = ""
) -> None:
    """`restore_contents` gives back the `notes` of rank 0."""
    writer = _Writer(contents, notes if hvd.rank() == 0 else "")
    calls = hvd.allgather_object(
        (step, writer.outline(), secrets.token_hex(16), writer.digests()), name="call of save"
    )
    steps, outlines, (save_id, *_), (first_digests, *_) = zip(*calls, strict=True)
    if set(steps) != {step} or step < 0:
        raise ValueError(f"the ranks must save one step, from 0 up, and are at {list(steps)}")
    if odd := [rank for rank, it in enumerate(outlines) if it != outlines[0]]:
        raise ValueError(f"ranks 0 and {odd[0]} have other variables, tables or optimizers in their states")

    listings = gather_or_raise("list", target.names)
    earlier = Save.among(listings)
    new = Save(1 + max((it.serial for it in earlier), default=0), step, hvd.size())
    _, failure = try_at_all("write", lambda: writer.write(target, new, save_id, first_digests))
    obsolete = [new] if failure else _superseded(earlier, listings, step, max_to_keep or sys.maxsize)
    if obsolete:
        _delete(target, obsolete)
    if failure:
        raise Error(failure)


class _Writer:
    """What this rank writes: its rows, and the dense variables in which it differs from rank 0."""

    def __init__(self, contents: Contents, notes: str) -> None:
        self._notes = {"notes": notes} if notes else {}
        self._contents, self._dense, self._tables = contents, contents.dense(), contents.tables()
        self._trained = {place: contents.trained_by(it) for place, it in contents.optimizers}
        self._digests = [summary(_models.read([it])) for _, it in self._dense]

    def outline(self) -> Any:
        return len(self._dense), [it.description() for _, it in self._tables], self._trained

    def digests(self) -> list[bytes]:
        return self._digests if hvd.rank() == 0 else []

    def write(self, folder: Folder, save: Save, save_id: str, first_digests: list[bytes]) -> None:
        pairs = enumerate(zip(self._digests, first_digests, strict=True))
        written = [at for at, (own, first) in pairs if hvd.rank() == 0 or own != first]
        total = sum(_bytes_of(self._dense[at][1]) for at in written)
        total += sum(_bytes_of(plane) for _, it in self._tables for plane in it.planes.values())
        folder.create()
        name = save.file(hvd.rank(), "data")
        with DataFile(folder, name, "wb", Progress(f"saving step {save.step}", total)) as file:
            file.start()
            fields = {
                "id": save_id,
                "dense": {str(at): file.add(_models.read([self._dense[at][1]])[0]) for at in written},
                "sums": self._write_dense_sums(file),
                "tables": [{"name": name, **_write_table(file, it)} for name, it in self._tables],
                "names": [name for name, _ in self._dense],
                "local": [name for name, it in self._dense if _identity.is_local(it)],
                "variables": [name for name, _ in self._contents.variables],
                "trained": self._trained,
            }
        folder.sync([name])
        save.write_manifest(folder, fields | self._notes)

    def _write_dense_sums(self, file: DataFile) -> dict[str, Any]:
        """The sums of an unfinished round of `backward_passes_per_step`, by optimizer and variable."""
        found = {}
        for place, optimizer in self._contents.optimizers:
            accumulator, distribution = accumulator_of(optimizer), distribution_of(optimizer)
            if distribution is not None and accumulator is not None and accumulator.is_within_round():
                variables = {at: self._contents.variables[at][1] for at in self._trained[place]}
                sums = {
                    str(at): accumulator.sum_for(it) for at, it in variables.items() if not is_sharded(it)
                }
                found[place] = {at: file.add(it.read().numpy()) for at, it in sums.items()}
        return found


def _write_table(file: DataFile, state: TableState) -> dict[str, Any]:
    table, chunks = state.table, []
    for keys in state.in_chunks(state.own_ids()):
        chunks.append({"ids": file.add(keys), **{it: file.add(state.read(it, keys)) for it in state.planes}})
    sums = {
        name: dict(zip(("ids", name), map(file.add, state.read_sum(name)), strict=True))
        for name in state.sums
    }
    random_state = table._random_state() if isinstance(table, DynamicVariable) else None
    return {"description": state.description(), "chunks": chunks, "sums": sums, "random_state": random_state}


def _bytes_of(variable: Any) -> int:
    variable = _private.unwrapped(variable)
    shape = variable.size if isinstance(variable, DynamicVariable) else variable.shape
    return int(np.prod(shape, dtype=np.int64)) * int(variable.dtype.size)


def _count_of_steps(contents: Contents) -> int:
    counters = [it.iterations for _, it in contents.optimizers if hasattr(it, "iterations")]
    if not counters:
        raise ValueError("the state has no optimizer of Keras that counts its steps, so save needs a step")
    return int(_models.read(counters[:1])[0])


def _superseded(earlier: list[Save], listings: list[list[str]], step: int, max_to_keep: int) -> list[Save]:
    names = {name for listing in listings for name in listing}
    kept_steps, obsolete = {step}, []
    for save in reversed(earlier):
        is_whole = save.files("json") | save.files("data") <= names
        if is_whole and save.step < step and save.step not in kept_steps and len(kept_steps) < max_to_keep:
            kept_steps.add(save.step)
        elif save.step <= step:
            obsolete.append(save)
    return obsolete


def _delete(folder: Folder, saves: list[Save]) -> None:
    """The first rank that sees a file deletes it. A file that cannot be deleted is only logged."""
    listings, failure = try_at_all("list", folder.names)
    if not failure:
        own = set(listings[hvd.rank()]).difference(*listings[: hvd.rank()])
        # The manifests first, so that what a crash leaves does not look whole.
        files = [it for kind in ("json", "data") for save in saves for it in sorted(save.files(kind) & own)]

        def remove_files() -> None:
            for file in files:
                folder.remove(file)

        _, failure = try_at_all("delete", remove_files)
    if failure:
        log(failure)
