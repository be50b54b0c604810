"""Damaged bodies on vLLM's and TEI's routes, with a real embedding model."""

import pytest

from tests.harness import bodies, models
from tests.harness.processes import http_worker

pytestmark = pytest.mark.engine


def test_no_body_gives_a_500():
    with http_worker({"MODEL_NAME": models.snapshot(models.EMBEDDING_MODEL)}) as server:
        assert bodies.servers_faults(server.http, bodies.POOLING, 200) == []
