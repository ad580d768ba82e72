"""The checksums of one rank's files of a save, which are checked before any variable is restored."""

import json
import zlib
from typing import Any

import tensorflow as tf

from tfwire._library import Error
from tfwire.embedding._folders import Folder
from tfwire.embedding._saves import Save

_VERSION = 1


def write(folder: Folder, save: Save, rank: int, save_id: str) -> None:
    """`save_id` is the same at all ranks, and no other save has it."""
    files = save.contents_among(folder.names())
    folder.sync(files)
    fields = {
        "tfwire_checkpoint_version": _VERSION,
        "id": save_id,
        "rank": rank,
        "serial": save.serial,
        "crc32": {it: _file_checksum(folder, it) for it in files},
    }
    write_json(folder, save.manifest, fields)


def write_json(folder: Folder, file: str, fields: dict[str, Any]) -> None:
    """Writes the fields, together with their checksum."""
    folder.write(file, json.dumps(fields | {"manifest_crc32": _checksum(fields)}, indent=2) + "\n")


def verify(folder: Folder, save: Save, rank: int) -> str | None:
    """Raises an error unless this rank's files are whole. Returns the save's id, if it has one."""
    names = folder.names()
    for file in [save.index, save.manifest] if save.serial else [save.index]:
        if file not in names:
            raise Error(f"{folder.name}/{file} is missing")
    if not save.serial:
        _read_every_tensor(folder, save)
        return None
    fields = read_json(folder, save.manifest, "tfwire_checkpoint_version", _VERSION)
    if (fields["rank"], fields["serial"]) != (rank, save.serial) or save.index not in fields["crc32"]:
        raise Error(f"{folder.name}/{save.manifest} is from another rank or another save")
    for file, checksum in fields["crc32"].items():
        if file not in names:
            raise Error(f"{folder.name}/{file} is missing")
        if _file_checksum(folder, file) != checksum:
            raise Error(
                f"{folder.name}/{file} is damaged or from another save: it does not fit {save.manifest}"
            )
    return str(fields["id"])


def read_json(folder: Folder, file: str, version_field: str, latest: int) -> dict[str, Any]:
    try:
        fields = dict(json.loads(b"".join(folder.read(file))))
        is_whole = fields.pop("manifest_crc32") == _checksum(fields) and version_field in fields
    except (ValueError, TypeError, KeyError):
        is_whole = False
    if not is_whole:
        raise Error(f"{folder.name}/{file} is damaged")
    if (version := fields[version_field]) > latest:
        raise Error(f"{folder.name}/{file} has version {version}, and this tfwire reads up to {latest}")
    return fields


def _checksum(fields: dict[str, Any]) -> int:
    """The checksum of the parsed values, so that line ends and indentation do not count."""
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def _file_checksum(folder: Folder, file: str) -> int:
    checksum = 0
    for chunk in folder.read(file):
        checksum = zlib.crc32(chunk, checksum)
    return checksum


def _read_every_tensor(folder: Folder, save: Save) -> None:
    """Without a manifest there are only TensorFlow's own checksums, which it checks as it reads."""
    try:
        reader = tf.compat.v1.train.NewCheckpointReader(folder.path(save.prefix))
        dtypes = reader.get_variable_to_dtype_map()
        # A damaged index can look empty, and every checkpoint has this entry.
        reader.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")
        for name, dtype in dtypes.items():
            if dtype != tf.variant:
                reader.get_tensor(name)
    except (tf.errors.OpError, RuntimeError, IndexError, ValueError) as cause:
        raise Error(f"{folder.name}/{save.prefix} is damaged: {cause}") from None
