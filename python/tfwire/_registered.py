"""Runs a script so that tfwire is registered as soon as it has imported TensorFlow.

Importing TensorFlow first would be simpler, but scripts set variables such as TF_USE_LEGACY_KERAS
before their imports. Unless Horovod is installed, the script's imports of it give tfwire's counterparts.
"""

import importlib
import runpy
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

import tfwire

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
        tfwire.register()


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "tensorflow" else None
        if spec is not None and spec.origin is not None:
            spec.loader = _RegisteringLoader(name, spec.origin)
        return spec


class _HorovodFinder(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "horovod":
            others = (it.find_spec(name, path) for it in sys.meta_path if it is not self)
            # A mere folder of that name has no origin.
            is_installed = any(spec is not None and spec.origin is not None for spec in others)
            return None if is_installed else ModuleSpec(name, self, is_package=True)
        is_ours = name in _HOROVOD and getattr(sys.modules.get("horovod"), "__loader__", None) is self
        return ModuleSpec(name, self) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in _HOROVOD:
            sys.modules[module.__name__] = importlib.import_module(_HOROVOD[module.__name__])


if __name__ == "__main__":
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    sys.meta_path[:0] = [_Finder(), _HorovodFinder()]
    runpy.run_path(sys.argv[0], run_name="__main__")
