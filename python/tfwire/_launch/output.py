"""Writes the tasks' output to the launcher's streams, with a label on each line, and unchanged to files."""

import contextlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tfwire._library import Error, log

_LONGEST_LINE = 1 << 16


@dataclass
class _Stream:
    """Forwards one stream of one task in whole lines, each with the task's label."""

    label: bytes
    target: BinaryIO
    copy: Path | None
    unfinished: bytes = b""

    def write(self, arrived: bytes) -> None:
        self._keep_copy(arrived)
        lines = (self.unfinished + arrived).splitlines(keepends=True)
        self.unfinished = lines.pop() if lines and not lines[-1].endswith((b"\n", b"\r")) else b""
        self.target.writelines(self.label + line for line in lines)
        if len(self.unfinished) > _LONGEST_LINE and self.label:
            self.end_line()
        self.target.flush()

    def end_line(self) -> None:
        if self.unfinished:
            self.target.write(self.label + self.unfinished + b"\n")
            self.target.flush()
        self.unfinished = b""

    def _keep_copy(self, arrived: bytes) -> None:
        if self.copy is None:
            return
        try:
            # Opened each time, or a large job would run out of descriptors.
            with self.copy.open("ab") as file:
                file.write(arrived)
        except OSError as cause:
            log(f"{self.copy} will lack further output, since it cannot be written: {cause.strerror}")
            self.copy = None


class Output:
    def __init__(self, tasks: list[str], folder: Path | None, is_labelled: bool) -> None:
        """Empties the files of an earlier job."""
        self._streams: dict[tuple[str, str], _Stream] = {}
        self._folder, self._is_labelled = folder, is_labelled
        # The folders are named "rank.N", as by horovodrun, unless the job has tasks other than workers.
        self._are_ranks = all(task.startswith("worker ") for task in tasks)
        for task in tasks:
            self.add(task)

    def add(self, task: str, must_write: bool = True) -> None:
        """Without `must_write`, a file that cannot be made is only reported, when the task first writes."""
        name = (task.replace("worker", "rank") if self._are_ranks else task).replace(" ", ".")
        label = f"[{task}] ".encode() if self._is_labelled else b""
        for stream, target in (("stdout", sys.stdout), ("stderr", sys.stderr)):
            copy = None if self._folder is None else _create(self._folder / name / stream, must_write)
            self._streams[task, stream] = _Stream(label, target.buffer, copy)

    def write(self, task: str, stream: str, arrived: bytes) -> None:
        self._streams[task, stream].write(arrived)

    def end_lines(self, task: str | None = None) -> None:
        """Forwards the unfinished last line of a task, or of every task."""
        for (name, _), stream in self._streams.items():
            if task in (None, name):
                with contextlib.suppress(BrokenPipeError):
                    stream.end_line()


def _create(path: Path, must_write: bool) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")
    except OSError as cause:
        if must_write:
            raise Error(f"cannot write {path}: {cause.strerror}") from None
    return path
