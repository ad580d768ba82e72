"""What an elastic job returns to after a loss, and gives to newcomers."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from tfwire.collectives import _identity, _world
from tfwire.collectives._state import broadcast_object
from tfwire.collectives.elastic import _run


class State:
    """The base of all states. A subclass defines `save`, `restore` and `sync`, and may define `reset`."""

    def __init__(
        self, bcast_object: Callable[[Any], Any] = broadcast_object, get_rank: Callable[[], int] = _world.rank
    ) -> None:
        self._bcast_object, self._rank = bcast_object, get_rank
        self._reset_callbacks: list[Callable[[], Any]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], Any]]) -> None:
        """Has them called at every rank after each change, before the ranks get the state of rank 0."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        """Calls `reset`, and then the reset callbacks."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Keeps a copy of the state in memory, to return to. All ranks must call this at the same point.

        Raises:
            HostsUpdatedInterrupt: at every rank, if a rank is about to be added or to leave. The copy has
                been made by then.
        """
        if _run.current is not None and _run.current.state is self:
            _run.current.check_for_changes(saves=True)
        else:
            self.save()

    def check_host_updates(self) -> None:
        """As `commit`, but it makes a copy only if a rank is about to be added or to leave."""
        if _run.current is not None:
            _run.current.check_for_changes(saves=False)

    def save(self) -> None:
        """Copies the state, at this rank alone."""
        raise NotImplementedError(f"{type(self).__name__} must define save")

    def restore(self) -> None:
        """Returns to the last copy, at this rank alone."""
        raise NotImplementedError(f"{type(self).__name__} must define restore")

    def sync(self) -> None:
        """Gives every rank the state of rank 0."""
        raise NotImplementedError(f"{type(self).__name__} must define sync")

    def reset(self) -> None:
        """For a subclass that must adapt to each new group."""

    def _before_change(self, leaving: list[int]) -> None:
        """Called in the old group, before a planned change."""

    def _after_change(self) -> None:
        """Called before `sync`, at the start and in each new group."""


class ObjectState(State):
    """A state of Python objects, which must be picklable. Each keyword becomes an attribute.

    An object with `state_dict` and `load_state_dict` is changed in place. Any other is replaced by a copy.
    """

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = broadcast_object,
        get_rank: Callable[[], int] = _world.rank,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        for name, value in kwargs.items():
            if hasattr(self, name):
                raise ValueError(
                    f"{type(self).__name__} has an attribute {name!r} of its own: use another name"
                )
            if any(map(_holds_variables, value if isinstance(value, list | tuple) else [value])):
                raise TypeError(
                    f"{name} has variables, and a copy of it would not be the one that is trained: give them "
                    "to TensorFlowState(variables=...), or keep them in the model"
                )
            setattr(self, name, value)
        self._names = list(kwargs)
        self._saved_state = copy.deepcopy(self._values())

    def save(self) -> None:
        """Copies the attributes."""
        self._saved_state = copy.deepcopy(self._values())

    def restore(self) -> None:
        """Returns the attributes to their last copies."""
        self._assign(copy.deepcopy(self._saved_state))

    def sync(self) -> None:
        """Gives every rank the attributes of rank 0."""
        values = self._bcast_object(self._values())
        if set(values) != set(self._names):
            raise ValueError(f"the state has {sorted(self._names)} here, and {sorted(values)} at rank 0")
        self._assign(values)

    def _values(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self._names}
        return {name: it.state_dict() if _has_state_dict(it) else it for name, it in values.items()}

    def _assign(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if _has_state_dict(current := getattr(self, name)):
                current.load_state_dict(value)
            else:
                setattr(self, name, value)


def _has_state_dict(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _holds_variables(value: Any) -> bool:
    return _identity.is_variable(value) or isinstance(value, tf.Module) or hasattr(type(value), "variables")
