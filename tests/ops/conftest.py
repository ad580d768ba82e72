import pytest

from ranks import job, processes


@pytest.fixture(scope="package")
def tasks():
    with processes(8, TFWIRE_DEADLOCK_TIMEOUT="4s", TFWIRE_STALL_WARNING="1s") as started:
        yield started


@pytest.fixture
def three(tasks):
    with job(tasks[:3]) as run:
        yield run
