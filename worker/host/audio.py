"""Decode an uploaded audio file to one channel of floats, the same way for every container.

FFmpeg also opens playlists, which name other files and addresses. So only the containers listed
here are opened, and FFmpeg may use no protocol at all.
"""

import contextlib
import io
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

# The names of FFmpeg's demuxers. `mov` reads M4A and MP4 too, and `matroska` reads WebM.
_CONTAINERS = "wav w64 flac mp3 ogg mov matroska aac aiff caf au amr asf avi flv mpeg mpegts"
_OPTIONS = {"format_whitelist": _CONTAINERS.replace(" ", ","), "protocol_whitelist": "none"}
_FORMATS = "WAV, FLAC, MP3, Ogg, M4A or WebM"
_HEADERS = (re.compile(rb"(?s)RIFF....WAVE"), re.compile(rb"(?s)\0\0\0.ftyp"))
_MOST_JOINED = 1000
_LOUDEST = 2**16  # Some programs write floats at the scale of 16-bit integers.


class BadMediaError(ValueError):
    pass


@contextlib.contextmanager
def opened(data: bytes) -> Iterator[Any]:
    """Open an audio or video file with PyAV. Raises `BadMediaError` if it cannot be read."""
    import av

    try:
        with av.open(io.BytesIO(data), "r", options=_OPTIONS, metadata_errors="ignore") as file:
            yield file
    except av.FFmpegError as error:
        message = f"The audio or video file cannot be read ({error.strerror}). Send {_FORMATS}."
        raise BadMediaError(message) from None


def measure(data: bytes, most_seconds: float | None, most_bytes: int | None) -> tuple[float, int]:
    """Return the seconds and the samples of one channel, by decoding: a header can be wrong."""
    seconds, samples = 0.0, 0
    for frame in _frames(data, most_seconds, most_bytes):
        seconds, samples = seconds + frame.samples / frame.sample_rate, samples + frame.samples
    return seconds, samples


def decode(
    data: bytes, rate: float | None, most_seconds: float | None, most_bytes: int | None
) -> tuple[Any, int]:
    """Return the samples as float32, and their rate: `rate`, or the file's own for None."""
    import av
    import numpy

    pieces = []
    frames = _frames(data, most_seconds, most_bytes)
    # The format can change midway, as in two MP3 files that were joined.
    for (_, own_rate, _), run in itertools.groupby(frames, _format_of):
        rate = int(rate or own_rate)
        to_floats, resampler = av.AudioResampler("flt"), av.AudioResampler("flt", "mono", rate)
        for floats in itertools.chain.from_iterable(map(to_floats.resample, run)):
            mono = av.AudioFrame.from_ndarray(_one_channel(floats)[None], "flt", "mono")
            mono.sample_rate = own_rate
            pieces += [frame.to_ndarray()[0] for frame in resampler.resample(mono)]
        pieces += [frame.to_ndarray()[0] for frame in resampler.resample(None)]
    if not pieces:
        raise BadMediaError("The file holds no audio.")
    sound = numpy.concatenate(pieces)
    if max(sound.max(), -sound.min()) > 2:
        sound = numpy.clip(sound / max(float(numpy.percentile(abs(sound), 99.9)), 1), -1, 1)
    return sound, int(rate or 0)


def _format_of(frame: Any) -> tuple[str, int, str]:
    return frame.format.name, frame.sample_rate, frame.layout.name


def _one_channel(frame: Any) -> Any:
    import numpy

    channels = frame.to_ndarray().reshape(frame.samples, -1)
    channels = numpy.where(abs(channels) <= _LOUDEST, channels, 0)  # This also catches NaN.
    mean, first = channels.mean(axis=1, dtype="float32"), channels[:, 0]
    # Two channels of opposite polarity, as a miswired cable gives them, would cancel out.
    return first.copy() if mean @ mean < (first @ first) / 10_000 else mean


def _frames(data: bytes, most_seconds: float | None, most_bytes: int | None) -> Iterator[Any]:
    seconds, size = 0.0, 0
    for frame in itertools.chain.from_iterable(map(_frames_of_one, _joined_files(data))):
        seconds += frame.samples / frame.sample_rate
        size += frame.samples * frame.layout.nb_channels * 4
        if seconds > (most_seconds or math.inf):
            limit = f"{most_seconds:g} s (VLLM_MAX_AUDIO_DECODE_DURATION_S)"
            raise BadMediaError(f"The audio is longer than {limit}.")
        if size > (most_bytes or math.inf):
            limit = f"{most_bytes} bytes (VLLM_MAX_AUDIO_DECODE_BYTES)"
            raise BadMediaError(f"The decoded audio is larger than {limit}.")
        yield frame


def _joined_files(data: bytes) -> Iterator[bytes]:
    """Split WAV or MP4 files that were joined, since FFmpeg reads only the first of those."""
    header = next((one for one in _HEADERS if one.match(data)), None)
    starts = [found.start() for found in header.finditer(data)] if header else [0]
    if len(starts) > _MOST_JOINED:
        raise BadMediaError(f"The audio consists of over {_MOST_JOINED} joined files.")
    return (data[start:end] for start, end in itertools.pairwise([*starts, len(data)]))


def _frames_of_one(data: bytes) -> Iterator[Any]:
    import av

    packets = damaged = 0
    with opened(data) as file:
        if not file.streams.audio or not file.streams.audio[0].codec_context:
            raise BadMediaError("The file holds no audio that can be decoded.")
        for packet in file.demux(file.streams.audio[0]):
            packets += 1
            try:
                yield from packet.decode()
            except av.InvalidDataError:  # Such as the tag of a second MP3 file.
                damaged += 1
    if damaged > max(3, packets // 50):
        raise BadMediaError(f"The audio is damaged: {damaged} of {packets} packets are unreadable.")
