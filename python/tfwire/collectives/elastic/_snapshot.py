"""Copies of variables, cheap enough for every step."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfwire import _private
from tfwire.collectives import _models


class Snapshot:
    """In eager mode it only holds on to the values. TensorFlow then copies each at its next update."""

    def __init__(self, session: Any = None) -> None:
        self._session = session
        self._variables: list[Any] = []
        self._values: Sequence[Any] = []
        self._read_all: Any = None

    def take(self, variables: list[Any]) -> None:
        """Copies the variables. It traces a function again only if they are not the same as last time."""
        if variables is not self._variables:
            if list(map(id, variables)) != list(map(id, self._variables)):
                self._read_all = None
            self._variables = variables
        self._values = self._read()

    def restore(self, variables: Sequence[Any]) -> None:
        """Variables that were made after the copy, such as an optimizer's in its first step, become zero."""
        saved = dict(zip(map(id, self._variables), self._values, strict=True))
        self.write(variables, [saved[id(it)] if id(it) in saved else _zeros_like(it) for it in variables])

    def write(self, variables: Sequence[Any], values: Sequence[Any]) -> None:
        if self._session is None and not tf.executing_eagerly():
            _models.write(variables, values)
            return
        for variable, value in zip(variables, values, strict=True):
            if self._session is None:
                _private.unwrapped(variable).assign(value, read_value=False)
            else:
                variable.load(value, self._session)

    def _read(self) -> Sequence[Any]:
        if self._session is not None:
            return list(self._session.run(self._variables))
        if not tf.executing_eagerly() or not self._variables:
            return _models.read(self._variables)
        if self._read_all is None:
            # One call for all, since an eager op for each would cost more than the copies.
            inner = [_private.unwrapped(it) for it in self._variables]
            function = tf.function(lambda: [it.read_value() for it in inner], autograph=False)
            self._read_all = function.get_concrete_function()
        return list(self._read_all())


def _zeros_like(variable: Any) -> Any:
    with _private.eagerly():
        return tf.zeros(variable.shape, tf.as_dtype(variable.dtype).base_dtype).numpy()
