"""Fetch media through vLLM's connector, under our guard against private addresses."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from worker.errors import RequestError
from worker.host import environment, media


def guard_media(networks: Sequence[str]) -> None:
    """Have vLLM fetch media through `media.guarded_session`, unless another connector is named."""
    from vllm.connections import HTTPConnection
    from vllm.exceptions import VLLMValidationError
    from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, MediaConnector

    class Connection(HTTPConnection):  # type: ignore[misc]
        async def async_get_bytes(self, url: str, **options: Any) -> Any:
            try:
                async with media.guarded_session(networks) as session:
                    connection = HTTPConnection()
                    connection._async_client = session
                    return await connection.async_get_bytes(url, **options)
            except media.ForbiddenAddressError as error:
                raise VLLMValidationError(str(error), parameter="url") from None

        def get_bytes(self, url: str, deadline: object = None, **options: Any) -> Any:
            # `deadline` bounds a slow sender, which aiohttp's `timeout` does by itself.
            with ThreadPoolExecutor(1) as pool:  # This thread may be running a loop already.
                return pool.submit(asyncio.run, self.async_get_bytes(url, **options)).result()

    class Connector(MediaConnector):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.connection = Connection()

    MEDIA_CONNECTOR_REGISTRY.register("llm-worker")(Connector)
    environment.use_media_connector("llm-worker")


async def fetch_audio(url: str, domains: Sequence[str] | None) -> bytes:
    """A file as it is, under the same guards and limits as the media in a chat."""
    from vllm import envs
    from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, AudioMediaIO

    class Undecoded(AudioMediaIO):  # type: ignore[misc]
        def load_bytes(self, data: bytes) -> bytes:
            return data

    connector = MEDIA_CONNECTOR_REGISTRY.load(
        envs.VLLM_MEDIA_CONNECTOR, allowed_media_domains=domains
    )
    seconds = envs.VLLM_AUDIO_FETCH_TIMEOUT
    try:
        fetched = connector.load_from_url_async(url, Undecoded(), fetch_timeout=seconds)
        return bytes(await fetched)
    except Exception as error:
        cause = str(error) or f"no end after {seconds} s (VLLM_AUDIO_FETCH_TIMEOUT)"
        raise RequestError(f"The audio cannot be fetched: {cause}", param="file") from None
