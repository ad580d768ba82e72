# The wheel's build generates this module from ffi/include/tfwire.h, with python/ctypes_bindings.py.

from typing import Any

def __getattr__(name: str) -> Any: ...
