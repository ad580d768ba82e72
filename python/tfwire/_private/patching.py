"""Version checks, and the two ways to hook into a private name: overriding it and wrapping it."""

import functools
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import tensorflow as tf

from tfwire._library import Error

T = TypeVar("T")
Function = Callable[..., Any]

TESTED = {"tensorflow": ("2.21", "2.22"), "keras": ("3.16",), "tf_keras": ("2.21", "2.22")}


@functools.cache
def check_version(package: ModuleType) -> None:
    version, tested = package.__version__, TESTED[package.__name__]
    if ".".join(version.split(".")[:2]) not in tested:
        warnings.warn(
            f"tfwire uses private names of {package.__name__}, and has been tested with "
            f"{' and '.join(tested)}, not with {version}",
            stacklevel=2,
        )


check_version(tf)


def require(owner: Any, *names: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise Error(f"tfwire needs {missing[0]} of {owner!r}, which this version of it does not have")


def overrides(*names: str) -> Callable[[type[T]], type[T]]:
    def check(cls: type[T]) -> type[T]:
        require(cls.__bases__[-1], *names)
        return cls

    return check


def wrap(owner: Any, name: str, wrapper: Function) -> None:
    """Replaces a function or a method by `wrapper`, which gets the original as its first argument."""
    require(owner, name)
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, wrapped)
