import contextlib
import functools

import pytest

from tests.harness import stores


@pytest.fixture
def store(aws, plan, tmp_path):
    """Makes a `Store` of a kind. Its `plan` makes a `Plan` for its model."""

    def make(kind):
        made = stack.enter_context(stores.Store(kind, stores.write_model(tmp_path / "model"), aws))
        made.plan = functools.partial(plan, made.proxy, **made.env)
        return made

    with contextlib.ExitStack() as stack:
        yield make
