"""The internals of tf.distribute."""

from collections.abc import Callable
from typing import Any

from tfwire._private.patching import require, wrap


def update_without_merge_call(strategy: Any) -> None:
    require(strategy.extended, "_use_merge_call")
    strategy.extended._use_merge_call = lambda: False


def fix_instance_keys_when_tracing(strategy: Any, is_wanted: Callable[[], bool]) -> None:
    for launcher in getattr(strategy.extended._cross_device_ops, "_launchers", ()):
        wrap(launcher, "_use_unique_instance_key", lambda original: original() and not is_wanted())


def strategy_of(model: Any) -> Any:
    """The strategy that a model of Keras 3 was made under, if any."""
    return getattr(model, "_distribute_strategy", None)
