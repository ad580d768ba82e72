"""The hosts of a job, as `-H`, a host file and a discovery script give them."""

import ipaddress
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tfwire._library import Error

# A larger number after a colon is probably a port.
_MOST_SLOTS = 1024
_FORMS = "expected HOST, HOST:SLOTS or HOST slots=SLOTS"


@dataclass(frozen=True)
class Host:
    name: str
    """The host's name as ssh takes it, without the user."""
    slots: int
    user: str | None = None


def from_list(text: str) -> list[Host]:
    """Reads `a:2,b:2`."""
    entries = [entry for entry in text.split(",") if entry.strip()]
    return _read("-H", ((f"-H, entry {number}", entry) for number, entry in enumerate(entries, 1)))


def from_file(path: Path) -> list[Host]:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as cause:
        raise Error(f"cannot read the host file {path}: {cause.strerror}") from None
    if "\0" in text:
        raise Error(f"the host file {path} is not UTF-8 text; save it as that")
    return _read(str(path), _lines(str(path), text))


def from_script(output: bytes, slots_per_host: int | None) -> list[Host]:
    """Reads what a discovery script has printed, which may be nothing."""
    text = output.decode("utf-8-sig", errors="replace")
    if "\0" in text:
        raise Error("its output is not UTF-8 text")
    lines = _lines("its output", text)
    return _read("its output", lines, slots_per_host, may_repeat=True) if lines else []


def fill(hosts: Sequence[Host], workers: int | None) -> list[Host]:
    """The hosts that get workers, each with their number. Each is filled before the next."""
    slots = sum(host.slots for host in hosts)
    left = slots if workers is None else workers
    if left > slots:
        raise Error(f"there are {workers} workers, but the hosts have only {slots} slots")
    filled = []
    for host in hosts:
        if left > 0:
            filled.append(replace(host, slots=min(host.slots, left)))
        left -= host.slots
    return filled


def _lines(source: str, text: str) -> list[tuple[str, str]]:
    lines = (line.partition("#")[0] for line in re.split(r"\r\n?|\n", text))
    return [(f"{source}, line {n}", line) for n, line in enumerate(lines, 1) if line.strip()]


def _read(
    source: str,
    entries: Iterable[tuple[str, str]],
    default_slots: int | None = None,
    may_repeat: bool = False,
) -> list[Host]:
    """A host without a number has one slot for each time that it is listed, as in a scheduler's node file.

    With `may_repeat`, an entry that gives the same number again is ignored, as horovodrun does for a script.
    """
    hosts: dict[str, Host] = {}
    numbered_at: dict[str, str] = {}
    for place, entry in entries:
        try:
            user, name, slots = _parse(entry)
        except ValueError as cause:
            raise Error(f"{place}: {entry.strip()!r}: {cause}") from None
        key, slots = name.lower(), slots or default_slots
        if may_repeat and key in numbered_at and (hosts[key].slots, hosts[key].user) == (slots, user):
            continue
        if key in hosts and (slots is not None or key in numbered_at or user != hosts[key].user):
            raise Error(f"{place}: {name} is listed again; list it once, with all its slots")
        if slots is not None:
            numbered_at[key] = place
        earlier = hosts.get(key, Host(name, 0, user))
        hosts[key] = replace(earlier, slots=earlier.slots + (slots or 1))
    if not hosts:
        raise Error(f"{source} names no host")
    return list(hosts.values())


def _parse(entry: str) -> tuple[str | None, str, int | None]:
    first, *words = re.sub(r"\s*(=|:(?=\s*\d+\s*$))\s*", r"\1", entry).split()
    options = {}
    for word in words:
        key, equals, value = word.partition("=")
        key = key.lower().replace("-", "_")
        # Open MPI's host files may have max_slots, which does not say how many workers to start.
        if not equals or key not in ("slots", "max_slots"):
            raise ValueError(_FORMS)
        if key in options:
            raise ValueError(f"it gives {key} twice")
        options[key] = _slots(value)
    if "max_slots" in options and "slots" not in options:
        raise ValueError("it has max_slots but no slots")

    user, _, first = first.rpartition("@")
    if user and not re.fullmatch(r"\w[\w.@\\-]*", user):
        raise ValueError(f"{user!r} is not a user's name")
    name, slots = _split_name(first, has_slots="slots" in options)
    if slots is not None and options.get("slots", slots) != slots:
        raise ValueError("it gives two numbers of slots")
    return user or None, name, options.get("slots", slots)


def _split_name(word: str, has_slots: bool) -> tuple[str, int | None]:
    if _is_ipv6(word):
        start, _, end = word.rpartition(":")
        if not has_slots and end.isdecimal() and _is_ipv6(start):
            raise ValueError(f"it may be an address with slots or without; write [{start}]:{end} or [{word}]")
        return word, None
    match = re.fullmatch(r"(?:\[(?P<ipv6>.*)\]|(?P<name>\w[\w.-]*))(?::(?P<slots>.*))?", word, re.ASCII)
    if not match or (match["name"].isdecimal() if match["name"] else not _is_ipv6(match["ipv6"])):
        raise ValueError(_FORMS)
    return match["name"] or match["ipv6"], None if match["slots"] is None else _slots(match["slots"])


def _slots(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) == 0:
        raise ValueError(f"the slots must be a whole number above zero, and not {text!r}")
    if int(text) > _MOST_SLOTS:
        raise ValueError(f"a host has at most {_MOST_SLOTS} slots; if {text} is ssh's port, give it with -p")
    return int(text)


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True
