"""Puts the native parts into the wheel: libtfwire and its bindings, the plug-ins and the shim."""

import os
import platform
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

sys.path.append(str(Path(__file__).parent))

import ctypes_bindings
from tfwire_build import ROOT, BuildError, cargo, plan, saved

NATIVE = "tfwire/_native"


class NativeParts(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise SystemExit("tfwire cannot be installed in editable mode: run `pip install .`")
        try:
            shims = _shims()
            built = self._build()
        except BuildError as error:
            raise SystemExit(f"tfwire: {error}") from None
        files = _libraries(built) | {path: f"shims/{path.name}" for path in shims}
        files |= {ROOT / "ffi/include": "include", ROOT / "ffi/tensorflow": "tensorflow"}
        build_data.update(pure_python=False, tag=f"cp310-abi3-{_platform(is_for_others=bool(shims))}")
        build_data["force_include"].update({str(path): f"{NATIVE}/{name}" for path, name in files.items()})
        build_data["force_include"][str(built.extension)] = "tfwire/_extension.abi3.so"
        build_data["force_include"][str(_bindings(built))] = "tfwire/_bindings.py"

    def _build(self) -> cargo.Libraries:
        variables = saved.variables()
        chosen = plan.make(variables)
        for name, reason in chosen.left_out.items():
            self.app.display_warning(f"tfwire: leaving out {name}: {reason}")
        return cargo.build(variables, chosen, for_python=True)


def _libraries(built: cargo.Libraries) -> dict[Path, str]:
    # A wheel holds no links, so a linker script leads -ltfwire to the library.
    script = built.shared.with_suffix(".ld")
    script.write_text(f"INPUT({cargo.SONAME})\n")
    return {built.shared: cargo.SONAME, script: "libtfwire.so"} | {it: it.name for it in built.plugins}


def _bindings(built: cargo.Libraries) -> Path:
    module = built.shared.with_name("tfwire_bindings.py")
    module.write_text(ctypes_bindings.translate((ROOT / "ffi/include/tfwire.h").read_text("utf-8")))
    return module


def _shims() -> list[Path]:
    folder = os.environ.get("TFWIRE_SHIP_SHIMS")
    shims = sorted(Path(folder).expanduser().glob("shim-tf*.so")) if folder else []
    if folder and not shims:
        raise BuildError(f"TFWIRE_SHIP_SHIMS is {folder}, which holds no shim from `tfwire build`")
    return shims


def _platform(is_for_others: bool) -> str:
    """A wheel that is passed on names its C library, so that pip refuses it where that is too old."""
    tag = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    library, version = platform.libc_ver()
    if is_for_others and library == "glibc":
        return tag.replace("linux", "manylinux_" + "_".join(version.split(".")[:2]))
    return tag
