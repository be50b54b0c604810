import functools
import logging
import os
import signal
from unittest import mock

import httpx
import pytest

from tests.harness import models
from tests.harness.moto_server import moto_server
from tests.harness.preloaded_worker import Workers
from tests.harness.processes import AWS_CREDENTIALS, NO_OUTSIDE_CALLS
from tests.harness.server import free_port
from worker.storage import usage

os.environ.update(NO_OUTSIDE_CALLS)
# One thread for the reference models. With more, each operation waits for a core that an engine or
# another test process is using. The workers that the tests start do not inherit this.
os.environ["OMP_NUM_THREADS"] = "1"
# A shell starts a background job with Ctrl-C ignored, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def reference():
    """transformers' greedy answer from the chat model."""
    return functools.partial(models.greedy, *models.load())


@pytest.fixture(scope="session")
def adapters(tmp_path_factory):
    """Gives an adapter's folder, and peft's greedy answer from it, by kind."""
    kinds = {
        "plain": {},
        "wide": {"r": 64, "lora_alpha": 96, "seed": 1},
        "added-tokens": {"add_tokens": True},
    }

    @functools.cache
    def build(kind):
        folder = tmp_path_factory.mktemp(kind)
        return folder, functools.partial(models.greedy, *models.adapter(folder, **kinds[kind]))

    return build


@pytest.fixture(scope="session")
def custom_model(tmp_path_factory):
    """Gives a folder with custom tokenizer code by its model type."""
    return functools.cache(
        lambda kind: models.with_custom_tokenizer(tmp_path_factory.mktemp(kind), kind)
    )


@pytest.fixture(scope="session")
def custom_reference(custom_model):
    """transformers' greedy answer with the custom tokenizer. The weights are the chat model's."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(custom_model("llama"), trust_remote_code=True)
    return functools.partial(models.greedy, models.load()[0], tokenizer)


@pytest.fixture(scope="session")
def workers():
    """Runs the worker's commands as forks of one process that has imported vLLM."""
    with Workers() as workers:
        yield workers


@pytest.fixture(autouse=True)
def _own_environment():
    """The worker writes variables for its libraries, which must not reach the next test."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def _own_logging():
    """Logging that a test sets up must not reach the next one. Building vLLM's app, for one,
    silences the root logger and its handlers, and `caplog` with them."""
    ours = logging.getLogger("llm-worker")
    levels = {one: one.level for one in (ours, logging.root, *logging.root.handlers)}
    handlers, propagate = list(ours.handlers), ours.propagate
    factory = logging.getLogRecordFactory()
    yield
    for one, level in levels.items():
        one.setLevel(level)
    ours.handlers, ours.propagate = handlers, propagate
    logging.setLogRecordFactory(factory)


@pytest.fixture(autouse=True)
def _own_leases():
    """A start makes its process hold the cache leases of its forks. The next test may use forks as
    other workers, whose leases must end with them."""
    yield
    if usage._holder:
        usage._holder.shared = False


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def _moto():
    with moto_server() as url:
        yield url


@pytest.fixture
def aws(_moto, monkeypatch):
    """An empty AWS on loopback. Returns the variables that point at it, which are set too."""
    httpx.post(f"{_moto}/moto-api/reset")
    env = AWS_CREDENTIALS | {"AWS_ENDPOINT_URL": _moto}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
    return env


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Calls `find_model` with these variables, its own caches and no way to the real Hub."""
    import huggingface_hub.constants

    from worker.model.resolve import find_model
    from worker.settings import Settings

    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    def make(hub=None, **env):
        endpoint = hub.url if hub else f"http://127.0.0.1:{free_port()}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        env.setdefault("DOWNLOAD_RETRY_WINDOW", 0)
        return find_model(Settings(environ={name: str(value) for name, value in env.items()}))

    return make
