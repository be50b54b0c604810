import pytest

from tests.harness.preloaded_worker import Workers


@pytest.fixture(scope="session")
def workers():
    with Workers() as workers:
        yield workers
