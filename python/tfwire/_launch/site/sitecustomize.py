"""Does the work of tfwire.pth where Python does not read that, as after `pip install --target`."""

import contextlib
import importlib
import sys

sys.path.remove(__file__.rpartition("/")[0])
with contextlib.suppress(ModuleNotFoundError):  # The task may start a Python that has no tfwire.
    importlib.import_module("_tfwire_startup")

# This file has hidden any other of its name.
_this = sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)
except ModuleNotFoundError as error:
    sys.modules[__name__] = _this
    if error.name != __name__:
        raise
