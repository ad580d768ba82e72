"""The folder of checkpoints: a local one of any name, or one on another of TensorFlow's file systems."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import tensorflow as tf

# The same schemes as for a dump. `pathlib` turns gs://b into gs:/b, so one slash after a known scheme is
# reported as a mistake. After any other word it is part of a local path.
_KNOWN_SCHEMES = {"abfs", "az", "file", "gs", "har", "hdfs", "http", "https", "oss", "ram", "s3", "viewfs"}
# TensorFlow reads a checkpoint's path as a glob pattern, and as UTF-8.
_MISREAD = re.compile(r"[*?\[\\\ud800-\udfff]")
_CHUNK = 1 << 20
# Descriptors of folders whose paths TensorFlow would misread, by device and inode. They stay open, since
# TensorFlow reads a slot only when the optimizer makes it.
_descriptors: dict[tuple[int, int], int] = {}


class Folder:
    """A folder that TensorFlow reaches by its URL."""

    def __init__(self, name: str) -> None:
        self.name = name

    def child(self, name: str) -> "Folder":
        return type(self)(f"{self.name.removesuffix('/')}/{name}")

    def path(self, file: str) -> str:
        """What TensorFlow is to be given for a file in it."""
        return f"{self.name}/{file}"

    def create(self) -> None:
        tf.io.gfile.makedirs(self.name)

    def names(self) -> list[str]:
        """Empty if it is missing. One that cannot be read is an error."""
        if not tf.io.gfile.exists(self.name):
            return []
        return [it.rstrip("/") for it in tf.io.gfile.listdir(self.name)]

    def read(self, file: str) -> Iterator[bytes]:
        with tf.io.gfile.GFile(self.path(file), "rb") as stream:
            while chunk := stream.read(_CHUNK):
                yield chunk

    def write(self, file: str, text: str) -> None:
        with tf.io.gfile.GFile(self.path(file), "wb") as stream:
            stream.write(text.encode())
        self.sync([file])

    def sync(self, files: Iterable[str]) -> None:
        """Flushes files to stable storage. A remote file system does so when a file is closed."""

    def remove(self, name: str) -> None:
        if tf.io.gfile.isdir(self.path(name)):
            tf.io.gfile.rmtree(self.path(name))
        else:
            tf.io.gfile.remove(self.path(name))


class _LocalFolder(Folder):
    def path(self, file: str) -> str:
        if not _MISREAD.search(self.name):
            return super().path(file)
        status = Path(self.name).stat()
        identity = status.st_dev, status.st_ino
        if identity not in _descriptors:
            _descriptors[identity] = os.open(self.name, os.O_RDONLY | os.O_DIRECTORY)
        return f"/proc/self/fd/{_descriptors[identity]}/{file}"

    def create(self) -> None:
        Path(self.name).mkdir(parents=True, exist_ok=True)
        _sync(Path(self.name).parent)

    def names(self) -> list[str]:
        try:
            return [it.name for it in Path(self.name).iterdir()]
        except FileNotFoundError:
            return []

    def sync(self, files: Iterable[str]) -> None:
        for file in files:
            _sync(Path(self.name, file))
        _sync(Path(self.name))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        # Some network file systems cannot sync a folder.
        if not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def folder_at(path_or_url: str | os.PathLike[str]) -> Folder:
    name = os.fsdecode(path_or_url)
    url = re.fullmatch(r"([A-Za-z][A-Za-z0-9+.-]*):(/.*)", name, re.DOTALL)
    scheme, rest = (url[1].lower(), url[2]) if url else ("", "")
    if scheme == "file":
        return _LocalFolder(_path_in_file_url(name, rest))
    if rest.startswith("//"):
        if _MISREAD.search(name):
            raise ValueError(
                f"TensorFlow cannot restore from {name!r}: a URL must be UTF-8, without * ? [ \\"
            )
        return Folder(name)
    if scheme in _KNOWN_SCHEMES:
        raise ValueError(f"{name!r} looks like a URL: give it as a string with //, or give an absolute path")
    return _LocalFolder(name or ".")


def _path_in_file_url(url: str, rest: str) -> str:
    path = re.sub(r"^//(localhost)?", "", rest)
    if not path.startswith("/"):
        raise ValueError(f"the URL {url!r} names a host; a local one starts with file:///")
    # A folder that exists under the undecoded name is where TensorFlow has put earlier checkpoints.
    if re.search(r"%[0-9A-Fa-f]{2}", path) and not Path(path).is_dir():
        raise ValueError(
            f"TensorFlow and the standard read the % in {url!r} differently; give the plain path"
        )
    return path
