"""Every container, codec, rate and channel count decodes to the sound that was encoded."""

import io

import numpy
import pytest
import soundfile

from tests.harness import sounds
from tests.harness.sounds import RATE, encoded
from worker.host import audio

SOUND = sounds.samples(sounds.ENGLISH)
CODECS = """wav:pcm_u8 wav:pcm_s16le wav:pcm_s24le wav:pcm_s32le wav:pcm_f32le wav:pcm_f64le
    wav:pcm_mulaw flac:flac mp3:mp3 ogg:libopus ipod:aac ipod:alac webm:libopus adts:aac
    aiff:pcm_s16be caf:pcm_s16le au:pcm_s16be""".split()


def decoded(data):
    sound, rate = audio.decode(data, RATE, 600, None)
    assert (rate, sound.dtype, sound.ndim) == (RATE, "float32", 1)
    return sound


def likeness(sound, expected=SOUND):
    """The correlation at the best offset, since a codec may add a delay."""
    size = 2 * max(len(sound), len(expected))
    spectrum = numpy.fft.rfft(sound, size) * numpy.fft.rfft(expected, size).conj()
    return numpy.fft.irfft(spectrum).max() / numpy.linalg.norm(sound) / numpy.linalg.norm(expected)


@pytest.mark.parametrize(("rate", "layout"), [(16_000, "mono"), (48_000, "stereo")])
@pytest.mark.parametrize("kind", CODECS)
def test_each_codec(kind, rate, layout):
    sound = decoded(encoded(SOUND, *kind.split(":"), rate, layout))
    assert likeness(sound) > 0.95
    assert 0.5 < numpy.linalg.norm(sound) / numpy.linalg.norm(SOUND) < 1.2


@pytest.mark.parametrize("gains", [[0, 0, 1, 0, 0, 0], [1] * 8, [1] * 11, [1, -1], [32767]])
def test_any_channels_and_scale(gains):
    soundfile.write(file := io.BytesIO(), SOUND[:, None] * gains, RATE, "FLOAT", format="WAV")
    sound = decoded(file.getvalue())
    assert likeness(sound) > 0.99
    assert abs(sound).max() <= 1


def test_damage_that_leaves_the_sound_whole():
    assert likeness(decoded(sounds.with_nan(SOUND))) > 0.99
    assert likeness(decoded(sounds.without_its_length(encoded(SOUND, "wav", "pcm_s16le")))) > 0.99


@pytest.mark.parametrize(
    ("kind", "second_rate"),
    [
        ("mp3:mp3", 16_000),
        ("mp3:mp3", 44_100),
        ("ogg:libopus", 16_000),
        ("wav:pcm_s16le", 16_000),
        ("flac:flac", 16_000),
        ("ipod:aac", 44_100),
        ("webm:libopus", 16_000),
    ],
)
def test_two_files_joined(kind, second_rate):
    first, second = (encoded(SOUND, *kind.split(":"), rate) for rate in (RATE, second_rate))
    sound = decoded(first + second)
    assert likeness(sound[len(SOUND) :]) > 0.9
    assert audio.measure(first + second, 600, None)[0] == pytest.approx(len(sound) / RATE, abs=0.1)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile call.mp3\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\ncall.mp3\n#EXT-X-ENDLIST\n",
    ],
)
def test_an_upload_cannot_name_a_file(tmp_path, monkeypatch, playlist):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "call.mp3").write_bytes(encoded(SOUND, "mp3", "mp3"))
    with pytest.raises(audio.BadMediaError, match="Send WAV"):
        decoded(playlist.encode())


def test_a_file_without_sound_or_past_a_limit_is_refused():
    wav = encoded(SOUND, "wav", "pcm_s16le")
    with pytest.raises(audio.BadMediaError):
        decoded(wav[: wav.index(b"data") + 8])
    with pytest.raises(audio.BadMediaError, match="DURATION_S"):
        audio.measure(wav, 1, None)
    with pytest.raises(audio.BadMediaError, match="DECODE_BYTES"):
        audio.measure(wav, None, 1000)
