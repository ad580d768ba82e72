"""Fails if a published crate has broken the Rust interface of the released commit.

It needs cargo-semver-checks, the repository's history, and what that commit needs to build: librdmacm-dev,
and a libclang before 16.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
RELEASED = "6eaaa93"
RUSTDOC_FLAGS = (
    "-Zunstable-options --output-format=json --cap-lints=allow "
    "--document-private-items --document-hidden-items"
)


def workspace(root: Path) -> Any:
    command = ["cargo", "metadata", "--locked", "--no-deps", "--format-version=1"]
    return json.loads(subprocess.check_output(command, cwd=root))


def published(root: Path) -> dict[str, Any]:
    return {it["name"]: it for it in workspace(root)["packages"] if it["publish"] != []}


def rust_libraries(packages: dict[str, Any]) -> dict[str, str]:
    """The name of each package's library, if Rust code can depend on it."""
    return {
        name: target["name"]
        for name, package in packages.items()
        for target in package["targets"]
        if {"lib", "rlib"} & set(target["kind"])
    }


def check_out(commit: str, folder: Path) -> None:
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE, check=False)
    if archive.returncode != 0:
        sys.exit(f"This clone lacks the commit {commit}; if it is shallow, run `git fetch --unshallow`.")
    folder.mkdir()
    # With new times, or Cargo would take what it has built from another tree as current.
    subprocess.run(["tar", "-x", "--touch", "-C", folder], input=archive.stdout, check=True)


def document(root: Path, target: Path, output: Path) -> None:
    """Writes rustdoc's JSON of each crate. One build for all is far quicker than the checker's for each."""
    output.mkdir()
    # This lets a stable rustdoc take the flags. If the compiler saw it, Cargo would build everything again.
    rustdoc = output / "rustdoc"
    rustdoc.write_text('#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc "$@"\n')
    rustdoc.chmod(0o755)
    variables = {"CARGO_TARGET_DIR": str(target), "RUSTDOC": str(rustdoc), "RUSTDOCFLAGS": RUSTDOC_FLAGS}
    command = ["cargo", "doc", "--locked", "--quiet", "--no-deps", "--workspace"]
    subprocess.run(command, cwd=root, env=os.environ | variables, check=True)
    for name, library in rust_libraries(published(root)).items():
        # Moved, so that a later run cannot take it for its own.
        shutil.move(target / f"doc/{library}.json", output / f"{name}.json")


def lost_from_manifests(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """The crates and features that are gone, which rustdoc does not show."""
    lost = [f"the crate {name} is gone" for name in old if name not in new]
    for name in old.keys() & new.keys():
        features = old[name]["features"].keys() - new[name]["features"].keys()
        lost += [f"the feature {feature} of {name} is gone" for feature in features]
    return sorted(lost)


def is_compatible(old: Path, new: Path) -> bool:
    # Stated, so that no change of the version number can permit a break.
    command = ["cargo", "semver-checks", "--release-type=minor"]
    command += [f"--baseline-rustdoc={old}", f"--current-rustdoc={new}"]
    return subprocess.run(command, check=False).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default=RELEASED, help="the release (default: %(default)s)")
    commit = parser.parse_args().commit
    if not shutil.which("cargo-semver-checks"):
        sys.exit("cargo-semver-checks was not found; try: cargo install --locked cargo-semver-checks")

    target = Path(workspace(ROOT)["target_directory"])
    with tempfile.TemporaryDirectory() as scratch:
        tree, old, new = (Path(scratch, name) for name in ("tree", "old", "new"))
        check_out(commit, tree)
        problems = lost_from_manifests(published(tree), published(ROOT))
        # Apart, since Cargo cannot tell the crates of the two trees from each other.
        document(tree, target / "released", old)
        document(ROOT, target, new)
        crates = sorted(it for it in old.glob("*.json") if (new / it.name).exists())
        for crate in crates:
            print(crate.stem, flush=True)
            if not is_compatible(crate, new / crate.name):
                problems.append(f"{crate.stem} fails the check; see above")
    if problems:
        sys.exit("\n".join(problems))
    print(f"Nothing is lost from the {len(crates)} crates of {commit}.")


if __name__ == "__main__":
    main()
