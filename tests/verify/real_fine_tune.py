"""The tests of a fine-tune's record, on a published model.

They take some minutes, so they run only by name:
`make test ARGS="tests/verify/real_fine_tune.py -s"`.
"""

import pytest

from tests.harness import models
from tests.verify.test_record_of_training import *  # noqa: F403


@pytest.fixture(scope="module")
def base():
    return models.snapshot()
