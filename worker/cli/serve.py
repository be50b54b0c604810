"""`llm-worker serve`: the HTTP server."""

from collections.abc import Callable
from typing import NoReturn

from worker.platforms import http
from worker.settings import Settings


def run(load_settings: Callable[[], Settings], options: object) -> NoReturn:
    http.run(load_settings())
