"""The whole state of training, saved so that any number of ranks can restore it."""

from tfwire.embedding._state._restore import restore
from tfwire.embedding._state._save import save

__all__ = ["restore", "save"]
