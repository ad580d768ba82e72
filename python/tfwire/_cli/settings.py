"""Finds variables that look like tfwire's settings and are not."""

import difflib
from collections.abc import Collection, Iterable


def unknown(variables: Iterable[str], settings: Collection[str]) -> list[str]:
    return sorted(name for name in variables if name.startswith("TFWIRE_") and name not in settings)


def similar(name: str, settings: Collection[str]) -> str | None:
    """The setting that `name` is probably a misspelling of."""
    return next(iter(difflib.get_close_matches(name, settings, n=1, cutoff=0.8)), None)


def describe_unknown(name: str, settings: Collection[str]) -> str:
    text = f"{name} is set, but is not a setting of tfwire."
    if meant := similar(name, settings):
        text += f" Did you mean {meant}?"
    return text
