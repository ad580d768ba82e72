"""Names for variables that are the same at every rank, and a record of how each is trained."""

import collections
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from tfwire import _private
from tfwire.collectives._world import ProcessSet

_SERIAL_NUMBER = re.compile(r"_(\d+)(?=/| #|$)| #(\d+)")
# So that a collective's name stays within its limit.
_LONGEST_LABEL = 200

# How many variables have had each name when they were first broadcast.
_broadcast_names = collections.Counter[str]()


class Names(NamedTuple):
    own: str
    alias: str
    """The name with Keras's serial numbers counted from the end.

    It still matches if one rank has made other layers before.
    """

    def numbered(self, number: int) -> "Names":
        return Names(f"{self.own} #{number}", f"{self.alias} #{number}") if number > 1 else self

    def label(self) -> str:
        """The name without its serial numbers, for use in the name of a collective."""
        return quoted(_SERIAL_NUMBER.sub("", self.own)[-_LONGEST_LABEL:])

    def order(self) -> tuple[str, list[int], str]:
        """Ranks whose serial numbers are shifted still sort alike."""
        path, *numbers = self.own.split(" #")
        serials = [int(found[1]) if (found := _SERIAL_NUMBER.search(it)) else 0 for it in path.split("/")]
        return self.label(), serials, ",".join(numbers)


@dataclass
class Record:
    names: Names
    is_local: bool = False
    """Whether each rank has its own value, which is not reduced or broadcast."""
    reduced_in: ProcessSet | None = None


def record_of(variable: Any) -> Record:
    holder = _private.unwrapped(variable)
    if not _has_record(variable):
        path = path_of(variable)
        holder._tfwire_record = Record(Names(path, _alias(path, _private.layer_name_counts(variable))))
    record: Record = holder._tfwire_record
    return record


def is_local(variable: Any) -> bool:
    return _has_record(variable) and record_of(variable).is_local


def reduced_in(variable: Any) -> ProcessSet | None:
    return record_of(variable).reduced_in if _has_record(variable) else None


def is_variable(source: Any) -> bool:
    return isinstance(_private.unwrapped(source), tf.Variable)


def path_of(variable: Any) -> str:
    return str(getattr(variable, "path", None) or variable.name.removesuffix(":0"))


def names_of(sources: Sequence[Any], known: Sequence[Any]) -> list[Names]:
    """Variables with the same name are numbered by their order in `known`, and then in `sources`."""
    counts = collections.Counter[str]()

    def next_names(source: Any) -> Names:
        names = record_of(source).names if is_variable(source) else Names("tensor", "tensor")
        counts[names.own] += 1
        return names.numbered(counts[names.own])

    found = {id(_private.unwrapped(it)): next_names(it) for it in known}
    keys = [id(_private.unwrapped(it)) for it in sources]
    return [found.pop(key) if key in found else next_names(it) for key, it in zip(keys, sources, strict=True)]


def distinct_names(variables: Sequence[Any]) -> list[Names]:
    """Makes the names unique, at the root of a broadcast.

    Names that a graph may have been traced with do not change.
    """
    for variable in variables:
        if not _has_record(variable):
            record = record_of(variable)
            _broadcast_names[record.names.own] += 1
            record.names = record.names.numbered(_broadcast_names[record.names.own])
    return [record_of(it).names for it in variables]


def adopt(variables: Sequence[Any], names: Sequence[Names]) -> None:
    for variable, of_root in zip(variables, names, strict=True):
        record_of(variable).names = of_root


def quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def _has_record(variable: Any) -> bool:
    return "_tfwire_record" in vars(_private.unwrapped(variable))


def _alias(path: str, made: dict[str, int]) -> str:
    def from_the_end(component: str) -> str:
        found = _SERIAL_NUMBER.search(component)
        word, number = (component[: found.start()], int(found[1] or 0)) if found else (component, 0)
        return f"{word} {number - made[word]}" if word in made else component

    return "/".join(map(from_the_end, path.split("/")))
