"""Finds the last complete save, and sends its rows to the ranks that own them now.

A *saver* is a rank of the job that saved. Each saver's files are read by one rank that can see them, so the
folder need not be shared.
"""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import tfwire.collectives as hvd
from tfwire import _private
from tfwire._library import Error, log
from tfwire.collectives import _models
from tfwire.collectives._distribution import distribution_of
from tfwire.embedding._all_ranks import gather_or_raise, run_or_raise, try_at_all
from tfwire.embedding._dynamic import DynamicVariable
from tfwire.embedding._folders import Folder, folder_at
from tfwire.embedding._state._all_to_all import redistribute
from tfwire.embedding._state._contents import Contents, Named, TableState
from tfwire.embedding._state._files import DataFile, Entry, Progress, Save, bytes_of, entries_in

Manifest = dict[str, Any]


def restore(folder: str | os.PathLike[str], state: Any, step: int | None = None) -> int | None:
    """Restores what `save` wrote last, on any number of ranks, and returns its step. All ranks call it.

    If that save is damaged or unfinished, it logs that and takes the one before. None means that the folder
    has no save that was finished. Optimizers need not have been built.

    Args:
        state: as it was given to `save`. It may lack all the optimizers, as for serving.
        step: the one to restore, if not the last.

    Raises:
        tfwire.Error: at every rank, if no save is whole, or the state does not fit it. No value has changed.
    """
    found = restore_contents(folder_at(folder), Contents(state), step)
    return None if found is None else found[0]


def restore_contents(source: Folder, contents: Contents, step: int | None = None) -> tuple[int, str] | None:
    """The step, and the notes that `save_contents` was given."""
    listings = gather_or_raise("list", source.names)
    saves = [it for it in Save.among(listings) if step in (None, it.step)]
    problems: list[str] = []
    for save in reversed(saves):
        reader = _Reader(source, save, listings)
        if problem := reader.find_damage():
            problems.append(f"step {save.step} is damaged or unfinished: {problem}")
            continue
        if problems:
            log(f"restoring step {save.step}, because {'; '.join(problems)}")
        return save.step, reader.restore(contents)
    names = {name for listing in listings for name in listing}
    # A crash in the very first save leaves no manifest, and nothing is lost by starting anew.
    if any(it.serial > 1 or it.files("json") & names for it in saves):
        raise Error(f"{source.name} has no whole save: {'; '.join(problems)}. To start anew, delete it")
    if step is not None:
        raise Error(f"{source.name} has no save of step {step}")
    if foreign := sorted(it for it in names if it.startswith("rank-") or it.endswith(("-weight", ".index"))):
        raise Error(f"{source.name} has no save, but {foreign[0]}: that is for CheckpointManager or load")
    return None


