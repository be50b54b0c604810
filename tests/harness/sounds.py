"""The tests' recordings, in any container. Flite spoke the English one, eSpeak NG the German."""

import io

from tests.harness.processes import ROOT

ENGLISH, GERMAN = (ROOT / f"tests/harness/speech/{name}.ogg" for name in ("english", "german"))
RATE = 16_000


def samples(path):
    import soundfile

    return soundfile.read(path, dtype="float32")[0]


def encoded(sound, container, codec, rate=RATE, layout="mono"):
    import av

    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(sound[None], format="flt", layout="mono")
        frame.sample_rate = RATE
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def silence(seconds):
    """A FLAC file of some 50 bytes for each second."""
    import numpy

    return encoded(numpy.zeros(seconds * RATE, "float32"), "flac", "flac")


def without_its_length(wav):
    """A WAV file as a recorder leaves it that was stopped before it could finish the header."""
    at = wav.index(b"data") + 4
    return wav[:4] + bytes(4) + wav[8:at] + bytes(4) + wav[at + 4 :]


def with_nan(sound):
    damaged = sound.copy()
    damaged[len(sound) // 2] = float("nan")
    return encoded(damaged, "wav", "pcm_f32le")
