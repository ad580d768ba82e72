"""Has tfwire registered as soon as a task of `tfwire run` has imported TensorFlow.

Python imports this at its start, through tfwire.pth, so the task's command runs exactly as it was typed.
Importing TensorFlow here would be simpler, but scripts set variables such as TF_USE_LEGACY_KERAS before
their imports. For the same reason this imports next to nothing. Unless Horovod is installed, a script's
imports of it give tfwire's counterparts.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType

_HOROVOD = {
    "horovod.tensorflow": "tfwire.compat.horovod",
    "horovod.tensorflow.compression": "tfwire.compat.horovod",
    "horovod.tensorflow.keras": "tfwire.compat.horovod.keras",
    "horovod.tensorflow.keras.callbacks": "tfwire.compat.horovod.callbacks",
    "horovod.keras": "tfwire.compat.horovod.keras",
    "horovod.keras.callbacks": "tfwire.compat.horovod.callbacks",
}


class _RegisteringLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        importlib.import_module("tfwire").register()


class _TensorFlowFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "tensorflow" else None
        if spec is not None and spec.origin is not None:
            spec.loader = _RegisteringLoader(name, spec.origin)
        return spec


class _HorovodFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "horovod":
            others = (it.find_spec(name, path) for it in sys.meta_path if it is not self)
            # A mere folder of that name has no origin.
            if any(spec is not None and spec.origin is not None for spec in others):
                return None
        elif name not in _HOROVOD or getattr(sys.modules.get("horovod"), "__loader__", None) is not self:
            return None
        return ModuleSpec(name, self, is_package=name == "horovod")  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in _HOROVOD:
            sys.modules[module.__name__] = importlib.import_module(_HOROVOD[module.__name__])


sys.meta_path[:0] = [_TensorFlowFinder(), _HorovodFinder()]