class _Reader:
    def __init__(self, folder: Folder, save: Save, listings: list[list[str]]) -> None:
        self._folder, self._save = folder, save
        seen, size = [set(it) for it in listings], hvd.size()
        # For each saver, the rank that reads it, if any can.
        self._readers: list[int | None] = []
        for saver in range(save.ranks):
            files = {save.file(saver, "data"), save.file(saver, "json")}
            ranks = (it % size for it in range(saver, saver + size))
            self._readers.append(next((it for it in ranks if files <= seen[it]), None))
        self._own = [saver for saver, reader in enumerate(self._readers) if reader == hvd.rank()]
        self._manifests: dict[int, Manifest] = {}
        self._files: dict[int, DataFile] = {}
        self._first: Manifest = {}

    def find_damage(self) -> str | None:
        if None in self._readers:
            files = self._save.file(self._readers.index(None), "{data,json}")
            return f"no rank has both {self._folder.name}/{files}"
        ids, failure = try_at_all("verify", self._verify)
        if failure is None and len(set(itertools.chain(*ids))) > 1:
            return "its files are from different saves"
        return failure

    def restore(self, contents: Contents) -> str:
        """Returns the notes."""
        self._first = hvd.broadcast_object(
            _summary(self._manifests.get(0)), self._reader_of(0), name="outline"
        )
        dense, tables = run_or_raise("restore", lambda: self._match(contents), f"step {self._save.step}")
        with self._reading("restoring"):
            expected_counts = [self._check_capacity(at, it) for at, it in tables]
            for at, variable in dense:
                self._restore_dense(at, variable)
            self._restore_dense_sums(contents)
            for (at, table), expected in zip(tables, expected_counts, strict=True):
                self._restore_table(at, table, expected)
        for model in contents.models:
            _models.refresh_constants(model)
        return str(self._first.get("notes", ""))

    def _verify(self) -> list[str]:
        self._manifests = {saver: self._save.read_manifest(self._folder, saver) for saver in self._own}
        with self._reading("checking"):
            for saver, manifest in self._manifests.items():
                for entry in entries_in(manifest):
                    self._files[saver].get(entry)
        return [it["id"] for it in self._manifests.values()]

    @contextlib.contextmanager
    def _reading(self, doing: str) -> Iterator[None]:
        total = sum(map(bytes_of, entries_in(list(self._manifests.values()))))
        progress = Progress(f"{doing} step {self._save.step}", total)
        with contextlib.ExitStack() as stack:
            for saver in self._own:
                file = DataFile(self._folder, self._save.file(saver, "data"), "rb", progress)
                self._files[saver] = stack.enter_context(file)
            yield

    def _reader_of(self, saver: int) -> int:
        return self._readers[saver] or 0

    def _match(self, contents: Contents) -> tuple[list[tuple[int, Any]], list[tuple[int, TableState]]]:
        """Builds the optimizers, and gives each dense variable and each table with its index in the save."""
        first = self._first
        contents.variables = _in_saved_order(contents.variables, first["variables"], "variables")
        if contents.optimizers and [place for place, _ in contents.optimizers] != list(first["trained"]):
            raise ValueError(f"it has the optimizers {list(first['trained'])}, and the state has others")
        for place, optimizer in contents.optimizers:
            if trained := first["trained"][place]:
                _private.build_optimizer(optimizer, [contents.variables[at][1] for at in trained])
        if first["local"] and self._save.ranks != hvd.size():
            raise ValueError(f"each of {self._save.ranks} ranks had its own {first['local'][0]!r}")

        dense, tables = contents.dense(), contents.tables()
        # The optimizers' variables come last.
        names = first["names"] if contents.optimizers else first["names"][: len(dense)]
        dense = _in_saved_order(dense, names, "variables, with those of the optimizers")
        for at, (name, variable) in enumerate(dense):
            if (saved := first["dense"][str(at)]["shape"]) != list(variable.shape):
                raise ValueError(
                    f"its {names[at]!r} has the shape {saved}, and {name!r} has {variable.shape}"
                )
        if len(tables) != len(first["tables"]):
            raise ValueError(f"it has {len(first['tables'])} tables, and the state has {len(tables)}")
        for (name, table), saved in zip(tables, first["tables"], strict=True):
            for key, own in table.description().items():
                if (contents.optimizers or key == "shape") and own != saved["description"][key]:
                    raise ValueError(
                        f"its {saved['name']!r} has the {key} {saved['description'][key]}, "
                        f"and {name!r} has {own}"
                    )
        return list(enumerate(it for _, it in dense)), list(enumerate(it for _, it in tables))

    def _check_capacity(self, at: int, state: TableState) -> int:
        """Returns the rows that this rank is to get, if the table has a capacity."""
        table = state.table
        table._check_is_laid_out()
        capacity = table.config_dict.get("max_capacity") if isinstance(table, DynamicVariable) else None
        if table.target_gpu >= hvd.size():
            raise Error(f"table {table.name!r} is on rank {table.target_gpu}, in a job of {hvd.size()} ranks")
        if capacity is None:
            return 0

        def count() -> np.ndarray:
            counts = np.zeros(hvd.size(), np.int64)
            for saver, chunk in self._chunks(at):
                owners = table._owners(self._files[saver].get(chunk["ids"]), hvd.size())
                counts += np.bincount(owners, minlength=hvd.size())
            return counts

        counts = np.sum(gather_or_raise("read", count), 0)
        if counts.max() > capacity:
            raise Error(
                f"step {self._save.step} has {counts.max()} keys for rank {counts.argmax()}, and the "
                f"max_capacity of table {table.name!r} is {capacity}"
            )
        return int(counts[hvd.rank()])

    def _chunks(self, at: int) -> list[tuple[int, dict[str, Entry]]]:
        return [
            (saver, it)
            for saver, manifest in self._manifests.items()
            for it in manifest["tables"][at]["chunks"]
        ]

    def _restore_dense(self, at: int, variable: Any) -> None:
        """If the job has as many ranks as when it saved, each gets its own value back.

        Otherwise all get rank 0's.
        """

        def read() -> dict[int, np.ndarray]:
            savers = self._own if self._save.ranks == hvd.size() else [it for it in self._own if it == 0]
            entries = {saver: self._manifests[saver]["dense"].get(str(at)) for saver in savers}
            return {saver: self._files[saver].get(it) for saver, it in entries.items() if it}

        values = {saver: it for found in gather_or_raise("read", read) for saver, it in found.items()}
        variable.assign(tf.cast(values.get(hvd.rank(), values[0]), variable.dtype))

    def _restore_dense_sums(self, contents: Contents) -> None:
        for place, optimizer in contents.optimizers:
            distribution = distribution_of(optimizer)
            if distribution is None or distribution.accumulator is None:
                continue
            distribution.accumulator.clear()
            # The sums have not been reduced yet, so only their total or mean over the ranks has to be
            # preserved.
            factor = hvd.size() / self._save.ranks if distribution.reducer.op is hvd.Average else 1
            for at in self._first["sums"].get(place, ()):
                total = distribution.accumulator.sum_for(contents.variables[int(at)][1])
                run_or_raise("read", functools.partial(self._add_dense_sums, total, place, at, factor))

    def _add_dense_sums(self, total: Any, place: str, at: str, factor: float) -> None:
        for saver, manifest in self._manifests.items():
            total.add(self._files[saver].get(manifest["sums"][place][at]) * factor)

    def _restore_table(self, at: int, state: TableState, expected: int) -> None:
        table = state.table
        own = {saver: it["tables"][at]["random_state"] for saver, it in self._manifests.items()}
        random_states = {
            saver: it for found in gather_or_raise("read", lambda: own) for saver, it in found.items()
        }
        if isinstance(table, DynamicVariable):
            table._clear()
            table._set_random_state(random_states[hvd.rank() % self._save.ranks])
        for ids, planes in self._redistributed(state, self._chunks(at), list(state.planes)):
            run_or_raise("restore", functools.partial(state.write, ids, planes))
        for name, total in state.sums.items():
            total.clear()
            chunks = [(saver, it["tables"][at]["sums"][name]) for saver, it in self._manifests.items()]
            for ids, planes in self._redistributed(state, chunks, [name]):
                run_or_raise("restore", functools.partial(state.write_sum, name, ids, planes[name]))
        if isinstance(table, DynamicVariable):
            run_or_raise("restore", functools.partial(_check_none_evicted, table, expected))

    def _redistributed(
        self, state: TableState, chunks: list[tuple[int, dict[str, Entry]]], planes: list[str]
    ) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
        """The ids and rows that come to this rank, in rounds of at most one chunk from each."""
        read = ([self._files[saver].get(chunk[it]) for it in ["ids", *planes]] for saver, chunk in chunks)
        for ids, *rows in redistribute(read, len(planes), state.table, "read", "its checkpoints"):
            yield ids, dict(zip(planes, rows, strict=True))


def _summary(manifest: Manifest | None) -> Manifest:
    """The manifest without its long lists of chunks."""
    if manifest is None:
        return {}
    return manifest | {
        "tables": [{key: it[key] for key in ("name", "description")} for it in manifest["tables"]]
    }


def _in_saved_order(own: Named, saved: Sequence[str], what: str) -> Named:
    """Matches by name if the names are the same, and otherwise by order.

    Keras numbers the names that it generates, so they may differ between runs.
    """
    if len(own) != len(saved):
        raise ValueError(f"it has {len(saved)} {what}, and the state has {len(own)}")
    by_name = dict(own)
    if len(by_name) == len(own) and by_name.keys() == set(saved):
        return [(name, by_name[name]) for name in saved]
    return own


def _check_none_evicted(table: DynamicVariable, expected: int) -> None:
    if (count := int(table.size[0])) < expected:
        raise Error(
            f"table {table.name!r} has kept only {count} of {expected} keys, since a part of it was "
            "full: make it anew with a larger max_capacity"
        )
