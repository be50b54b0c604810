"""Damaged bodies on vLLM's and TEI's routes, with a real embedding model."""

import pytest

from tests.harness import bodies, models

pytestmark = pytest.mark.engine


def test_no_body_gives_a_500(workers):
    with workers.http({"MODEL_NAME": models.snapshot(models.EMBEDDING_MODEL)}) as server:
        assert bodies.servers_faults(server.http, bodies.POOLING, 200) == []
