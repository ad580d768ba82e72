"""Which saves the ranks have, and in what order they were made. The files' names alone tell it.

A rank's files of the seventh save, if that is of step 100, in the order of writing:

    step-100.save-7.begun
    step-100.data-00000-of-00001, step-100.index    TensorFlow's
    step-100.save-7.manifest

If the step has files already, the new ones start with `step-100-v2`. tfwire 0.1.0 wrote only TensorFlow's.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

_FILE = re.compile(
    r"(?P<prefix>step-(?P<step>[0-9]+)(?:-v[0-9]+)?)"
    r"(?:\.(?P<index>index)|\.(?P<data>data)-[0-9]+-of-[0-9]+"
    r"|\.save-(?P<serial>[0-9]+)\.(?:begun|(?P<manifest>manifest))"
    r"|_temp|\.part-[0-9]+-of-.*|\..*\.tempstate[0-9]+)"  # What TensorFlow has not yet renamed.
)


@dataclass(frozen=True, order=True)
class Save:
    """One call of `save`. They sort in the order of the calls."""

    # From 1. Those of tfwire 0.1.0 have 0, and their steps rise.
    serial: int
    step: int
    prefix: str

    @property
    def marker(self) -> str:
        """It tells an unfinished save from one of tfwire 0.1.0, and keeps the order if a manifest is lost."""
        return f"{self.prefix}.save-{self.serial}.begun"

    @property
    def manifest(self) -> str:
        return f"{self.prefix}.save-{self.serial}.manifest"

    @property
    def index(self) -> str:
        return f"{self.prefix}.index"

    def files_among(self, names: Collection[str]) -> list[str]:
        return sorted(it for it in names if (found := _FILE.fullmatch(it)) and found["prefix"] == self.prefix)

    def contents_among(self, names: Collection[str]) -> list[str]:
        """The files of it that TensorFlow reads."""
        found = filter(None, map(_FILE.fullmatch, self.files_among(names)))
        return [it[0] for it in found if it["index"] or it["data"]]


class Inventory:
    """The saves in the ranks' folders, from a list of the names in each."""

    def __init__(self, names_by_rank: Sequence[Collection[str]]) -> None:
        self._size = len(names_by_rank)
        latest: dict[str, Save] = {}
        # By prefix and kind of file.
        self._ranks_with: dict[tuple[str, str], set[int]] = defaultdict(set)
        for rank, names in enumerate(names_by_rank):
            for found in filter(None, map(_FILE.fullmatch, names)):
                save = Save(int(found["serial"] or 0), int(found["step"]), found["prefix"])
                latest[save.prefix] = max(save, latest.get(save.prefix, save))
                for kind in ("index", "data", "manifest"):
                    if found[kind]:
                        self._ranks_with[save.prefix, kind].add(rank)
        # Both lists are oldest first. Leftovers are saves of which no rank has finished any file.
        self.saves = sorted(filter(self._has_contents, latest.values()))
        self.leftovers = sorted(itertools.filterfalse(self._has_contents, latest.values()))

    def new_save(self, step: int) -> Save:
        serial = 1 + max((it.serial for it in self.saves + self.leftovers), default=0)
        taken, prefix, version = {it.prefix for it in self.saves}, f"step-{step}", 1
        while prefix in taken:
            version += 1
            prefix = f"step-{step}-v{version}"
        return Save(serial, step, prefix)

    def superseded_by(self, new: Save, max_to_keep: int, damaged: Collection[Save]) -> list[Save]:
        """The saves to delete once `new` is whole. Later steps stay, and do not count."""
        kept = {new.step: new}
        for save in reversed(self.saves):
            is_usable = self._is_complete(save) and save not in damaged
            if is_usable and save.step < new.step and len(kept) < max_to_keep:
                kept.setdefault(save.step, save)
        return [it for it in self.saves if it.step <= new.step and kept.get(it.step) != it]

    def _has_contents(self, save: Save) -> bool:
        return any(self._ranks_with[save.prefix, kind] for kind in ("index", "data", "manifest"))

    def _is_complete(self, save: Save) -> bool:
        kinds = ["index", "data", "manifest"] if save.serial else ["index", "data"]
        return all(len(self._ranks_with[save.prefix, kind]) == self._size for kind in kinds)
