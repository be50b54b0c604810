"""The released classes that start a worker still do their work."""

import socket

import httpx
import pytest
from worker.platforms.doorman import Doorman

from tests.harness import architectures
from worker.model.resolve import Plan
from worker.settings import Settings
from worker.startup.preparation import Preparation
from worker.startup.steps import Start

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("legacy")
    model = architectures.build(folder / "model")
    return Settings(environ={"MODEL_NAME": str(model), "CACHE_DIR": str(folder / "cache")})


def test_plan_and_preparation_give_the_model(settings, tmp_path):
    preparation = Preparation(settings, tmp_path, read_ahead=False)
    assert preparation.plan() == Plan(settings).model
    preparation.proceed()
    assert preparation.finish() == Plan(settings).review()


def test_start_stops_after_the_step_that_it_is_told(settings):
    start = Start(settings, "check")
    start.run(until="checks")
    assert (start.model.name, hasattr(start, "engine")) == (settings.model, False)
    start.run(until="parsers")
    assert start.tokenizer is start.engine.tokenizer is not None
    assert (start.parsers, list(start.phases.seconds)[-1]) == (start.engine.parsers, "parsers")


def test_the_doorman_answers_until_it_is_dismissed(settings):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        doorman = Doorman(settings, [listener])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/ping"
        assert httpx.get(url).status_code == 503
        doorman.dismiss()
        with pytest.raises(httpx.ReadTimeout):
            httpx.get(url, timeout=0.2)
