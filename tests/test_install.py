"""Installing into clean environments, beside each supported TensorFlow."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
ROOT = Path(__file__).parents[1]


def run(*command, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    return subprocess.check_output(command, env=environment, text=True, cwd="/")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize(
    ("tensorflow", "source"),
    [("tensorflow-cpu==2.21.0", "folder"), ("tensorflow==2.21.0", "git"), ("tensorflow==2.22.0", "wheel")],
)
def test_tfwire_installs_beside_tensorflow_and_trains(tensorflow, source, wheel, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    pip, tfwire = (tmp_path / "env/bin" / name for name in ("pip", "tfwire"))
    run(pip, "install", "-q", "--no-compile", tensorflow)
    before = set(run(pip, "freeze").splitlines())
    run(pip, "install", "-q", {"folder": ROOT, "git": f"git+{ROOT.as_uri()}", "wheel": wheel}[source])
    assert tensorflow.replace("-", "_") in {line.replace("-", "_") for line in before}
    assert before <= set(run(pip, "freeze").splitlines())

    if source == "wheel":
        # As in an image: built ahead of time, and then run with no compiler and nowhere to write.
        run(tfwire, "build", "--in-package")
        variables = {"TFWIRE_CACHE_DIR": "/dev/null/cache", "CXX": "false"}
    else:
        variables = {"TFWIRE_CACHE_DIR": str(tmp_path / "cache")}
    printed = run(tfwire, "demo", "--steps", "10", **variables)
    assert "shm (" in printed and "the same weights" in printed
