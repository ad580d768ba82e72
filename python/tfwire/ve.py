"""An NEC SX-Aurora Vector Engine as a device of stock TensorFlow."""

import ctypes
import threading

from tfwire import _private, _shim
from tfwire._library import Error, lib

__all__ = ["enable"]

_lock = threading.Lock()
_is_enabled = False


def enable() -> None:
    """Adds /device:VE:0, which tensors can be placed on, prefetched to, and sent from and to.

    The device only holds tensors, and only those that are explicitly placed on it. Ops still run on the CPU.

    It may be called again, and after TensorFlow has run ops. A session, a server or a cluster has the
    device only if it is made afterwards.

    Raises:
        Error: if there is no libveo or no card, if a setting is wrong, or if eager execution has
            already joined a cluster. TensorFlow is then as it was.
    """
    global _is_enabled
    with _lock:
        if _is_enabled:
            return
        lib.tfwire_ve_open()
        add_device = _shim.library().tfwire_shim_enable_ve
        add_device.restype = ctypes.c_char_p
        with _private.adding_a_device():
            if problem := add_device():
                raise Error(problem.decode())
            _is_enabled = True
