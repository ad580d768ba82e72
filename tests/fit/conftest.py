import pytest

from ranks import job, processes


@pytest.fixture(scope="package")
def three():
    with processes(3) as tasks, job(tasks) as run:
        yield run
