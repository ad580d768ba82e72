"""Retraces functions after an elastic job changes, if any may hold the rank or the size as a constant."""

import functools

import tensorflow as tf

from tfwire import _library, _private

_depends_on_place = False
_version = 0


def note_use_of_place() -> None:
    """The caller is about to rely on this process's rank, or on the number of ranks."""
    global _depends_on_place
    if not _depends_on_place and tf.inside_function():
        _depends_on_place = True


def invalidate(*, logs_reason: bool) -> None:
    """Retraces all functions if any depends on the ranks.

    One may have reused another's trace without running its Python, so they cannot be told apart.
    """
    if not _depends_on_place:
        return
    if logs_reason and _version == 0:
        _library.log(
            "a tf.function uses the job's size or rank, so all are traced again after each change. "
            "Inside it, hvd.size_op() and hvd.rank_op() avoid that"
        )
    renew()


def renew() -> None:
    """Has every function traced anew at its next call."""
    global _depends_on_place, _version
    _install()
    _depends_on_place, _version = False, _version + 1


@functools.cache
def _install() -> None:
    _private.extend_key_of_traces(lambda: _version)
