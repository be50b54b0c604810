"""Fetch media through vLLM's connector, under our guard against private addresses."""

import asyncio
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from worker.errors import RequestError, reraise_if_ours
from worker.host import environment, media
from worker.vllm_glue import patches


def guard_media(networks: Sequence[str]) -> None:
    """Have vLLM fetch media through `media.guarded_session`, which allows these private networks.

    Nothing changes if VLLM_MEDIA_CONNECTOR names a connector of the user's own. Call this after
    the engine's fork, because the check of the guard leaves the resolver's threads behind.
    """
    from vllm import envs
    from vllm.connections import HTTPConnection
    from vllm.exceptions import VLLMValidationError
    from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, MediaConnector

    allowed: list[str] = []

    class Connection(HTTPConnection):  # type: ignore[misc]
        async def async_get_bytes(self, url: str, **options: Any) -> Any:
            try:
                async with media.guarded_session(allowed) as session:
                    connection = HTTPConnection()
                    connection._async_client = session
                    return await connection.async_get_bytes(url, **options)
            except media.ForbiddenAddressError as error:
                raise VLLMValidationError(str(error), parameter="url") from None

        def get_bytes(self, url: str, deadline: object = None, **options: Any) -> Any:
            # vLLM's `deadline` limits a slow sender. aiohttp's `timeout` does that already.
            with ThreadPoolExecutor(1) as pool:  # This thread may be running a loop already.
                return pool.submit(asyncio.run, self.async_get_bytes(url, **options)).result()

    class Connector(MediaConnector):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.connection = Connection()

    MEDIA_CONNECTOR_REGISTRY.register("llm-worker")(Connector)
    environment.use_media_connector("llm-worker")
    if os.environ["VLLM_MEDIA_CONNECTOR"] == "llm-worker":
        # The check expects loopback to be refused, so it runs before `networks` are allowed.
        in_use = MEDIA_CONNECTOR_REGISTRY.load(envs.VLLM_MEDIA_CONNECTOR)
        patches.verify(patches.MEDIA_CONNECTOR, in_use)
    allowed += networks


async def fetch_audio(url: str, domains: Sequence[str] | None) -> bytes:
    """Download an audio file without decoding it, under the guards and limits of a chat's media."""
    from vllm import envs
    from vllm.exceptions import VLLMValidationError
    from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, AudioMediaIO

    class Undecoded(AudioMediaIO):  # type: ignore[misc]
        def load_bytes(self, data: bytes) -> bytes:
            return data

    name, seconds = envs.VLLM_MEDIA_CONNECTOR, envs.VLLM_AUDIO_FETCH_TIMEOUT
    connector = MEDIA_CONNECTOR_REGISTRY.load(name, allowed_media_domains=domains)
    try:
        fetched = connector.load_from_url_async(url, Undecoded(), fetch_timeout=seconds)
        return bytes(await fetched)
    except Exception as error:
        # Our guard raises VLLMValidationError on purpose, so that error is not a bug of ours.
        if not isinstance(error, VLLMValidationError):
            reraise_if_ours(error)
        cause = str(error) or f"no end after {seconds} s (VLLM_AUDIO_FETCH_TIMEOUT)"
        raise RequestError(f"The audio cannot be fetched: {cause}", param="file") from None
