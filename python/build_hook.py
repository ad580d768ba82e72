"""Puts the native parts into the wheel: libtfwire, the plug-ins and the shim's source."""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NATIVE = "tfwire/_native"
# Each is shipped if its library's headers are on this machine.
PLUGINS = ("verbs", "ucx", "mpi", "zmq")


class NativeParts(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise SystemExit("tfwire cannot be installed in editable mode: run `pip install .`")
        root = Path(self.root)
        files = {str(path): f"{NATIVE}/{path.name}" for path in self._libraries()}
        files[str(root / "ffi/include")] = f"{NATIVE}/include"
        files[str(root / "ffi/tensorflow")] = f"{NATIVE}/tensorflow"
        if shims := os.environ.get("TFWIRE_SHIP_SHIMS"):
            files |= {str(path): f"{NATIVE}/shims/{path.name}" for path in Path(shims).glob("*.so")}
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
        build_data["force_include"].update(files)

    def _libraries(self) -> list[Path]:
        library = self._build("tfwire-ffi")
        if library is None:
            raise SystemExit("cargo could not build libtfwire; its output is above")
        libraries = [library]
        for name in PLUGINS:
            if plugin := self._build(f"tfwire-{name}"):
                libraries.append(plugin)
            else:
                self.app.display_warning(f"tfwire: leaving out {name}; `tfwire info` will say what it needs")
        return libraries

    def _build(self, crate: str) -> Path | None:
        """The shared library of a crate, if it builds."""
        cargo = shutil.which("cargo") or shutil.which("cargo", path=Path.home() / ".cargo/bin")
        if cargo is None:
            raise SystemExit("building tfwire from source needs Rust: install it from https://rustup.rs")
        command = [
            cargo,
            "build",
            "--release",
            "--locked",
            "-p",
            crate,
            "--message-format=json-render-diagnostics",
        ]
        built = subprocess.run(command, cwd=self.root, stdout=subprocess.PIPE, text=True, check=False)
        if built.returncode != 0:
            return None
        # The crate's own artifact comes last, after those of all that it needs.
        artifacts = [
            m for m in map(json.loads, built.stdout.splitlines()) if m["reason"] == "compiler-artifact"
        ]
        return next(Path(name) for name in artifacts[-1]["filenames"] if name.endswith(".so"))
