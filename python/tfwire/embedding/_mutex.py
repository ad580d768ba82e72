"""A lock that also works inside a graph, where no Python runs."""

import contextlib
import secrets
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfwire._private import EagerResourceDeleter
from tfwire.collectives._kernel import Tensor


class Mutex:
    """`tf.CriticalSection` takes quadratic time to trace, and stays locked while a traceback is kept."""

    def __init__(self) -> None:
        with tf.init_scope(), tf.device("CPU:0"):
            self._handle = tf.raw_ops.MutexV2(shared_name=f"tfwire_mutex_{secrets.token_hex(8)}")
            if tf.executing_eagerly():
                self._deleter = EagerResourceDeleter(self._handle, self._handle.device)

    @contextlib.contextmanager
    def held(self, after: list[Tensor]) -> Iterator[list[Any]]:
        """In a graph, it is taken once `after` is computed, so no collective waits while it is held.

        It is released after the ops that the block adds to the list. A session must run that list.
        """
        inputs = [it for it in tf.nest.flatten(after, expand_composites=True) if tf.is_symbolic_tensor(it)]
        with tf.control_dependencies(inputs), tf.device("CPU:0"):
            lock = tf.raw_ops.MutexLock(mutex=self._handle)
        ends: list[Any] = []
        try:
            with tf.control_dependencies([lock]):
                yield ends
            with tf.control_dependencies(ends), tf.device("CPU:0"):
                ends.append(tf.raw_ops.ConsumeMutexLock(mutex_lock=lock))
        finally:
            # Eagerly, this is what releases it.
            del lock
