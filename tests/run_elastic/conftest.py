import pytest

import hosts as rig
from run_elastic.stand_in import TASK


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    return tmp_path


@pytest.fixture(scope="package")
def machines():
    with rig.started() as started:
        yield started
