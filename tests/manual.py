"""Takes the examples out of the pages in docs/, and runs them as a reader would."""

import os
import re
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
CACHE = Path(os.environ.get("CACHE") or "~/.cache/tfwire").expanduser()
"""For what is slow to make, as in the Makefile."""


def blocks(page, heading):
    """The fenced blocks under a heading. Unpack them all, so that a new one fails until it is tested."""
    found, current = {}, None
    matches = re.finditer(r"(?ms)^```\w*\n(.*?)^```$|^#+ ([^\n]*)", (ROOT / "docs" / page).read_text())
    for block, title in (match.groups() for match in matches):
        if title:
            current = found.setdefault(title, [])
        else:
            current.append(block)
    return found[heading]


def attempt(script, cwd="/", **variables):
    """Runs shell commands up to the first that fails, outside the tests' own Python path."""
    # Under `make test-full`, make would pass its own command line on to the reader's.
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "MAKEFLAGS", "MAKELEVEL")}
    return subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=cwd,
        env=environment | {name: str(value) for name, value in variables.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run(script, cwd="/", **variables):
    """What the commands print. They must succeed."""
    done = attempt(script, cwd, **variables)
    assert done.returncode == 0, f"{script}\n{done.stdout[-6000:]}"
    return done.stdout


def refusal(script, cwd="/", **variables):
    """What the commands print. They must fail, and not by a crash."""
    done = attempt(script, cwd, **variables)
    assert done.returncode != 0 and '.py", line' not in done.stdout, f"{script}\n{done.stdout[-6000:]}"
    return done.stdout


def checkout(folder):
    """A copy of the working tree, to configure at will. Its files keep their times, for Cargo."""
    for name in run("git ls-files --cached --others --exclude-standard", ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
    return folder


def home(folder):
    """The variables that make `folder` the reader's home, and leave Rust and the caches where they are."""
    places = {"CARGO_HOME": ".cargo", "RUSTUP_HOME": ".rustup", "XDG_CACHE_HOME": ".cache"}
    return {name: os.environ.get(name, Path.home() / it) for name, it in places.items()} | {"HOME": folder}
