"""The files of a save. Each rank writes two, once, from start to end, and none is ever renamed.

save-7.step-100.rank-0-of-2.data    arrays, one after the other
save-7.step-100.rank-0-of-2.json    what they are, with their checksums; written last
"""

import itertools
import re
import time
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import numpy as np
import tensorflow as tf

import tfwire.collectives as hvd
from tfwire._library import Error, log
from tfwire.embedding import _manifests
from tfwire.embedding._folders import Folder

# Where an array is in a file: its offset, dtype, shape and CRC-32.
Entry = dict[str, Any]

# About this much of a table is read or written at a time.
CHUNK_BYTES = 16 << 20
PROGRESS_SECONDS = 5.0
_VERSION = ("tfwire_state_version", 1)
_FILE = re.compile(r"save-([0-9]+)\.step-([0-9]+)\.rank-[0-9]+-of-([0-9]+)\.(?:data|json)")


@dataclass(frozen=True, order=True)
class Save:
    """One call of `save`. They sort in the order of the calls."""

    serial: int
    step: int
    ranks: int

    @classmethod
    def among(cls, names_by_rank: Iterable[Iterable[str]]) -> list["Save"]:
        found = filter(None, map(_FILE.fullmatch, itertools.chain(*names_by_rank)))
        return sorted({cls(*map(int, it.groups())) for it in found})

    def file(self, rank: int, kind: str) -> str:
        return f"save-{self.serial}.step-{self.step}.rank-{rank}-of-{self.ranks}.{kind}"

    def files(self, kind: str) -> set[str]:
        return {self.file(rank, kind) for rank in range(self.ranks)}

    def write_manifest(self, folder: Folder, fields: dict[str, Any]) -> None:
        _manifests.write_json(
            folder, self.file(hvd.rank(), "json"), {**dict([_VERSION]), "rank": hvd.rank(), **fields}
        )

    def read_manifest(self, folder: Folder, rank: int) -> dict[str, Any]:
        fields = _manifests.read_json(folder, self.file(rank, "json"), *_VERSION)
        if fields["rank"] != rank:
            raise Error(f"{folder.name}/{self.file(rank, 'json')} is from another rank")
        return fields


class Progress:
    """Logs rank 0's progress every few seconds."""

    def __init__(self, doing: str, total_bytes: int) -> None:
        self._doing, self._total, self._done, self._last = doing, total_bytes, 0, time.monotonic()

    def advance(self, count: int) -> None:
        self._done += count
        if hvd.rank() == 0 and time.monotonic() - self._last >= PROGRESS_SECONDS:
            self._last = time.monotonic()
            fraction = min(self._done / max(self._total, 1), 1)
            log(f"{self._doing}: {fraction:.0%} of this rank's {self._total / 1e6:,.0f} MB")


class DataFile:
    def __init__(self, folder: Folder, name: str, mode: str, progress: Progress) -> None:
        self._name, self._progress, self._size = f"{folder.name}/{name}", progress, 0
        self._stream = tf.io.gfile.GFile(folder.path(name), mode)

    def __enter__(self) -> "DataFile":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._stream.close()

    def start(self) -> None:
        """Creates the file. GFile does that only at the first write, and a rank may have nothing to write."""
        self._stream.write(b"")

    def add(self, array: np.ndarray) -> Entry:
        if array.dtype.hasobject:
            raise TypeError("a variable of strings cannot be saved")
        data = array.tobytes()
        entry = {
            "at": self._size,
            "dtype": array.dtype.name,
            "shape": list(array.shape),
            "crc32": zlib.crc32(data),
        }
        self._stream.write(data)
        self._size += len(data)
        self._progress.advance(len(data))
        return entry

    def get(self, entry: Entry) -> np.ndarray:
        data = b""
        if length := bytes_of(entry):
            self._stream.seek(entry["at"])
            data = self._stream.read(length)
        if len(data) != length or zlib.crc32(data) != entry["crc32"]:
            raise Error(f"{self._name} is cut short, damaged or from another save")
        self._progress.advance(length)
        return np.frombuffer(data, tf.as_dtype(entry["dtype"]).as_numpy_dtype).reshape(entry["shape"])


def bytes_of(entry: Entry) -> int:
    return int(np.prod(entry["shape"], dtype=np.int64)) * int(tf.as_dtype(entry["dtype"]).size)


def entries_in(fields: Any) -> list[Entry]:
    """All the entries of a manifest, in the order of the file."""
    if isinstance(fields, dict) and "crc32" in fields:
        return [fields]
    items = fields.values() if isinstance(fields, dict) else fields if isinstance(fields, list) else ()
    return sorted((entry for it in items for entry in entries_in(it)), key=lambda it: it["at"])
