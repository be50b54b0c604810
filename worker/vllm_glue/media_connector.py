"""Fetch media through vLLM's connector, under our guards of private addresses and of memory."""

import asyncio
import copy
import functools
import io
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from worker.errors import RequestError, reraise_if_ours
from worker.host import audio, environment, media
from worker.vllm_glue import media_budget, patches, speech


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

        async def load_from_url_async(self, url: str, media_io: Any, **options: Any) -> Any:
            load = functools.partial(super().load_from_url_async, url, **options)
            lease = media_budget.current.get()
            return await (_load_when_admitted(load, media_io, lease) if lease else load(media_io))

    MEDIA_CONNECTOR_REGISTRY.register("llm-worker")(Connector)
    environment.use_media_connector("llm-worker")
    if os.environ["VLLM_MEDIA_CONNECTOR"] == "llm-worker":
        # The check expects loopback to be refused, so it runs before `networks` are allowed.
        in_use = MEDIA_CONNECTOR_REGISTRY.load(envs.VLLM_MEDIA_CONNECTOR)
        patches.verify(patches.MEDIA_CONNECTOR, in_use)
    allowed += networks


async def _load_when_admitted(load: Any, media_io: Any, lease: media_budget.Lease) -> Any:
    """Fetch a file without decoding it, wait for room for its decoded size, and then decode it."""
    from vllm.multimodal.media import AudioMediaIO, ImageMediaIO, VideoMediaIO
    from vllm.multimodal.media.connector import global_thread_pool

    if not isinstance(media_io, AudioMediaIO | ImageMediaIO | VideoMediaIO):
        return await load(media_io)
    undecoded = copy.copy(media_io)
    undecoded.load_bytes = bytes
    if isinstance(media_io, VideoMediaIO):  # A video can also be a list of JPEG files.

        def load_frame(data: bytes) -> Any:
            lease.count(_image_bytes(data))
            return media_io.image_io.load_bytes(data)

        undecoded.image_io = copy.copy(media_io.image_io)
        undecoded.image_io.load_bytes = load_frame
    if not isinstance(data := await load(undecoded), bytes):
        return data
    in_thread = functools.partial(asyncio.get_running_loop().run_in_executor, global_thread_pool)
    if isinstance(media_io, AudioMediaIO):
        size = (await speech.measure(data))[1] * 4
    elif isinstance(media_io, VideoMediaIO):
        size = await in_thread(_video_bytes, data, media_io.num_frames)
    else:
        size = await in_thread(_image_bytes, data)
    await lease.reserve(size := size + len(data))
    decoded = await in_thread(media_io.load_bytes, data)
    content = getattr(decoded, "media", decoded)
    lease.release_with(content[0] if isinstance(content, tuple) else content, size)
    return decoded


def _image_bytes(data: bytes) -> int:
    from PIL import Image
    from vllm.multimodal.image import open_image

    try:
        width, height = open_image(io.BytesIO(data)).size
    except OSError:
        return 0  # vLLM will say what is wrong with it.
    except Image.DecompressionBombError as error:
        raise ValueError(str(error)) from None
    return int(width * height * 4)


def _video_bytes(data: bytes, sampled_frames: int) -> int:
    """Return the size of the frames that vLLM keeps. Also refuses a playlist, as for audio."""
    if data.startswith(b"GIF8"):
        return _image_bytes(data) * max(sampled_frames, 1)
    with audio.opened(data) as file:
        if not file.streams.video or not file.streams.video[0].codec_context:
            raise ValueError("The file holds no video that can be decoded.")
        video = file.streams.video[0]
        frames = sum(1 for _ in file.demux(video))
        kept = min(frames, sampled_frames) if sampled_frames > 0 else frames
        return int(video.width * video.height * 3 * kept)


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
